"""The features that are off by default, each against the plain way: its picture, and its time."""

from typing import Any

from benchmarks.gpu.bench import Bench, Stages, levels
from stages.runtime.devices import runtime

STEPS = 8
"""This is enough for a graph to be captured, verified and replayed."""


def graphs(bench: Bench) -> None:
    """With `--cuda-graphs`, alone and in a batch."""
    bench.require_accelerator()
    model = _compare(bench, 1, cuda_graphs=True).denoiser.runner.model
    assert model.graphs
    bench.note(replays=model.graphs.replays)
    bench.expect(model.graphs.replays, "no graph was replayed")


def attention(bench: Bench) -> None:
    """With `--attention-backend auto`. Another kernel rounds differently."""
    bench.require_accelerator()
    model = _compare(bench, 8, attention_backend="auto").denoiser.runner.model
    assert model.attention
    bench.note(backends=sorted({name or "native" for name in model.attention.chosen.values()}))


def pinned(bench: Bench) -> None:
    """With `--pinned-copies`, a cursor has the same bytes once the device has caught up."""
    bench.require_accelerator()
    stages = _compare(bench, 0, pinned_copies=True)
    work = stages.encoder.encode(bench.arguments(), 0)
    [run] = stages.denoiser.runner.complete([work], steps=1)
    early = run.work(pinned=True).cursor
    (copied := runtime(bench.device).Event()).record()
    copied.synchronize()
    plain = run.work().cursor
    assert early and plain
    pairs = zip(early.state.buffers, plain.state.buffers, strict=True)
    bench.expect(all((a == b).all() for a, b in pairs), "a pinned copy has other bytes")


def _compare(bench: Bench, allowed: float, **option: Any) -> Stages:
    """`allowed` is the largest error of 255. The two ways are on the device one at a time."""
    pictures, figures, batch = [], {}, bench.settings.batch
    for name, options in (("plain", {}), ("with_it", option)):
        stages = None
        bench.unload()
        stages = bench.load(bench.folder, batch_tokens=2**40, **options)
        bench.denoised(stages, STEPS, batch)
        pictures.append(stages.decoder.decode(bench.denoised(stages, STEPS)[0]))
        figures[name] = _step_times(bench, stages)
    bench.note(step_ms=figures, error_of_255=(error := levels(*pictures)))
    bench.expect(error <= allowed, "it changes the picture")
    assert stages
    return stages


def _step_times(bench: Bench, stages: Stages) -> dict[str, float]:
    batch = bench.settings.batch
    each = bench.step_ms(lambda count: bench.denoised(stages, count, batch), tries=1) / batch
    return {"alone": bench.step_ms(lambda count: bench.denoised(stages, count)), "batched": each}
