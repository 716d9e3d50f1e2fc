"""One step and one decode at the default size, so that a GPU which lacks room is never ready."""

import logging
from dataclasses import replace

from stages.batching.runner import Runner
from stages.checkpoint import DECODER, DENOISER, ENCODER
from stages.errors import CheckpointError, one_line
from stages.features import tiling
from stages.probe.interface import default_request
from stages.probe.results import DefaultSize, Interface
from stages.runtime.faults import is_out_of_memory, poisons_device
from stages.work import Work

log = logging.getLogger(__name__)


def probe_full_size(
    runner: Runner, work: Work | None, interface: Interface, size: DefaultSize
) -> Work | None:
    """`work` is what the stage before gave back. None says that it could not be rehearsed."""
    if ENCODER in runner.model.stages:
        multiples = interface.size_multiple, interface.frame_multiple
        task, steps = next(iter(interface.tasks)), 2 if runner.whole else None
        work = Work(
            default_request(runner.model.interceptors, task, size, steps, *multiples), seed=0
        )
    try:
        return work and _take_through(runner, work)
    except Exception as error:
        if poisons_device(error):
            raise
        if is_out_of_memory(error):
            raise CheckpointError(
                "its GPU has no room for a request of the default size; use fewer workers on it, "
                f"or a smaller --default size=WIDTHxHEIGHT: {one_line(error)}"
            ) from None
        log.warning("a request of the default size could not be tried: %s", one_line(error))
        return None


def _take_through(runner: Runner, work: Work) -> Work:
    stages = runner.model.stages
    if not runner.whole and stages != {DECODER}:
        [run] = runner.complete([work], stages - {DECODER}, steps=1)
        # The estimate is a cursor past every step, from which a decoder can go on.
        work = replace(run.work(), cursor=run.estimate() if DENOISER in stages else None)
    if DECODER in stages and tiling.WARNING in runner.complete([work])[0].warnings:
        log.warning("at the default size there is only room to decode in tiles")
    return work
