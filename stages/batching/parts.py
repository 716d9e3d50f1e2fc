"""Dividing one denoiser call into the parts of a team, and putting their results together."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from stages.cut.calls import Call, Role, rows_of
from stages.features.parallel import tokens
from stages.features.parallel.groups import Group
from stages.features.parallel.team import Team
from stages.features.parallel.tokens import Coverage, Plans
from stages.model.model import Model
from stages.model.portable import PortableLoras, PortableState
from stages.runtime.private import pytree

Inputs = tuple[Any, dict[str, Any]]


class Layout(NamedTuple):
    """Each *lane* takes some of a call's rows, and its workers divide the tokens of those."""

    lanes: int
    width: int

    @property
    def size(self) -> int:
        return self.lanes * self.width

    def lane_of(self, rank: int) -> range:
        return range(first := rank - rank % self.width, first + self.width)


def layouts(rows: int, samples: int, workers: int, by_tokens: bool) -> list[Layout]:
    """Give the ways to use these workers. More lanes are better, as lanes exchange nothing."""
    even = [math.gcd(count, workers) for count in (rows, samples, 1)] if by_tokens else []
    found = [Layout(lanes, workers // lanes) for lanes in even]
    found += [Layout(min(count, workers), 1) for count in (rows, samples)]
    return [layout for layout in dict.fromkeys(found) if layout.size > 1]


@dataclass(frozen=True)
class LanePart:
    """What one lane of a team computes."""

    module: str
    inputs: Inputs
    state: PortableState
    loras: tuple[PortableLoras | None, ...]
    """These are the LoRAs of each row."""
    layout: Layout
    plans: Plans

    def perform(self, model: Model, team: Team) -> tuple[Any, Coverage]:
        """Compute as one member of the lane. A lane's first member sends the leader its result."""
        lane = self.layout.lane_of(team.rank)
        with self.prepared(model):
            output, coverage = self.compute(model, team.group(lane))
            if team.rank == lane[0] != 0:
                team.send(0, output)
        return output, coverage

    @contextlib.contextmanager
    def prepared(self, model: Model) -> Iterator[None]:
        _held = model.controlnets.hold_module(self.module)
        loaded = {loras: loras.on(model) for loras in set(self.loras) if loras}
        worn = [
            adapted.worn if loras and (adapted := loaded[loras]) else None for loras in self.loras
        ]
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.state.in_place(model))
            model.linears.slots.wear(worn if len(set(worn)) > 1 else worn[:1], len(worn))
            stack.callback(model.linears.slots.wear, ())
            if self.layout.width > 1:
                stack.enter_context(by_blocks(model, self.module))
            yield

    def compute(self, model: Model, group: Group) -> tuple[Any, Coverage]:
        def call() -> Any:
            return model.interceptors.modules[self.module](*self.inputs[0], **self.inputs[1])

        return (
            tokens.run_shared(call, self.plans, group) if group.size > 1 else (call(), Coverage())
        )


@contextlib.contextmanager
def by_blocks(model: Model, module: str) -> Iterator[None]:
    """Compiled code would hide a block's attention, and a whole network's would hide its blocks."""
    with model.compiler.bypassed() if model.compiler else contextlib.nullcontext():  # noqa: SIM117
        with tokens.blocks_wrapped(model.interceptors.modules[module]):
            yield


def divide(
    model: Model, inputs: Inputs, calls: Sequence[Call], layout: Layout, plans: Plans
) -> list[LanePart]:
    """Give each lane's part of `inputs`, which are those of the calls, joined if they are several.

    The rows are dealt out in turn, so a lane gets whole samples where their number allows.
    """
    first, rows = calls[0], rows_of(inputs)
    state = PortableState.of(model, first.state, layout.size)
    loras = [PortableLoras.of(call.state.adapters) for call in calls]
    needed = plans if layout.width > 1 else {}
    parts = []
    for lane, own in enumerate(_inputs_by_lane(first, inputs, layout.lanes)):
        worn = tuple(loras[row % len(calls)] for row in range(lane, rows or 1, layout.lanes))
        parts.append(LanePart(first.module, own, state, worn, layout, needed))
    return parts


def merge(outputs: Sequence[Any], rows: int) -> Any:
    """Put the lanes' results together. Every tensor in them is taken to have rows."""
    if (lanes := len(outputs)) == 1:
        return outputs[0]
    counts = [len(range(lane, rows, lanes)) for lane in range(lanes)]

    def is_row_list(value: Any) -> bool:
        """Residuals are in a list too, but each of those has rows."""
        is_list = isinstance(value, list) and len(value) in counts
        return is_list and not all(torch.is_tensor(v) and len(v) in counts for v in value)

    def merged(*parts: Any) -> Any:
        if isinstance(parts[0], list):
            return [parts[row % lanes][row // lanes] for row in range(rows)]
        if not isinstance(parts[0], torch.Tensor):
            return parts[0]
        entries = [part.unflatten(0, (n, -1)) for part, n in zip(parts, counts, strict=True)]
        return torch.cat([entries[row % lanes][row // lanes] for row in range(rows)])

    return pytree.tree_map(merged, *outputs, is_leaf=is_row_list)


def _inputs_by_lane(first: Call, inputs: Inputs, lanes: int) -> list[Inputs]:
    if lanes == 1:
        return [inputs]
    whole = Call(first.module, inputs, first.state)
    pairs = list(zip(whole.leaves, whole.roles, strict=True))
    dealt = ([_dealt(*pair, whole.rows, lane, lanes) for pair in pairs] for lane in range(lanes))
    return [whole.with_leaves(leaves).inputs for leaves in dealt]


def _dealt(leaf: Any, role: Role, rows: int, lane: int, lanes: int) -> Any:
    if role is Role.LIST:
        return leaf[lane::lanes]
    if role in (Role.ROWS, Role.FOLDED):
        return leaf.unflatten(0, (rows, -1))[lane::lanes].flatten(0, 1).contiguous()
    return leaf
