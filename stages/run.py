"""The cut: one sample's way through the pipeline's own `__call__`.

Nothing is ported. Every stage calls the stock pipeline from its first line, in a greenlet, and
the calls that need weights are diverted here (see `stages.seams`). A run skips what earlier stages
did, does what its own stages do, and stops at the first call that belongs to a later one:

                      encoding calls   denoiser calls       scheduler.step     vae.decode
    encoder           run, recorded    stop
    denoiser          replayed         handed to a batch    run, noted         stop
    from a cursor     replayed         zeros until step k   saved until step k
    decoder           replayed         zeros                saved              run

Between two steps, a pipeline's state is the last output of `scheduler.step`, the scheduler and the
generator. Those make a *cursor*. To continue from step k, the loop is fast-forwarded: the denoiser
answers zeros, `scheduler.step` answers the saved output, and at step k the scheduler and the
generator are put back. Only the pipeline's glue runs again, so its local variables come out as
they were. Decoding is a fast-forward to the last step, after which the stock tail runs.

A pipeline that keeps other state between steps breaks this, and `stages.trial` finds that out.
"""

import copy
import re
import sys
import traceback
from collections.abc import Collection, Hashable
from dataclasses import dataclass, replace
from typing import Any

import torch
from greenlet import GreenletExit, getcurrent, greenlet
from torch.utils import _pytree as pytree

from stages import tiling
from stages.calls import Call, cloned
from stages.checkpoint import DECODER, DENOISER, ENCODER
from stages.errors import CannotSplit, one_line
from stages.estimate import as_if_last
from stages.model import Model
from stages.packing import pack, unpack
from stages.records import Recorder
from stages.seams import Crossing, Seam, on_crossing
from stages.stacks import launch
from stages.work import Cursor, Work

UNSHARED = object()


@dataclass(frozen=True)
class _Blank:
    """The outline of a tensor that a denoiser returned."""

    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class _Moment:
    """The state just after a step. It refers to tensors, which are copied only for a cursor."""

    output: Any
    components: dict[str, dict[str, Any]]
    randomness: torch.Tensor
    answers: dict[Hashable, Any]
    step_cache: list[dict[str, Any]] | None


