"""Running calls together, where that is both right and worth it."""

import contextlib
import functools
import logging
import statistics
import time
import traceback
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import torch

from stages.batching.batch_limit import BatchLimit
from stages.batching.joining import JoinPlan, check_padding, find_plan
from stages.batching.padding import Padding
from stages.checkpoint import DECODER, DENOISER, ENCODER
from stages.cut.calls import Call
from stages.errors import one_line
from stages.model.model import Model
from stages.options import DECODE_TOKENS
from stages.runtime.devices import release_memory, synchronize, with_second_try
from stages.runtime.faults import is_out_of_memory, poisons_device
from stages.runtime.stopwatch import Stopwatch
from stages.runtime.tensors import cloned

log = logging.getLogger(__name__)

T = TypeVar("T")

WORTHWHILE_GAIN = 1.03
"""A larger batch must raise throughput by this much, since it makes every step slower."""
CLEAR_GAIN = 1.1


class Batcher:
    """Chooses which waiting calls of one model to join, and runs them as one forward pass.

    It owns each stage's batch limit, and the join plans that it has verified. It runs on the thread
    that runs the model; other threads only read its counters.
    """

    def __init__(self, model: Model) -> None:
        self.batch_sizes: Counter[int] = Counter()
        """This counts the denoiser's forward passes by the number of samples in them."""
        self.joined: Counter[str] = Counter()
        """This counts, by module, the calls that ran joined with others."""
        self.in_model = Stopwatch()
        most = {ENCODER: None, DENOISER: model.options.batch_tokens, DECODER: DECODE_TOKENS}
        self._limits = {stage: BatchLimit(tokens) for stage, tokens in most.items()}
        self._model = model
        self._plans: dict[Hashable, JoinPlan | None] = {}
        """These are the plans by call structure, with None where joining was found to be wrong."""
        self._paddings: dict[str, Padding] = {}
        self._padded: dict[Hashable, JoinPlan | None] = {}
        """These are the plans for calls whose prompts differ in length."""

    @property
    def batch_tokens(self) -> int | None:
        """Give the most tokens in a denoiser's pass. Lack of memory may lower what was set."""
        return self._limits[DENOISER].tokens

    @batch_tokens.setter
    def batch_tokens(self, tokens: int | None) -> None:
        self._limits[DENOISER].most = tokens

    @property
    def single(self) -> bool:
        """Say whether every call will run alone."""
        return self._model.options.max_batch_size == 1 or bool(self._model.options.step_cache)

    def choose(self, waiting: Sequence[Call]) -> list[int]:
        """Give the indices of the first call, and of those that should run with it."""
        oldest = waiting[0]
        limit = self._model.options.max_batch_size
        self._limits[oldest.stage].note_pass()
        if len(waiting) < 2:
            return [0]
        if (tokens := self._limits[oldest.stage].tokens) is not None:
            limit = min(limit, tokens // oldest.tokens)
        if limit < 2:
            return [0]
        peers = {index: call for index, call in enumerate(waiting) if call.module == oldest.module}
        alike = [index for index, call in peers.items() if call.signature == oldest.signature]
        if len(alike) < min(limit, len(waiting)):
            padded = self._alike_when_padded(oldest, peers)
            if len(padded) > len(alike):
                return padded[:limit]
        if len(alike) < 2 or not (plan := self._plan(oldest)):
            return [0]
        if plan.equal:
            wanted = oldest.contents(plan.equal)
            alike = [index for index in alike if waiting[index].contents(plan.equal) == wanted]
        return alike[:limit]

    def run(self, calls: Sequence[Call]) -> list[Any]:
        """Give each call's output, or the exception that it raises when run alone.

        A batch that raises is run in halves. An error that poisons the device is raised.
        """
        try:
            outputs = self._forward(calls)
        except Exception as error:
            if poisons_device(error):
                raise
            # Its frames would keep the failed pass's tensors in memory.
            traceback.clear_frames(error.__traceback__)
            if len(calls) == 1:
                return [error]
            too_large = is_out_of_memory(error)
        else:
            if calls[0].stage == DENOISER:
                self.batch_sizes[len(calls)] += 1
            if len(calls) > 1:
                self.joined[calls[0].module] += len(calls)
            return outputs
        half = (len(calls) + 1) // 2
        outputs = [*self.run(calls[:half]), *self.run(calls[half:])]
        # If a call also fails alone, the cause was that call and not the size of the batch.
        if too_large and not any(isinstance(output, Exception) for output in outputs):
            self._limit_to(calls[0], half)
        return outputs

    def measure(self, call: Call) -> int:
        """Find how many tokens a pass should hold, by doubling a batch until that stops paying."""
        if not self._plan(call):
            return call.tokens
        count, alone = 1, min(self._seconds_each(call, 1) for _ in range(3))
        while count < 256:
            each = min(self._seconds_each(call, count) for _ in range(2))
            # A larger batch only spreads a pass's fixed cost, so a gain beyond that would be noise.
            fixed = alone if count == 1 else (alone - each) * count / (count - 1)
            # Two doublings may show a gain that one leaves within the noise.
            sizes = [n for n in (2 * count, 4 * count) if fixed / n >= (WORTHWHILE_GAIN - 1) * each]
            larger = (n for n in sizes if self._gain(call, count, n) >= WORTHWHILE_GAIN)
            if (better := next(larger, None)) is None:
                break
            count = better
        return count * call.tokens

    def _limit_to(self, call: Call, count: int) -> None:
        release_memory(self._model.device)
        if self._limits[call.stage].lower(tokens := count * call.tokens):
            log.warning("a batch ran out of memory, so for now none has over %d tokens", tokens)

    def _plan(self, call: Call) -> JoinPlan | None:
        problem = "calls of %s will run singly: %s"
        return self._try_once(self._plans, call, lambda: find_plan(self._call, call), problem)

    def _alike_when_padded(self, oldest: Call, peers: dict[int, Call]) -> list[int]:
        if oldest.stage != DENOISER:
            return []
        if not (padding := self._paddings.get(oldest.module)):
            module = self._model.interceptors.modules[oldest.module]
            padding = self._paddings[oldest.module] = Padding(module)
        if not padding.suits(oldest):
            return []
        wanted = padding.signature(oldest)
        alike = {index: call for index, call in peers.items() if padding.signature(call) == wanted}
        if all(call.signature == oldest.signature for call in alike.values()):
            return []
        first = padding.level([oldest])[0]
        if not (plan := self._plan(first)):
            return []

        def check() -> JoinPlan:
            check_padding(self._call, plan, padding, oldest)
            return plan

        problem = "calls of %s are joined only where their prompts are equally long: %s"
        if not self._try_once(self._padded, first, check, problem):
            return []
        if not plan.equal:
            return list(alike)
        wanted = first.contents(plan.equal)
        return [i for i in alike if padding.level([alike[i]])[0].contents(plan.equal) == wanted]

    def _try_once(
        self, known: dict[Hashable, T | None], call: Call, attempt: Callable[[], T], problem: str
    ) -> T | None:
        """Run `attempt` once for each call structure. Give its result, or None if it raised."""
        if call.structure not in known:
            try:
                known[call.structure] = attempt()
            except FloatingPointError:
                return None
            except Exception as error:
                if poisons_device(error):
                    raise
                if not is_out_of_memory(error):
                    known[call.structure] = None
                    log.warning(problem, call.module, one_line(error))
        if call.structure in known:
            return known[call.structure]
        # Memory ran out, which says nothing about smaller calls of this structure.
        if not isinstance(self.run([call])[0], Exception):
            self._limit_to(call, 1)
        return None

    def _forward(self, calls: Sequence[Call]) -> list[Any]:
        first = calls[0]
        if len(calls) == 1:
            alone = functools.partial(self._call, first, first.inputs)
            # Half a pass may have written into a cache, which a second try would then read.
            stateful = first.carriers or first.state.cache
            return [alone() if stateful else with_second_try(self._model.device, alone)]
        plan = self._plans.get(first.structure)
        if self._padded and not (plan and all(c.signature == first.signature for c in calls)):
            calls = self._paddings[first.module].level(calls)
            plan = self._padded[calls[0].structure]
        assert plan
        return plan.run(self._call, calls)

    def _call(self, first: Call, inputs: tuple[Any, dict[str, Any]]) -> Any:
        args, kwargs = inputs
        name, _, method = first.module.partition(".")
        function = getattr(self._model.interceptors.modules[name], method or "__call__")
        timed = self.in_model if first.stage == DENOISER else contextlib.nullcontext()
        self._model.states.enter(first.state)
        try:
            with torch.inference_mode(), timed:
                output = function(*args, **kwargs)
        finally:
            self._model.states.leave()
        # Inference mode saves a few percent, but pipelines could not write into its tensors.
        return cloned(output)

    def _gain(self, call: Call, smaller: int, larger: int) -> float:
        """Time the two sizes in pairs, because a machine's speed drifts by more than the gain."""
        gains: list[float] = []
        try:
            while len(gains) < 2 or (len(gains) < 5 and min(gains) < CLEAR_GAIN):
                gains.append(self._seconds_each(call, smaller) / self._seconds_each(call, larger))
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            return 0
        return statistics.median(gains)

    def _seconds_each(self, call: Call, count: int) -> float:
        began = time.perf_counter()
        self._forward([call] * count)
        synchronize(self._model.device)
        return (time.perf_counter() - began) / count
