"""The host's part in a step. It should run ahead of the device, and have little to do."""

import statistics
import time
import warnings
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import stages as package
from benchmarks.gpu.bench import Bench, Stages, levels
from stages.checkpoint import DENOISER, stage_of
from stages.runtime.stacks import under_root

MOST_ADDED_MS = 0.2
TIMED_STEPS = 100


def waits(bench: Bench) -> None:
    """The lines at which the host waits for the device inside a step, alone and in a batch."""
    bench.require("cuda")
    stages, places = bench.stages(), Counter[str]()
    bench.denoised(stages, 2)
    stages.denoiser.runner.batcher.batch_tokens = 2**40

    def watch(step: Callable[[], None]) -> None:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                step()
            finally:
                torch.cuda.set_sync_debug_mode("default")
        places.update(f"{w.filename}:{w.lineno}" for w in caught if "a sync" in str(w.message))

    for samples in (1, 2):
        _in_a_step(bench, stages, samples, watch)
    ours = [place for place in places if place.startswith(str(Path(package.__file__).parent))]
    bench.note(waits=places)
    bench.expect(not ours, f"it waits at {', '.join(ours)}")


def host_time(bench: Bench) -> None:
    """What the stages add to a step. The model has every layer, but is only called once."""
    pipeline = bench.stock()
    stages = bench.load(bench.folder)
    runner = stages.denoiser.runner
    for modules in (pipeline.components, runner.model.interceptors.modules):
        for name in (name for name in modules if stage_of(name) == DENOISER):
            _answer_from_memory(modules[name])
    counts = TIMED_STEPS, 2 * TIMED_STEPS
    works = {count: stages.encoder.encode(bench.arguments(count), 0) for count in counts}

    def step_ms() -> tuple[float, float]:
        theirs = bench.step_ms(
            lambda count: pipeline(**bench.arguments(count), output_type="latent"), TIMED_STEPS
        )
        return theirs, bench.step_ms(lambda count: runner.complete([works[count]]), TIMED_STEPS)

    pairs = [step_ms() for _ in range(7)]
    added = round(statistics.median(ours - theirs for theirs, ours in pairs), 3)
    bench.note(stock_ms=statistics.median(theirs for theirs, _ in pairs), added_ms=added)
    bench.expect(added < MOST_ADDED_MS, f"the stages add {added} ms to a step")


def compiled(bench: Bench) -> None:
    """Kernels are built and used, keep the picture, and do not make the host wait."""
    bench.require("cuda")
    eager = bench.load(bench.folder)
    stages = bench.load(bench.folder, compile=True)
    compiler = stages.denoiser.runner.model.compiler
    assert compiler
    bench.denoised(stages)
    bench.note(compile_seconds=round(bench.seconds(compiler.wait)))
    bench.denoised(stages)
    bench.note(compile_error=compiler.error, compiled_calls=compiler.compiled_calls)
    bench.expect(compiler.compiled_calls and not compiler.error, "some blocks are not compiled")

    def measure(way: Stages) -> dict[str, float]:
        shares = []

        def watch(step: Callable[[], None]) -> None:
            queued: list[float] = []
            done = bench.seconds(lambda: queued.append(_timed(step)))
            shares.append(queued[0] / done)

        _in_a_step(bench, way, 1, watch)
        step_ms = bench.step_ms(lambda count: bench.denoised(way, count))
        return {"step_ms": step_ms, "hosts_share": round(shares[0], 2)}

    figures = {"eager": measure(eager), "compiled": measure(stages)}
    pictures = [way.decoder.decode(bench.denoised(way)[0]) for way in (eager, stages)]
    bench.note(**figures, error_of_255=levels(*pictures))
    ahead = figures["compiled"]["hosts_share"] < max(0.5, figures["eager"]["hosts_share"])
    bench.expect(ahead, "the host waits for compiled blocks")


def _in_a_step(
    bench: Bench, stages: Stages, samples: int, watch: Callable[[Callable[[], None]], None]
) -> None:
    """Give `watch` the samples' third step to take. What is done only once is over by then."""
    runner = stages.denoiser.runner
    works = [stages.encoder.encode(bench.arguments(5), seed) for seed in range(samples)]

    def take() -> None:
        runs = [runner.start(work) for work in works]

        def reach(step: int) -> None:
            while runner.waiting and min(run.step for run in runs) < step:
                runner.advance()

        reach(2)
        watch(lambda: reach(3))
        for run in runs:
            runner.drop(run)
            if run.error:
                raise run.error

    under_root(take)


def _timed(action: Callable[[], None]) -> float:
    """Until the host is through with it, wherever the device is by then."""
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def _answer_from_memory(module: Any) -> None:
    forward, answers = module.forward, list[Any]()

    def remembered(*args: Any, **kwargs: Any) -> Any:
        if not answers:
            answers.append(forward(*args, **kwargs))
        return answers[0]

    module.forward = remembered
