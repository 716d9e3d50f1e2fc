"""Timing a model's stages on this machine, one after another, for the planner."""

import gc
import itertools
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from dispatch.messages import Stage
from dispatch.planning.profiles import Profile
from stages.batching.runner import Runner
from stages.checkpoint import Checkpoint
from stages.errors import CannotSplit
from stages.media import rendering
from stages.media.made import Made
from stages.model.model import Model
from stages.options import Options
from stages.probe.interface import first_work
from stages.runtime.devices import choose_device
from stages.runtime.process import keep_freed_memory
from stages.work import Work

TIMED_STEPS = 6
REPEATS, SEARCH_REPEATS = 5, 2
WORTHWHILE_GAIN = 1.03
"""A larger batch must raise throughput by this much, since it makes every step slower."""


@dataclass(frozen=True)
class Measurement:
    profile: Profile
    tokens: int
    """The number of tokens in one sample."""
    gpu_bytes: float | None


def measure(checkpoint: Checkpoint, options: Options, arguments: Mapping[str, Any]) -> Measurement:
    """Time each stage with the pipeline keywords in `arguments`, or raise `CannotSplit`."""
    if reason := checkpoint.why_not_split():
        raise CannotSplit(reason)
    keep_freed_memory()
    threads = torch.get_num_threads()
    try:
        return _Timer(checkpoint, options, threads).measure(arguments)
    finally:
        torch.set_num_threads(threads)


class _Timer:
    def __init__(self, checkpoint: Checkpoint, options: Options, cores: int) -> None:
        self._checkpoint = checkpoint
        self._options = replace(options, prompt_cache_bytes=0, batch_tokens=2**40, compile=False)
        self._device = choose_device(options.device)
        self._cores = cores if self._device.type == "cpu" else None
        self._weights: dict[Stage, float] = {}
        self._runner: Runner | None = None

    def measure(self, arguments: Mapping[str, Any]) -> Measurement:
        torch.set_num_threads(1)
        plain = first_work(self._load(Stage.ENCODER)).arguments
        kept = {k: v for k, v in plain.items() if k in ("prompt", "class_labels") or "image" in k}
        request = Work({**kept, **arguments}, seed=0)
        encode, [work] = self._seconds(lambda: self._run([request])), self._run([request])

        [run] = self._load(Stage.DENOISER).complete([work])
        finished, steps, tokens = run.work(), run.step, run.tokens or 1
        del run
        setup = self._seconds(lambda: self._run([work], 0))
        step = self._batches(work, min(steps, TIMED_STEPS), setup)
        speedup = self._speedup(work, min(steps, TIMED_STEPS), setup, step)

        self._load(Stage.DECODER)
        decode = self._seconds(lambda: self._render(finished))
        where, memory = f"{self._cores} cores", None
        if self._device.type == "cuda":
            card = torch.cuda.get_device_properties(self._device)
            where, memory = card.name, card.total_memory
        times = encode, step, decode, steps, setup
        profile = Profile(f"measured on {where}", *times, self._weights, self._cores, speedup)
        return Measurement(profile, tokens, memory)

    def _batches(self, work: Work, steps: int, setup: float) -> dict[int, float]:
        most = self._options.max_batch_size
        sizes = itertools.takewhile(lambda size: size < 2 * most, (2**n for n in itertools.count()))
        timed: dict[int, float] = {}
        best = 1
        # One doubling can hide a gain within the noise, so the search ends only after two.
        for size in (min(size, most) for size in sizes if size <= 4 * best):
            timed[size] = self._step(work, size, steps, setup, SEARCH_REPEATS)
            if timed[best] / best >= WORTHWHILE_GAIN * timed[size] / size:
                best = size
        # The sizes are timed again, since the winner of the search probably had a lucky timing.
        return {size: self._step(work, size, steps, setup) for size in timed if size <= best}

    def _speedup(self, work: Work, steps: int, setup: float, step: Mapping[int, float]) -> float:
        if (self._cores or 1) == 1:
            return 1.0
        torch.set_num_threads(self._cores or 1)
        gains = [step[size] / self._step(work, size, steps, setup) for size in {1, max(step)}]
        torch.set_num_threads(1)
        return statistics.geometric_mean(gains)

    def _step(
        self, work: Work, size: int, steps: int, setup: float, repeats: int = REPEATS
    ) -> float:
        seconds = self._seconds(lambda: self._run([work] * size, steps), repeats)
        return max(seconds - size * setup, seconds / 2) / steps

    def _load(self, stage: Stage) -> Runner:
        """Load a stage in place of the last one, since the device may not have room for two."""
        self._runner = None
        gc.collect()
        self._runner = Runner(Model(self._checkpoint, {str(stage)}, self._options))
        self._weights[stage] = sum(self._runner.model.weights.values())
        return self._runner

    def _run(self, works: list[Work], steps: int | None = None) -> list[Work]:
        assert self._runner
        return [run.work() for run in self._runner.complete(works, steps=steps)]

    def _render(self, work: Work) -> None:
        assert self._runner
        made = Made.of(self._runner.complete([work])[0].result)
        form = {"image": "png", "sound": "wav"}.get(made.kind, "mp4")
        rendering.render_all(made, rendering.OutputSpec(form, sample_rate=48_000))

    def _seconds(self, action: Callable[[], object], repeats: int = REPEATS) -> float:
        """Time an action. Each one ends by copying to the host, so it waits for the device."""
        action()
        began = time.perf_counter()
        for _ in range(repeats):
            action()
        # The mean is used, because a server pays for the slow runs too.
        return (time.perf_counter() - began) / repeats
