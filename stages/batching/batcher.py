"""Running calls together, where that is both right and worth it."""

import functools
import logging
import traceback
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import torch

from stages.batching.batch_limit import BatchLimit
from stages.batching.batch_size import BatchSizer
from stages.batching.forward import Forwarder
from stages.batching.joining import JoinPlan, check_mixing, check_padding, find_plan
from stages.batching.padding import Padding
from stages.checkpoint import DECODER, DENOISER, ENCODER
from stages.cut.calls import Call
from stages.errors import one_line
from stages.model.model import Model
from stages.options import DECODE_TOKENS, BatchSize
from stages.runtime.devices import release_memory, timed, with_second_try
from stages.runtime.faults import is_out_of_memory, poisons_device

log = logging.getLogger(__name__)

T = TypeVar("T")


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
        self._call = Forwarder(model)
        self.in_model, self.parallel = self._call.in_model, self._call.parallel
        most = {ENCODER: None, DENOISER: model.options.batch_tokens, DECODER: DECODE_TOKENS}
        self._limits = {stage: BatchLimit(tokens) for stage, tokens in most.items()}
        self._model = model
        self._plans: dict[Hashable, JoinPlan | None] = {}
        """These are the plans by call structure, with None where joining was found to be wrong."""
        self._paddings: dict[str, Padding] = {}
        self._padded: dict[Hashable, JoinPlan | None] = {}
        """These are the plans for calls whose prompts differ in length."""
        self._mixed: dict[Hashable, JoinPlan | None] = {}
        """These are the plans for calls of which some have a LoRA on a given set of layers."""
        self._sizer: BatchSizer | None = None
        self._timing: Hashable = None
        """This is the kind of the chosen pass, if the sizer wants its time."""
        if self.single and not model.options.batch_tokens:
            self.batch_tokens = 1
        elif not model.options.batch_tokens:
            self._sizer = BatchSizer(model.options.max_batch_size)
            self.learned = BatchSize()

    @property
    def batch_tokens(self) -> int | None:
        """Give the most tokens in a denoiser's pass. Lack of memory may lower what was set."""
        return self._limits[DENOISER].tokens

    @batch_tokens.setter
    def batch_tokens(self, tokens: int | None) -> None:
        self._limits[DENOISER].most, self._sizer = tokens, None

    @property
    def learned(self) -> BatchSize | None:
        """Give what is known about the batch size, or None if that is fixed."""
        return self._sizer.known if self._sizer else None

    @learned.setter
    def learned(self, known: BatchSize | None) -> None:
        if self._sizer and known:
            self._sizer.known, self._limits[DENOISER].most = known, known.tokens

    @property
    def single(self) -> bool:
        """Say whether every call will run alone."""
        return self._model.options.max_batch_size == 1 or bool(self._model.options.step_cache)

    def choose(self, waiting: Sequence[Call]) -> list[int]:
        """Give the indices of the first call, and of those that should run with it."""
        oldest = waiting[0]
        limit = self._model.options.max_batch_size
        self._limits[oldest.stage].note_pass()
        if len(waiting) > 1 and (tokens := self._limits[oldest.stage].tokens) is not None:
            limit = min(limit, tokens // oldest.tokens)
        chosen = self._joinable(waiting, limit)[:limit] if min(len(waiting), limit) > 1 else [0]
        if not self._sizer or oldest.stage != DENOISER:
            return chosen
        kind = oldest.shapes, torch.get_num_threads()
        count, timing = self._sizer.plan(kind, len(chosen), lambda: oldest.tokens)
        self._timing, self.learned = kind if timing else None, self.learned
        return chosen[:count]

    def run(self, calls: Sequence[Call]) -> list[Any]:
        """Give each call's output, or the exception that it raises when run alone.

        A batch that raises is run in halves. An error that poisons the device is raised.
        """
        kind, self._timing = self._timing, None
        try:
            outputs = self._forward_timed(calls, kind) if kind else self._forward(calls)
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

    def _joinable(self, waiting: Sequence[Call], limit: int) -> list[int]:
        oldest = waiting[0]
        peers = {index: call for index, call in enumerate(waiting) if call.module == oldest.module}
        alike = [index for index, call in peers.items() if call.signature == oldest.signature]
        if len(alike) < min(limit, len(waiting)):
            padded = self._alike_when_padded(oldest, peers)
            if len(padded) > len(alike):
                first = self._paddings[oldest.module].level([oldest])[0]
                return self._with_fitting_loras(first, {index: peers[index] for index in padded})
        if len(alike) < 2 or not (plan := self._plan(oldest)):
            return [0]
        if plan.equal:
            wanted = oldest.contents(plan.equal)
            alike = [index for index in alike if waiting[index].contents(plan.equal) == wanted]
        return self._with_fitting_loras(oldest, {index: peers[index] for index in alike})

    def _with_fitting_loras(self, first: Call, calls: dict[int, Call]) -> list[int]:
        """Keep the calls whose LoRAs can share a pass with those of the first."""
        equal = [index for index, call in calls.items() if call.worn == first.worn]
        if len(equal) == len(calls) or not (plan := self._plan(first)):
            return equal

        def mixes(call: Call) -> bool:
            def check() -> JoinPlan:
                check_mixing(self._call, plan, first, layers)
                return plan

            if not (layers := call.worn.factors.layers if call.worn else frozenset()):
                return True
            problem = "calls of %s are joined only with those that have the same LoRAs: %s"
            return bool(self._try_once(self._mixed, first, check, problem, layers))

        return [index for index, call in calls.items() if mixes(call)] if mixes(first) else equal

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
        self,
        known: dict[Hashable, T | None],
        call: Call,
        attempt: Callable[[], T],
        problem: str,
        variant: Hashable = None,
    ) -> T | None:
        """Run `attempt` once for each call structure. Give its result, or None if it raised."""
        key = call.structure if variant is None else (call.structure, variant)
        if key not in known:
            try:
                known[key] = attempt()
            except FloatingPointError:
                return None
            except Exception as error:
                if poisons_device(error):
                    raise
                if not is_out_of_memory(error):
                    known[key] = None
                    log.warning(problem, call.module, one_line(error))
        if key in known:
            return known[key]
        # Memory ran out, which says nothing about smaller calls of this structure.
        if not isinstance(self.run([call])[0], Exception):
            self._limit_to(call, 1)
        return None

    def _forward_timed(self, calls: Sequence[Call], kind: Hashable) -> list[Any]:
        outputs: list[Any] = []
        streams = bool((offloader := self._model.placer.offloader) and offloader.streams)
        seconds = timed(self._model.device, lambda: outputs.extend(self._forward(calls)), streams)
        if self._sizer and not (self._model.peers and self._model.peers.live_loan):
            self._sizer.note(kind, calls[0].tokens, len(calls), seconds, streams)
            self.learned = self._sizer.known
        return outputs

    def _forward(self, calls: Sequence[Call]) -> list[Any]:
        first = calls[0]
        if len(calls) == 1:
            alone = functools.partial(self._call, first, first.inputs, calls)
            return [alone() if first.is_stateful else with_second_try(self._model.device, alone)]
        plan = self._plans.get(first.structure)
        if self._padded and not (plan and all(c.signature == first.signature for c in calls)):
            calls = self._paddings[first.module].level(calls)
            plan = self._padded[calls[0].structure]
        assert plan
        worn = [call.worn for call in calls] if any(c.worn != first.worn for c in calls) else []
        return plan.run(functools.partial(self._call, calls=calls, worn=worn), calls)
