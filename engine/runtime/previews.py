"""Carrying a sample's estimate from its denoiser to a decoder, and the picture to its job."""

import contextlib
import math
from dataclasses import replace

from ray.exceptions import RayError

from dispatch import messages as m
from engine.job_service.live_job import LiveJob
from engine.requests.spec import Spec
from engine.runtime.deployment import Deployment
from engine.runtime.worker_handle import WorkerHandle
from engine.worker.protocol import Assignment


async def draw(
    preview: m.Preview,
    denoiser: WorkerHandle,
    decoder: WorkerHandle,
    job: LiveJob,
    spec: Spec,
    model: Deployment,
) -> None:
    """Whatever goes wrong, it costs only the preview. Lost workers are noticed elsewhere."""
    [index], video = preview.hand_out.samples, spec.output_spec.format == "mp4"
    output_spec = replace(
        spec.output_spec, settings=None, format="jpeg" if video else spec.output_spec.format
    )
    with contextlib.suppress(RayError):
        work, header_ref = denoiser.actor.estimate.remote(preview.hand_out.attempt)
        if not (taken := await header_ref):
            return
        assignment = Assignment(
            preview.attempt,
            model.id,
            decoder.load_spec(model),
            spec.arguments,
            spec.recipe,
            spec.seed + index,
            output_spec,
            source_bytes=taken.size,
            pass_order=(math.inf,),
            threads=1,
            sharing=not model.capabilities.why_not_interleave,
            preview=True,
        )
        picture, header_ref = decoder.actor.run.remote(assignment, [work, None])
        header = await header_ref
        if not (header.error or header.tensors_lost):
            job.show(index, taken.step, taken.steps, await picture)
