"""Saying how a model is fitted to its devices, and what that costs."""

from collections.abc import Iterator

from dispatch.cluster.placement import Placement, in_gb
from dispatch.messages import Stage
from engine.runtime.deployment import Deployment

LINK_BYTES = 25e9
"""A PCIe 4.0 x16 link is assumed to copy this much a second from pinned memory."""
_NAMES = {Stage.ENCODER: "encoders", Stage.DENOISER: "denoiser", Stage.DECODER: "VAE"}


def describe_fit(model: Deployment, placement: Placement) -> list[str]:
    """Give a sentence for each stage, starting with the denoiser."""
    dtype, lines, at_home = model.likely_dtype(placement), [], 0.0
    for pool in sorted(model.stages, key=lambda stage: stage is not Stage.DENOISER):
        gpu = model.bare_needs(pool, placement).gpu
        held = sorted(
            model.stages[pool], key=lambda stage: (stage is not pool, stage is Stage.DECODER)
        )
        for stage in (stage for stage in held if model.checkpoint.weighted(stage)):
            sizes = model.sizes_of(stage, dtype)
            said = "; ".join(_clauses(model, pool, stage, dtype, gpu))
            lines.append(f"{_NAMES[stage]}, {in_gb(sum(sizes.values()))}: {said}")
            at_home += sum(sizes.values()) * (gpu and pool in model.offloaded)
    if at_home:
        lines.append(f"host: pins {in_gb(at_home)} if it has room, and otherwise reads the files")
    return lines


def _clauses(model: Deployment, pool: Stage, stage: Stage, dtype: str, gpu: bool) -> Iterator[str]:
    def cost(size: float) -> str:
        return in_gb(size) + f" (about {size / LINK_BYTES:.2g} s)" * gpu

    limit = model.memory_limits(pool, gpu).get(stage)
    sizes, window = model.sizes_of(stage, dtype), model.window_bytes(stage, dtype)
    if stage is Stage.DENOISER and (span := model.config.gpus_per_denoiser) > 1:
        yield f"that is the share of the first of its {span} GPUs"
    # A step calls one of several denoisers, and a prompt goes through all the encoders.
    used = max(sizes.values()) if stage is Stage.DENOISER else sum(sizes.values())
    if limit is None:
        yield "resident" if stage is pool else f"resident, in the {pool}'s worker"
    elif stage is not pool:
        yield f"takes turns with the {pool}, copying up to {cost(used)} for each batch"
    elif sum(sizes.values()) <= limit:
        yield "resident while it runs"
    elif used <= limit:
        absent = sum(sizes.values()) - limit
        yield f"the busy one is resident, and a change copies up to {cost(absent)}"
    else:
        kept = limit - window if limit > 1.01 * window else 0
        yield f"{in_gb(kept)} resident, and each pass streams {cost(used - kept)} while it computes"
    if stage is Stage.DECODER and limit is not None and limit < min(window, used):
        yield "it may have to decode in tiles, which changes pixels slightly"
