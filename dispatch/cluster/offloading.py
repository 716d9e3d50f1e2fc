"""How many of its weights each worker keeps on its device, for a model that does not fit whole."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from dispatch.cluster.placement import Needs, Placement
from dispatch.messages import PoolId, Stage

_HALVINGS = 20
_ORDER = (Stage.DENOISER, Stage.DECODER, Stage.ENCODER)


@dataclass(frozen=True)
class MemoryClaim:
    """What the workers of one pool ask for."""

    count: int
    resident: Needs
    streaming: Needs
    """This is the least with which a worker runs."""


def fits_resident(placement: Placement, claims: Mapping[Stage, MemoryClaim]) -> bool:
    return _fits(placement, claims, {stage: claim.resident for stage, claim in claims.items()})


def share_out(
    placement: Placement, claims: Mapping[Stage, MemoryClaim]
) -> dict[Stage, float] | None:
    """Give the bytes of weights for each pool that must stream, or None if that is not enough.

    Every pool gets its least. The denoisers then take all that they can, since they use their
    weights at every step, and then the decoders, whose weights are few.
    """
    if fits_resident(placement, claims):
        return {}
    needs = {stage: claim.streaming for stage, claim in claims.items()}
    if not _fits(placement, claims, needs):
        return None
    limits = {}
    for stage in (stage for stage in _ORDER if stage in claims):
        resident, streaming = claims[stage].resident, claims[stage].streaming
        if _fits(placement, claims, needs | {stage: resident}):
            needs[stage] = resident
            continue
        if stage is Stage.DENOISER and _shares_gpus(placement, claims[stage]):
            return None
        enough = streaming.weight_bytes
        too_much = resident.weight_bytes + max(resident.working_bytes - streaming.working_bytes, 0)
        for _ in range(_HALVINGS):
            tried = replace(streaming, weight_bytes=(enough + too_much) / 2)
            if _fits(placement, claims, needs | {stage: tried}):
                needs[stage], enough = tried, tried.weight_bytes
            else:
                too_much = tried.weight_bytes
        limits[stage] = enough
    return limits


def _shares_gpus(placement: Placement, claim: MemoryClaim) -> bool:
    """Two denoisers that stream on one GPU would be slower than one with all its memory."""
    gpus = sum(node.gpus // claim.resident.span for node in placement.nodes.values())
    return claim.resident.gpu and claim.count > gpus


def _fits(
    placement: Placement, claims: Mapping[Stage, MemoryClaim], needs: Mapping[Stage, Needs]
) -> bool:
    counts = {PoolId(stage): claim.count for stage, claim in claims.items()}
    return placement.would_place({PoolId(stage): each for stage, each in needs.items()}, counts)
