"""Computing a denoiser's pass together with the peers that its worker has been lent."""

import logging
import math
import statistics
import time
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from stages.batching import parts
from stages.batching.parts import Inputs, Layout
from stages.batching.rounding import ROUNDING_MARGIN, rounding_of
from stages.cut.calls import Call, rows_of
from stages.errors import one_line
from stages.features.parallel.peers import Loan, Peers, Use
from stages.features.parallel.team import would_recur
from stages.features.parallel.tokens import Planner
from stages.model.model import Model
from stages.runtime.devices import timed
from stages.runtime.faults import poisons_device
from stages.runtime.stopwatch import Stopwatch
from stages.runtime.tensors import agree, cloned, is_transparent, rounds_coarsely, tensors

log = logging.getLogger(__name__)

TIMED_EVERY = 8
"""Without a loan, one pass in so many is timed, since timing makes a GPU's host wait."""
MOST_LOOKS = 3
NO_WAY = "its passes can be divided neither by rows nor by tokens"
PATIENCE = 2
"""A team is given up after this many times what its pass would take alone, and some slack."""

Forward = Callable[[Inputs], Any]


@dataclass
class _Kind:
    """What is known about the passes of one structure, and of about one size."""

    by_tokens: bool | None = None
    """Its blocks have plans. It is None until they have been looked at."""
    looks: int = 0
    why_not: str | None = None
    right: set[Layout] = field(default_factory=set)
    wrong: dict[Layout, str] = field(default_factory=dict)
    """These layouts were given up, each for this reason."""
    paces: defaultdict[Hashable, deque[float]] = field(
        default_factory=lambda: defaultdict(lambda: deque(maxlen=5))
    )
    """These are the latest seconds for a token without peers, by what else they depend on."""