class Run:
    """Call `resume` until `ended`, each time with the output of the call in `call`.

    That is a denoiser's. With `sharing` it can also be a text encoder's or the VAE's, so that those
    run in batches too. The output can be `UNSHARED`, and the run then makes the call itself.

    With `whole`, nothing is recorded or noted: the pipeline runs as it is, and only pauses before
    each denoiser call. That is right for any pipeline, as long as it has the model to itself.
    """

    def __init__(
        self,
        model: Model,
        work: Work,
        stages: Collection[str] | None = None,
        whole: bool = False,
        sharing: bool = False,
    ) -> None:
        self.call: Call | None = None
        self.ended = False
        self.error: Exception | None = None
        self.result: Any = None
        """The pipeline's output, or the arguments of the call at which the run stopped."""
        self.step = 0
        self.tokens: int | None = None
        """The size of the first denoiser call, and None while the run has not come that far."""
        self.rank: tuple[float, ...] = ()
        """Of the runs that wait together, the lowest goes first."""
        self.whole = whole
        self._sharing = sharing and not whole
        self._model = model
        self._work = work
        self._stages = model.stages if stages is None else stages
        self._generator = torch.Generator(work.recipe.generator_device)
        self._seams = model.seams_for(work.recipe)
        self._pipeline, self._stateful = self._seams.copy_for_sample()
        self._recorder = Recorder(model, self._seams, work.records, self._pipeline, self._generator)
        self._last_step: Crossing | None = None
        self._moment: _Moment | None = None
        self._answers: dict[Hashable, Any] = {}
        self._finished = False
        self._tiled = False
        self._state = model.states.for_new_sample(model.adapters.choose(work.recipe))
        self._greenlet = greenlet(self._main)

    @property
    def steps(self) -> int:
        """How many steps the pipeline means to take."""
        planned = getattr(self._stateful.get("scheduler"), "timesteps", None)
        return vars(self._pipeline).get("_num_timesteps") or (
            0 if planned is None else len(planned)
        )

    @property
    def warnings(self) -> list[str]:
        return [*self._recorder.warnings, *[tiling.WARNING] * self._tiled]

    def resume(self, output: Any = None) -> None:
        """Run on to the next denoiser call or the end. An exception is raised in the pipeline."""
        self._greenlet.parent = getcurrent()
        with self._model.states.use(self._state):
            if isinstance(output, BaseException):
                self._greenlet.throw(output)
            elif self._greenlet:
                self._greenlet.switch(output)
            else:
                launch(self._greenlet)
            self._state = self._model.states.read()
        if self._greenlet.dead:
            self.ended, self.call = True, None

    def close(self) -> None:
        """Unwind the pipeline's call, if it is still under way."""
        if not self.ended:
            self.resume(GreenletExit())

    def work(self) -> Work:
        """The sample as of its last step, for another run to continue."""
        cursor = self._work.cursor
        if self._moment and self.step >= self._work.step:
            moment = replace(self._moment, step_cache=None) if self._finished else self._moment
            cursor = Cursor(self.step, self._finished, pack(moment, self._model.device))
        return replace(self._work, records=tuple(self._recorder.records), cursor=cursor)

    def estimate(self) -> Cursor | None:
        """A cursor past every step, whose latents are the picture that the last one aimed at."""
        if not (self._moment and self._last_step):
            return None
        output = as_if_last(self._last_step, self._moment.output)
        moment = replace(self._moment, output=output, components={}, step_cache=None)
        return Cursor(sys.maxsize, True, pack(moment, self._model.device))

    def _main(self) -> None:
        on_crossing.set(self._answer)
        try:
            self._generator.manual_seed(self._work.seed)
            if self._work.cursor:
                self._moment = unpack(self._work.cursor.state, self._model.device)
                assert self._moment
                self._answers = self._moment.answers
            self.result = self._seams.call(self._pipeline, self._work.arguments, self._generator)
            self._finished = True
            if DECODER not in self._stages and not self.step:
                raise CannotSplit("it ends without a step of its scheduler")
        except Exception as error:
            # Its frames would keep their tensors in memory until the next garbage collection.
            traceback.clear_frames(error.__traceback__)
            self.error = error
            if isinstance(error, RuntimeError) and re.search(r"\bmeta\b", str(error), re.I):
                self.error = CannotSplit(f"it uses another stage's weights: {one_line(error)}")
        finally:
            # The greenlet's context would otherwise keep this run, and its tensors, alive.
            on_crossing.set(Crossing.proceed)

    def _answer(self, crossing: Crossing) -> Any:
        if crossing.seam is Seam.TOKENIZE:
            return self._recorder.tokenize(crossing)
        if self._recorder.recording:
            encodes = crossing.seam is Seam.ENCODE and crossing.source in self._model.seams.modules
            return self._share(crossing) if encodes else crossing.proceed()
        match crossing.seam:
            case Seam.ENCODE if not self.whole:
                return self._recorder.answer(crossing, ENCODER in self._stages)
            case Seam.DENOISE:
                return self._denoise(crossing)
            case Seam.STEP if crossing.owner is self._stateful["scheduler"]:
                return self._take_step(crossing)
            case Seam.DECODE if DECODER not in self._stages:
                if not self.step or crossing.source.endswith(".encode"):
                    raise CannotSplit(f"it calls {crossing.source} before denoising is over")
                self._finished = True
                self._stop(crossing)
            case Seam.DECODE if crossing.source.endswith(".decode"):
                vae, skip = crossing.owner, self._work.memory_kills
                output, tiled = tiling.decode_within_memory(
                    vae, lambda: self._decode(crossing), skip
                )
                self._tiled |= tiled
                return output
        return crossing.proceed()

    def _decode(self, crossing: Crossing) -> Any:
        # Tiling is a setting of the VAE, which no other sample must meet.
        if getattr(crossing.owner, "use_tiling", False) or not self.tokens:
            return crossing.proceed()
        return self._share(crossing, self.tokens)

    def _share(self, crossing: Crossing, tokens: int | None = None) -> Any:
        if not self._sharing:
            return crossing.proceed()
        # A step cache is the denoiser's, and need not keep these calls apart.
        state = self._model.states.read()._replace(cache=self._model.states.initial.cache)
        self.call = Call(crossing.source, (crossing.args, crossing.kwargs), state)
        self.call.tokens = tokens or self.call.tokens
        assert self._greenlet.parent is not None
        output = self._greenlet.parent.switch()
        return crossing.proceed() if output is UNSHARED else output

    def _denoise(self, crossing: Crossing) -> Any:
        call = Call(crossing.source, (crossing.args, crossing.kwargs), self._model.states.read())
        self.tokens = self.tokens or call.tokens
        if self.step < self._work.step:
            return pytree.tree_map_only(_Blank, self._zeros, self._answers[call.shapes])
        self.call = call
        if DENOISER not in self._stages:
            if DECODER in self._stages and self._work.finished:
                raise CannotSplit(f"it calls {crossing.source} again after decoding has begun")
            self._stop(crossing)
        assert self._greenlet.parent is not None
        output = self._greenlet.parent.switch()
        if output is UNSHARED:
            return crossing.proceed()
        if (shapes := call.shapes) not in self._answers:
            self._answers[shapes] = pytree.tree_map_only(
                torch.Tensor, lambda tensor: _Blank(tuple(tensor.shape), tensor.dtype), output
            )
        return output

    def _take_step(self, crossing: Crossing) -> Any:
        if self.step < self._work.step:
            assert self._moment
            self.step += 1
            if self.step == self._work.step:
                for name, state in self._moment.components.items():
                    vars(self._stateful[name]).update(_copy_containers(state))
                self._generator.set_state(self._moment.randomness.cpu())
                if self._state.cache and self._moment.step_cache:
                    self._state.cache.restore(self._moment.step_cache)
            return cloned(self._moment.output)

        output = crossing.proceed()
        self.step += 1
        if not self.whole:
            self._last_step = crossing
            states = {name: _copy_containers(vars(part)) for name, part in self._stateful.items()}
            randomness = self._generator.get_state()
            cached = self._state.cache.snapshot() if self._state.cache else None
            # A clone, because some pipelines write into the latents that a step gave them.
            self._moment = _Moment(cloned(output), states, randomness, self._answers, cached)
        return output

    def _stop(self, crossing: Crossing) -> None:
        self.result = (crossing.args, crossing.kwargs)
        raise GreenletExit

    def _zeros(self, blank: _Blank) -> torch.Tensor:
        return torch.zeros(blank.shape, dtype=blank.dtype, device=self._model.device)


def _copy_containers(state: dict[str, Any]) -> dict[str, Any]:
    """Schedulers replace their tensors, but change their lists in place. Configs never change."""
    return {
        name: copy.copy(value) if isinstance(value, list | dict | set) else value
        for name, value in state.items()
        if name != "_internal_dict"
    }
