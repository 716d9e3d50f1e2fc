"""Running calls together, where that is both right and worth it."""

import contextlib
import logging
import statistics
import time
import traceback
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from stages.calls import (
    Call,
    Splitter,
    agree,
    cloned,
    is_transparent,
    join,
    rounds_coarsely,
    tensors,
)
from stages.checkpoint import DECODER, DENOISER
from stages.errors import one_line
from stages.faults import is_out_of_memory, poisons_device
from stages.model import Model
from stages.options import DECODE_TOKENS
from stages.stopwatch import Stopwatch

log = logging.getLogger(__name__)

WORTHWHILE_GAIN = 1.03
"""A larger batch must raise throughput by this much, since it makes every step slower."""
CLEAR_GAIN = 1.1


class Batcher:
    def __init__(self, model: Model) -> None:
        self.batch_tokens = model.options.batch_tokens
        self.batch_sizes: Counter[int] = Counter()
        """How many forward passes served each number of samples."""
        self.joined: Counter[str] = Counter()
        """How many calls of each module ran in company."""
        self.in_model = Stopwatch()
        self._other_tokens = {DECODER: DECODE_TOKENS}
        """What `batch_tokens` is to the denoiser, by stage."""
        self._model = model
        self._splitters: dict[Hashable, Splitter | None] = {}
        """By call structure, and None where joining was found to be wrong."""

    @property
    def single(self) -> bool:
        """Whether no two calls will ever be joined."""
        return self._model.options.max_batch_size == 1 or bool(self._model.options.step_cache)

    def choose(self, waiting: Sequence[Call]) -> list[int]:
        """The indices of the first call, and of those that should run with it."""
        oldest = waiting[0]
        limit = self._model.options.max_batch_size
        if (tokens := self._most_tokens(oldest.stage)) is not None:
            limit = min(limit, tokens // oldest.tokens)
        if limit < 2 or len(waiting) < 2:
            return [0]
        alike = [
            index
            for index, call in enumerate(waiting)
            if call.module == oldest.module and call.signature == oldest.signature
        ]
        return alike[:limit] if len(alike) > 1 and self.joins_rightly(oldest) else [0]

    def run(self, calls: Sequence[Call]) -> list[Any]:
        """Each call's output, or the exception that it raises when run alone.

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
        # If a call fails alone too, it was that call and not the size of the batch.
        if too_large and not any(isinstance(output, Exception) for output in outputs):
            self._limit_to(calls[0], half)
        return outputs

    def joins_rightly(self, call: Call) -> bool:
        if call.structure not in self._splitters:
            try:
                self._splitters[call.structure] = self._verify(call, call.stranger())
            except FloatingPointError:
                return False
            except Exception as error:
                if poisons_device(error):
                    raise
                if not is_out_of_memory(error):
                    self._splitters[call.structure] = None
                    log.warning("calls of %s will run singly: %s", call.module, one_line(error))
        if call.structure in self._splitters:
            return self._splitters[call.structure] is not None
        # Memory ran out, which says nothing about smaller calls of this structure.
        if not isinstance(self.run([call])[0], Exception):
            self._limit_to(call, 1)
        return False

    def measure(self, call: Call) -> int:
        """How many tokens the device gains from: double a batch until that stops paying."""
        if not self.joins_rightly(call):
            return call.tokens
        count, alone = 1, min(self._seconds_each(call, 1) for _ in range(3))
        while count < 256:
            each = min(self._seconds_each(call, count) for _ in range(2))
            # A larger batch only spreads a pass's fixed cost thinner, so any more gain is noise.
            fixed = alone if count == 1 else (alone - each) * count / (count - 1)
            # Two doublings may show a gain that one leaves within the noise.
            sizes = [n for n in (2 * count, 4 * count) if fixed / n >= (WORTHWHILE_GAIN - 1) * each]
            larger = (n for n in sizes if self._gain(call, count, n) >= WORTHWHILE_GAIN)
            if (better := next(larger, None)) is None:
                break
            count = better
        return count * call.tokens

    def _most_tokens(self, stage: str) -> int | None:
        return self.batch_tokens if stage == DENOISER else self._other_tokens.get(stage)

    def _limit_to(self, call: Call, count: int) -> None:
        tokens, before = count * call.tokens, self._most_tokens(call.stage)
        if before is not None and before <= tokens:
            return
        if call.stage == DENOISER:
            self.batch_tokens = tokens
        else:
            self._other_tokens[call.stage] = tokens
        log.warning("a batch ran out of memory, so none will have over %d tokens", tokens)

    def _verify(self, a: Call, b: Call) -> Splitter:
        alone = [self._call([a]), self._call([b])]
        if not all(tensor.isfinite().all() for tensor in tensors(alone[0])):
            raise FloatingPointError("one sample's NaN says nothing about joining")
        if not is_transparent(alone):
            raise ValueError("its result holds an object that cannot be taken apart")
        output = self._call([a, b])
        splitter = Splitter.learn(alone[0], output)
        joined = splitter.split(output, 2)
        coarse = rounds_coarsely((a.leaves, alone))
        if not agree(joined, alone, 0.05 if coarse else 1e-4):
            raise ValueError("a joined call gives another result")
        # Half precision leaves room for a wrong batch above. But batches of one size use the same
        # kernels, so a sample's result must hardly depend on its place or on its neighbour.
        tight = 2e-3 if coarse else 1e-5
        if not agree(joined, splitter.split(self._call([b, a]), 2)[::-1], tight):
            raise ValueError("a joined call's result depends on its order")
        if not agree(joined[0], splitter.split(self._call([a, a]), 2)[0], tight):
            raise ValueError("a joined call's result depends on its neighbour")
        return splitter

    def _forward(self, calls: Sequence[Call]) -> list[Any]:
        if len(calls) == 1:
            return [self._call(calls)]
        splitter = self._splitters[calls[0].structure]
        assert splitter
        return splitter.split(self._call(calls), len(calls))

    def _call(self, calls: Sequence[Call]) -> Any:
        first = calls[0]
        args, kwargs = first.inputs if len(calls) == 1 else join(calls)
        name, _, method = first.module.partition(".")
        function = getattr(self._model.seams.modules[name], method or "__call__")
        timed = self.in_model if first.stage == DENOISER else contextlib.nullcontext()
        with self._model.states.use(first.state), torch.inference_mode(), timed:
            output = function(*args, **kwargs)
        # Inference mode saves a few percent, but pipelines could not write into its tensors.
        return cloned(output)

    def _gain(self, call: Call, smaller: int, larger: int) -> float:
        """Timed in pairs, because a machine's speed drifts by more than the gain in question."""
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
        if self._model.device.type != "cpu":
            torch.accelerator.synchronize(self._model.device)
        return (time.perf_counter() - began) / count
