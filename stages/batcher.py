"""Running denoiser calls together, where that is both right and worth it."""

import logging
import statistics
import time
import traceback
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from stages.calls import Call, Splitter, agree, join, rounds_coarsely
from stages.errors import one_line
from stages.faults import is_out_of_memory, poisons_device
from stages.model import Model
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
        self.in_model = Stopwatch()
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
        if self.batch_tokens is not None:
            limit = min(limit, self.batch_tokens // oldest.tokens)
        if limit < 2 or len(waiting) < 2:
            return [0]
        alike = [i for i, call in enumerate(waiting) if call.signature == oldest.signature]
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
            self.batch_sizes[len(calls)] += 1
            return outputs
        half = (len(calls) + 1) // 2
        outputs = [*self.run(calls[:half]), *self.run(calls[half:])]
        # If a call fails alone too, it was that call and not the size of the batch.
        if too_large and not any(isinstance(output, Exception) for output in outputs):
            self._limit_to(half * calls[0].tokens)
        return outputs

    def joins_rightly(self, call: Call) -> bool:
        if call.structure not in self._splitters:
            try:
                self._splitters[call.structure] = self._verify(call, call.stranger())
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
            self._limit_to(call.tokens)
        return False

    def measure(self, call: Call) -> int:
        """How many tokens the device gains from: double a batch until that stops paying."""
        if not self.joins_rightly(call):
            return call.tokens
        count, alone = 1, min(self._seconds_each(call, 1) for _ in range(3))
        while count < 256:
            # Two doublings may show a gain that one leaves within the noise. Neither can save more
            # than a lone pass takes, which is nothing to speak of in a pass 32 times as long.
            each = self._seconds_each(call, count)
            sizes = [n for n in (2 * count, 4 * count) if n * each <= 32 * alone]
            larger = (n for n in sizes if self._gain(call, count, n) >= WORTHWHILE_GAIN)
            if (better := next(larger, None)) is None:
                break
            count = better
        return count * call.tokens

    def _limit_to(self, tokens: int) -> None:
        if self.batch_tokens is None or tokens < self.batch_tokens:
            self.batch_tokens = tokens
            log.warning("a batch ran out of memory, so none will have over %d tokens", tokens)

    def _verify(self, a: Call, b: Call) -> Splitter:
        alone = [self._call([a]), self._call([b])]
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
        with self._model.states.use(first.state), torch.inference_mode(), self.in_model:
            output = self._model.seams.modules[first.module](*args, **kwargs)
        # Inference mode saves a few percent, but pipelines could not write into its tensors.
        return pytree.tree_map_only(torch.Tensor, torch.clone, output)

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