class ParallelPasses:
    """Owns the plans and the checks of one model's shared passes. Only for the model's thread.

    A kind of pass first runs alone, while its blocks are planned. With each new layout it then runs
    both ways, and the results are compared. Whatever goes wrong in a team, the pass runs alone.
    """

    def __init__(self, model: Model, in_model: Stopwatch) -> None:
        self.degree = 1
        """So many workers computed the last pass."""
        self.why_alone: str | None = None
        """This is the latest reason why a pass could not use the peers that it had."""
        self._model, self._in_model, self._planner = model, in_model, Planner()
        self._kinds: defaultdict[Hashable, _Kind] = defaultdict(_Kind)
        self._passes = 0

    def run(self, peers: Peers, inputs: Inputs, calls: Sequence[Call], forward: Forward) -> Any:
        """`inputs` are the calls' own, joined if they are several. `forward` runs them alone."""
        self.degree, self._passes, loan = 1, self._passes + 1, peers.live_loan
        if not loan and self._passes % TIMED_EVERY:
            return forward(inputs)
        first = calls[0]
        kind = self._kinds[first.structure, len(calls), round(2 * math.log2(first.tokens))]
        if not loan:
            return self._alone(kind, first, inputs, forward)[0]
        if kind.by_tokens is None:
            output = self._look_at(kind, first, inputs, forward)
            if kind.why_not or not loan.insists:
                return output
        if not self._layout(kind, inputs, calls, 1 + len(loan.peers)):
            self._step_back(kind.why_not or next(iter(kind.wrong.values()), NO_WAY))
            output, seconds = self._alone(kind, first, inputs, forward)
            loan.note(Use(1 + len(loan.peers), (), seconds, seconds))
            return output
        return self._with_peers(peers, loan, kind, inputs, calls, forward)

    def _with_peers(
        self,
        peers: Peers,
        loan: Loan,
        kind: _Kind,
        inputs: Inputs,
        calls: Sequence[Call],
        forward: Forward,
    ) -> Any:
        first, began = calls[0], time.perf_counter()
        free = peers.ask(self._model.id)
        if not (layout := self._layout(kind, inputs, calls, 1 + len(free))):
            return self._alone(kind, first, inputs, forward)[0]
        is_new, paces = layout not in kind.right, kind.paces[self._conditions()]
        expected = self._alone(kind, first, inputs, forward)[0] if is_new or not paces else None
        alone, helpers = statistics.median(paces) * first.tokens, tuple(free[: layout.size - 1])
        # The peers may have got work of their own during that pass.
        if expected is not None and not set(helpers) <= set(peers.ask(self._model.id)):
            return expected
        try:
            output = self._together(peers, helpers, kind, layout, inputs, calls, PATIENCE * alone)
        except Exception as error:
            if poisons_device(error):
                raise
            problem, is_wrong = one_line(error), is_new and would_recur(error)
        else:
            if is_new and not is_same(output, expected, inputs, forward):
                # One sample's NaN says nothing about sharing.
                if all(tensor.isfinite().all() for tensor in tensors(expected)):
                    kind.wrong[layout] = "a shared pass gave another result"
                return expected
            kind.right.add(layout)
            self.degree, is_typical = layout.size, expected is None and not peers.made_links
            seconds = time.perf_counter() - began
            loan.note(Use(1 + len(free), helpers, seconds, alone if is_typical else None))
            return output
        # If this raises too, as for a cancelled sample, the team was not at fault.
        output = forward(inputs) if expected is None else expected
        if is_wrong:
            kind.wrong[layout] = problem
        else:
            peers.fail(problem)
        return output

    def _together(
        self,
        peers: Peers,
        helpers: Sequence[str],
        kind: _Kind,
        layout: Layout,
        inputs: Inputs,
        calls: Sequence[Call],
        seconds: float,
    ) -> Any:
        lanes = parts.divide(self._model, inputs, calls, layout, self._planner.plans)
        with self._in_model, peers.team(self._model.id, helpers, seconds) as team:
            for rank in range(1, layout.size):
                team.send(rank, lanes[rank // layout.width])
            own, coverage = lanes[0].perform(self._model, team)
            others = [team.receive(rank) for rank in range(layout.width, layout.size, layout.width)]
        if coverage.outgrown and kind.looks < MOST_LOOKS:
            kind.by_tokens = None
        return cloned(parts.merge([own, *others], rows_of(inputs)))

    def _look_at(self, kind: _Kind, first: Call, inputs: Inputs, forward: Forward) -> Any:
        """Make the pass alone, and find out how it could be divided."""
        if first.is_stateful:
            kind.by_tokens, kind.why_not = False, why_stateful(first)
            return forward(inputs)
        before, kind.looks = cloned(inputs), kind.looks + 1
        with parts.by_blocks(self._model, first.module):
            output, coverage = self._planner.learn(lambda: forward(inputs))
        kind.by_tokens, kind.why_not = coverage.suffices, why_unsendable(before, inputs, output)
        return output

    def _layout(
        self, kind: _Kind, inputs: Inputs, calls: Sequence[Call], workers: int
    ) -> Layout | None:
        found = parts.layouts(rows_of(inputs) or 1, len(calls), workers, bool(kind.by_tokens))
        return next((f for f in found if not kind.why_not and f not in kind.wrong), None)

    def _alone(
        self, kind: _Kind, first: Call, inputs: Inputs, forward: Forward
    ) -> tuple[Any, float]:
        outputs: list[Any] = []
        seconds = timed(self._model.device, lambda: outputs.append(forward(inputs)), waits=True)
        kind.paces[self._conditions()].append(seconds / first.tokens)
        return outputs[0], seconds

    def _conditions(self) -> Hashable:
        compiler = self._model.compiler
        return torch.get_num_threads(), bool(compiler and compiler.busy)

    def _step_back(self, reason: str) -> None:
        if reason != self.why_alone:
            self.why_alone = reason
            log.warning("some steps run on one denoiser: %s", reason)


def why_stateful(call: Call) -> str | None:
    if call.state.cache:
        return "a step cache keeps state on the worker that holds the sample"
    return "the denoiser is given an object in which it may keep state" if call.carriers else None


def why_unsendable(before: Inputs, after: Inputs, output: Any) -> str | None:
    """`before` is a copy of the inputs, from before the pass that gave this output."""
    old, new = tensors(before), tensors(after)
    if len(old) != len(new) or not all(map(_is_unchanged, old, new)):
        return "the denoiser writes into its inputs, of which a peer has only copies"
    return None if is_transparent(output) else "the denoiser's result cannot be taken apart"


def is_same(output: Any, expected: Any, inputs: Inputs, forward: Forward) -> bool:
    """In half precision, the results may differ by as much as the model's own rounding makes."""
    if not rounds_coarsely((inputs, expected)):
        return agree(output, expected, 1e-4)
    return agree(output, expected, 0.02) or agree(
        output, expected, ROUNDING_MARGIN * rounding_of(forward, inputs, expected)
    )


def _is_unchanged(old: torch.Tensor, new: torch.Tensor) -> bool:
    return old.shape == new.shape and bool(((old == new) | old.isnan()).all())
