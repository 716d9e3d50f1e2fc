"""The state that a sample's steps leave, and fast-forwarding to it. See `stages.cut.run`.

A *step* is some denoiser calls and the `scheduler.step` calls that follow them. A *scheduler pass*
is what one scheduler does from one `set_timesteps` to the next. Most pipelines have one pass. A
pipeline that makes sound beside video, or gives each frame a scheduler, has several side by side,
and one that makes a video piece by piece has them in a row. A scheduler that is called twice in a
step has two. Only the last output of each pass is kept.
"""

import copy
import inspect
import sys
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from stages.cut.calls import Call
from stages.cut.estimate import as_if_last
from stages.errors import CannotSplit
from stages.features.step_cache import CacheState
from stages.model.interceptors import InterceptedCall
from stages.runtime.packing import pack, unpack
from stages.runtime.private import CONFIG, pytree
from stages.runtime.randomness import Randomness, State
from stages.runtime.subclassing import is_scheduler
from stages.runtime.tensors import cloned, holds_state, is_transparent, tensors
from stages.work import Cursor


@dataclass(frozen=True)
class _Blank:
    """The outline of a tensor that a denoiser returned."""

    shape: tuple[int, ...]
    dtype: torch.dtype


class _SchedulerPass(NamedTuple):
    length: int
    output: Any
    scheduler: dict[str, Any]
    randomness: State


