"""Measures the work that each pool has ahead of it, for the scaler."""

import statistics
from dataclasses import dataclass

from dispatch.scheduling.routes import ScheduledPool


@dataclass
class Load:
    """A snapshot of one pool's load. Work is in the unit of the pool's stage."""

    samples: int = 0
    """How many samples run here, or wait only for this pool."""
    work: float = 0.0
    """The remaining work of those samples."""
    near: bool = False
    """Whether any sample is in this stage or the one before."""
    coming: bool = False
    """Whether any sample has yet to pass this stage."""
    offered: float = 0.0
    used_at: float = 0.0
    speed: float | None = None
    """The work per second of one busy worker."""
    busy: frozenset[int] = frozenset()
    """The indices of the workers that hold a sample."""


def load_of(pool: ScheduledPool) -> Load:
    stage, workers = pool.id.stage, pool.capacity.slots
    load = Load(offered=pool.offered, used_at=pool.used_at)
    if speeds := [speed for slots in workers.values() if (speed := slots.throughput.speed)]:
        load.speed = statistics.fmean(speeds)
    load.busy = frozenset(index for index, slots in workers.items() if slots.taken)
    for route in (route for route in pool.routes.values() if route.jobs):
        place = route.stages.index(stage)
        # More workers would not help a queue that a later stage holds back. If this stage is what
        # holds the earlier ones back, more workers would help their samples too.
        awaited = next(route.upcoming(stage), None) is not None
        holding = awaited and len(route.queues[stage]) >= route.look_ahead
        for item in (item for job in route.jobs for item in job.items):
            distance = place - route.stages.index(item.stage)
            load.coming |= distance >= 0
            load.near |= distance in (0, 1)
            if distance == 0 and (awaited or item.hand_out):
                load.samples, load.work = load.samples + 1, load.work + item.work
            elif distance > 0 and holding:
                count = len(item.samples)
                load.samples += count
                load.work += count * item.job.work_in(stage)
    return load
