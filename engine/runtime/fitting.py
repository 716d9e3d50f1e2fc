"""Fitting a model to devices that cannot hold it as it was asked for."""

from dataclasses import replace

from dispatch.cluster.offloading import MemoryClaim, fits_resident, share_out
from dispatch.cluster.placement import Needs, Placement
from dispatch.messages import Stage
from engine.runtime.deployment import Deployment


class Refit(Exception):
    """The model must start again as `deployment`, which fits."""

    def __init__(self, deployment: Deployment) -> None:
        self.deployment = deployment


def fits(model: Deployment, placement: Placement) -> bool:
    """Say whether the model as it is would be placed, if it had the devices to itself."""
    claims = _claims(model, placement)
    for stage, limit in model.offloaded.items():
        streaming = replace(claims[stage].streaming, weight_bytes=limit)
        claims[stage] = replace(claims[stage], resident=streaming)
    return fits_resident(placement, claims)


def fit(model: Deployment, placement: Placement, can_grow: bool = False) -> Deployment | None:
    """Give the model in the form that leaves its denoisers the most weights on their devices.

    Stages that would share a denoiser's device are fused into it, unless their pools were asked
    for. They then take turns there, with one CUDA context and one stage's activations at a time.
    `can_grow` says that nodes may yet join, for the workers beyond each pool's first.
    """
    config, found = model.config, []
    free = [s for s in model.stages if s is not Stage.DENOISER and not config.resources(s)]
    fused = {f"{stage}s": 0 for stage in free if f"{stage}s" not in config.model_fields_set}
    for changes in ({}, fused) if fused else ({},):
        other = model.again(config.model_copy(update=changes))
        if (limits := _limits(other, placement, can_grow)) is not None:
            other.offloaded, other.first_limits = dict(limits), limits
            found.append(other)
    return max(found, key=lambda other: _residence(other, placement), default=None)


def adjust_limits(model: Deployment, placement: Placement, can_grow: bool) -> None:
    """Follow what a new worker has found out, such as another program's memory on its GPU."""
    for stage, limit in (_limits(model, placement, can_grow) or {}).items():
        if stage in model.offloaded:
            model.offloaded[stage] = min(model.first_limits[stage], limit)


def _limits(model: Deployment, placement: Placement, can_grow: bool) -> dict[Stage, float] | None:
    claims = _claims(model, placement)
    if (limits := share_out(placement, claims)) is None and can_grow:
        return share_out(placement, {stage: replace(c, count=1) for stage, c in claims.items()})
    return limits


def _claims(model: Deployment, placement: Placement) -> dict[Stage, MemoryClaim]:
    claims = {}
    dtype = model.likely_dtype(placement)
    for stage in model.stages:
        bare = model.bare_needs(stage, placement)
        weights = sum(model.weight_bytes(stage, dtype).values())
        least = min(weights, model.least_bytes(stage, dtype, bare.gpu))
        claims[stage] = MemoryClaim(
            count=max(model.config.pool_sizes[stage].least, 1),
            resident=_filled(bare, weights, model.working_bytes(stage, streaming=False)),
            streaming=_filled(bare, least, model.working_bytes(stage, streaming=True)),
        )
    return claims


def _filled(bare: Needs, weights: float, working: float) -> Needs:
    return replace(bare, weight_bytes=weights, working_bytes=bare.gpu * working)


def _residence(model: Deployment, placement: Placement) -> tuple[int, int]:
    """Give the percentages that are resident of the denoiser, and of all the weights.

    They are rounded, so that the pools stay as they were asked for where fusing gains nothing.
    """
    dtype, limits = model.likely_dtype(placement), model.offloaded
    denoiser = sum(model.sizes_of(Stage.DENOISER, dtype).values()) or 1
    sizes = {stage: sum(model.weight_bytes(stage, dtype).values()) for stage in model.stages}
    absent = sum(max(sizes[stage] - limit, 0) for stage, limit in limits.items())
    shares = (
        limits.get(Stage.DENOISER, denoiser) / denoiser,
        1 - absent / (sum(sizes.values()) or 1),
    )
    return round(100 * min(shares[0], 1)), round(100 * shares[1])