@dataclass
class _Snapshot:
    """The state just after a step. It refers to tensors, which are copied only for a cursor."""

    passes: dict[int, _SchedulerPass] = field(default_factory=dict)
    answers: dict[tuple[str, Hashable], Any] = field(default_factory=dict)
    components: dict[str, dict[str, Any]] = field(default_factory=dict)
    """These are the attributes of the components that are not schedulers, such as a guider."""
    carried: list[dict[str, Any]] = field(default_factory=list)
    """This is the state of the objects that steps write into, like a key-value cache."""
    step_cache: list[dict[str, Any]] | None = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Work that a release pickled calls the passes `legs`."""
        vars(self).update(state, passes=state.get("passes", state.get("legs")))


_FORMER_NAMES = {
    "stages.trail._Blank": _Blank,
    "stages.trail._Leg": _SchedulerPass,
    "stages.trail._Moment": _Snapshot,
}


class ResumeState:
    """Owns the snapshot of one sample's last step, makes cursors of it, and fast-forwards to one.

    It belongs to one `Run`, and is used only on the thread that runs the model.
    """

    def __init__(
        self,
        stateful: Mapping[str, Any],
        randomness: Randomness,
        cache: CacheState | None,
        device: torch.device,
    ) -> None:
        self.step = 0
        self.behind = 0
        """This many calls of `scheduler.step` are still to be skipped."""
        self._components = {name: part for name, part in stateful.items() if not is_scheduler(part)}
        self._randomness = randomness
        self._cache = cache
        self._device = device
        self._snapshot = _Snapshot()
        self._pass_of: dict[tuple[Any, int], int] = {}
        """This gives a pass's index, by its scheduler and that one's earlier calls in this step."""
        self._called: list[Any] = []
        self._lengths: list[int] = []
        self._last_calls: dict[int, InterceptedCall] = {}
        self._carried: dict[int, Any] = {}

    def follow(self, cursor: Cursor, pinned: bool = False) -> None:
        self._snapshot = unpack(cursor.state, self._device, _FORMER_NAMES, pinned)
        self.behind = sum(saved.length for saved in self._snapshot.passes.values())

    def cursor(self, finished: bool, pinned: bool = False) -> Cursor | None:
        """Give a cursor at the last step, or None before the first and while fast-forwarding."""
        if self.behind or not self._snapshot.passes:
            return None
        snapshot = self._snapshot
        if finished:
            passes = {i: saved._replace(scheduler={}) for i, saved in snapshot.passes.items()}
            snapshot = _Snapshot(passes, snapshot.answers, snapshot.components)
        return Cursor(self.step, finished, pack(snapshot, self._device, pinned))

    def estimate(self) -> Cursor | None:
        """Give a cursor past every step, with the clean latents that the last step aimed at."""
        if not self._last_calls:
            return None
        snapshot, end = self._snapshot, sys.maxsize
        passes = {i: p._replace(length=end, scheduler={}) for i, p in snapshot.passes.items()}
        for index, call in self._last_calls.items():
            passes[index] = passes[index]._replace(output=as_if_last(call, passes[index].output))
        return Cursor(end, True, pack(_Snapshot(passes, snapshot.answers), self._device))

    def begin_pass(self, scheduler: Any) -> None:
        for key in [key for key in self._pass_of if key[0] is scheduler]:
            self._last_calls.pop(self._pass_of.pop(key), None)

    def note_call(self, call: Call) -> None:
        self._called.clear()
        for carrier in call.carriers:
            self._carried[id(carrier)] = carrier

    def note_answer(self, call: Call, output: Any) -> None:
        if (shapes := call.shapes) not in self._snapshot.answers:
            self._snapshot.answers[shapes] = pytree.tree_map_only(
                torch.Tensor, lambda tensor: _Blank(tuple(tensor.shape), tensor.dtype), output
            )

    def blank_answer(self, call: Call) -> Any:
        answers, shapes = self._snapshot.answers, call.shapes
        if shapes not in answers:
            # An estimate can reach a second denoiser that has not run yet. The answer of another
            # denoiser to inputs of the same shapes serves in its place.
            alike = [known for known in answers if known[1] == shapes[1]]
            if not alike:
                raise CannotSplit(f"it calls {call.module} in a way that no earlier step did")
            shapes = alike[0]
        return pytree.tree_map_only(_Blank, self._zeros, answers[shapes])

    def take_step(self, intercepted: InterceptedCall, noting: bool) -> Any:
        scheduler = intercepted.owner
        if not self._lengths:
            self._carried |= {id(local): local for local in _local_carriers()}
        key = scheduler, self._called.count(scheduler)
        if (index := self._pass_of.get(key)) is None:
            index = self._pass_of[key] = len(self._lengths)
            self._lengths.append(0)
        self._lengths[index] += 1
        if self.behind:
            output = self._skip(scheduler, index)
        else:
            output = intercepted.proceed()
            if noting:
                self._note(intercepted, index, output)
        self.step += not self._called
        self._called.append(scheduler)
        return output

    def _note(self, intercepted: InterceptedCall, index: int, output: Any) -> None:
        snapshot, state = self._snapshot, _copy_containers(vars(intercepted.owner))
        self._last_calls[index] = intercepted
        # The output is cloned, because some pipelines write into the latents that a step gave them.
        output, randomness = cloned(output), self._randomness.state()
        snapshot.passes[index] = _SchedulerPass(self._lengths[index], output, state, randomness)
        for name, part in self._components.items():
            snapshot.components[name] = _copy_containers(vars(part))
        if self._carried:
            snapshot.carried = [_copy_objects(vars(part)) for part in self._carried.values()]
        if self._cache:
            snapshot.step_cache = self._cache.snapshot()

    def _skip(self, scheduler: Any, index: int) -> Any:
        snapshot = self._snapshot
        if (saved := snapshot.passes.get(index)) is None:
            raise CannotSplit("it starts a scheduler that no earlier step used")
        if self._lengths[index] == saved.length:
            vars(scheduler).update(_copy_containers(saved.scheduler))
            self._randomness.restore(saved.randomness)
        self.behind -= 1
        if not self.behind:
            for name, state in snapshot.components.items():
                vars(self._components[name]).update(_copy_containers(state))
            for carrier, state in zip(self._carried.values(), snapshot.carried, strict=False):
                vars(carrier).update(_copy_objects(state))
            if self._cache and snapshot.step_cache:
                self._cache.restore(snapshot.step_cache)
        return cloned(saved.output)

    def _zeros(self, blank: _Blank) -> torch.Tensor:
        return torch.zeros(blank.shape, dtype=blank.dtype, device=self._device)


def _local_carriers() -> list[Any]:
    """Find the objects in the locals of the pipeline's loop that hold only tensors and numbers.

    The momentum of adaptive projected guidance is one.
    """
    frame = inspect.currentframe()
    while frame and frame.f_globals["__name__"].startswith("stages."):
        frame = frame.f_back
    names = frame.f_locals if frame else {}
    plain = (v for v in names.values() if holds_state(v) and type(v).__bases__ == (object,))
    found = [value for value in plain if tensors(vars(value)) and is_transparent(vars(value))]
    # Before Python 3.13 this is a copy, which would keep the first step's tensors alive.
    if type(names) is dict:
        names.clear()
    return found


def _copy_containers(state: dict[str, Any]) -> dict[str, Any]:
    """Copy the containers, which schedulers change in place. Tensors and configs need no copy."""
    return {
        name: copy.copy(value) if isinstance(value, list | dict | set) else value
        for name, value in state.items()
        if name != CONFIG
    }


def _copy_objects(state: Any) -> Any:
    """Make a deep copy that shares its tensors with the original."""

    def clone(carrier: Any) -> Any:
        other = copy.copy(carrier)
        vars(other).update(_copy_objects(vars(carrier)))
        return other

    return pytree.tree_map_only(holds_state, clone, state)
