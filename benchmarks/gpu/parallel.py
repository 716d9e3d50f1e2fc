"""A step that two GPUs share, against the same step on one."""

from benchmarks.gpu.bench import Bench, Skipped, levels
from benchmarks.harness.teams import together
from stages import Denoiser
from stages.runtime.devices import runtime

ALLOWED_LEVELS = 8
"""Attention adds its keys up in another order, which half precision rounds differently."""


def parallel(bench: Bench) -> None:
    """The two denoisers are threads of one process, so their time would say nothing."""
    bench.require_accelerator()
    if runtime(bench.device).device_count() < 2:
        raise Skipped("it needs two GPUs")
    stages = bench.load(bench.folder)
    alone = stages.decoder.decode(bench.denoised(stages)[0])
    peer = Denoiser(bench.folder, device=f"{bench.device.type}:1")
    with together([stages.denoiser, peer]) as workers:
        loan = workers.lend(1)
        shared = stages.decoder.decode(bench.denoised(stages)[0])
    reason = loan.failure or stages.denoiser.runner.batcher.parallel.why_alone
    bench.note(shared_passes=len(loan.uses), error_of_255=(error := levels(shared, alone)))
    bench.expect(not reason, f"a step ran on one GPU: {reason}")
    bench.expect(error <= ALLOWED_LEVELS, "it changes the picture")
