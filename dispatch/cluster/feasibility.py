"""When to stop waiting for a worker, because no device will ever take it.

A *route* is the pools of one model. `can_grow` says that nodes may yet join, as in a cluster.
"""

import copy
from collections.abc import Callable, Collection, Mapping

from dispatch.cluster.placement import Placement
from dispatch.cluster.scaler import Scaler
from dispatch.cluster.sizing import Size
from dispatch.messages import Cause, PoolId, WorkerId, WorkerLost

MOST_STARTS = 3


def stranded(scaler: Scaler, route: Collection[PoolId]) -> list[WorkerId]:
    """List the route's workers that would have no device even if every other model gave way."""
    waiting = [worker for worker in scaler.unplaced if worker.pool in route]
    movable = scaler.movable(route) if waiting else []
    return [w for w in waiting if not scaler.placement.has_vacancy(w.pool, movable)]


def why_never_serves(
    scaler: Scaler, route: Collection[PoolId], can_grow: bool, advise: Callable[[], str]
) -> str | None:
    """Say why a new model would wait for ever. Every device's memory must be known by now.

    `advise` suggests other settings, for a model that is too large for its GPUs.
    """
    placement = scaler.placement
    for worker in stranded(scaler, route):
        enough = 1 if can_grow else max(scaler.size(worker.pool).least, 1)
        if sum(other.pool == worker.pool for other in placement.devices) >= enough:
            continue
        movable = scaler.movable(route)
        if misfit := placement.explain_misfit(worker, movable):
            # A cluster may yet get a node, but is unlikely to get one with more memory.
            on_gpu = placement.needs[worker.pool].gpu
            return placement.explain_misfit(worker, movable, advise()) if on_gpu else misfit
        if not can_grow:
            return placement.explain_no_device(worker)
    return None


def why_not_resize(
    scaler: Scaler, route: Collection[PoolId], sizes: Mapping[PoolId, Size], now: float
) -> tuple[PoolId, str] | None:
    """Name the first pool whose new minimum the present nodes cannot hold, with the reason."""
    planned = copy.deepcopy(scaler.placement)
    for worker in scaler.movable(route):
        planned.vacate(worker)
    for pool, size in sizes.items():
        more = size.least - sum(worker.pool == pool for worker in planned.devices)
        for worker in scaler.unused_ids(pool, more):
            if not planned.take(worker, now):
                return pool, planned.explain_no_device(worker)
    return None


def cannot_start(placement: Placement, loss: WorkerLost, starts: int) -> bool:
    """Say whether to give up on a worker that was lost before it was ready.

    A worker that raised an error would raise it again. A worker that was killed or frozen may have
    been unlucky, so it gets several tries.
    """
    hopeless = loss.cause is Cause.FAILED_TO_START or starts >= MOST_STARTS
    return hopeless and not placement.has_untried_device(loss.worker)
