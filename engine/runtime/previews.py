"""Carrying a sample's estimate from its denoiser to a decoder, and the picture to its job."""

import contextlib
import math
from dataclasses import replace

from ray.exceptions import RayError

from dispatch import messages as m
from engine.job_service.live_job import LiveJob
from engine.requests.spec import Spec
from engine.runtime.deployment import Deployment
from engine.runtime.worker_handle import Member
from engine.worker.protocol import Assignment


async def draw(
    preview: m.Preview,
    denoiser: Member,
    decoder: Member,
    job: LiveJob,
    spec: Spec,
    model: Deployment,
) -> None:
    """Whatever goes wrong, it costs only the preview. Lost workers are noticed elsewhere."""
    [index], video = preview.hand_out.samples, spec.rendition.format == "mp4"
    rendition = replace(
        spec.rendition, settings=None, format="jpeg" if video else spec.rendition.format
    )
    with contextlib.suppress(RayError):
        work, header_ref = denoiser.actor.estimate.remote(preview.hand_out.attempt)
        if not (taken := await header_ref):
            return
        assignment = Assignment(
            preview.attempt,
            model.id,
            decoder.blueprint(model),
            spec.arguments,
            spec.recipe,
            spec.seed + index,
            rendition,
            source_bytes=taken.size,
            rank=(math.inf,),
            threads=1,
            sharing=not model.abilities.why_not_interleave,
            preview=True,
        )
        picture, header_ref = decoder.actor.run.remote(assignment, [work, None])
        header = await header_ref
        if not (header.error or header.tensors_lost):
            job.show(index, taken.step, taken.steps, await picture)
