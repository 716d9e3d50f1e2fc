"""Decides how many more jobs an engine should take from a queue that other engines share."""

from collections.abc import Collection
from typing import NamedTuple

from dispatch.cluster.sizing import Size
from dispatch.scheduling.capacity import CapacityIndex

LEAD_SECONDS = 2.0
"""The next job is taken this long before a job ends, so that it is encoded in time."""
MOST = 8
"""The most jobs to take at a time. More follow once these arrive and their sizes are known."""


class HeldJob(NamedTuple):
    samples: int
    step: int = 0
    steps: int = 0
    seconds: float = 0.0
    """The time since the job's first step was seen."""

    @property
    def ends_soon(self) -> bool:
        return self.step > 0 and self.seconds / self.step * (self.steps - self.step) < LEAD_SECONDS


class Prefetch(NamedTuple):
    now: int
    soon: int
    """These jobs would have to wait here, so an engine that is free should get them first."""


def prefetch(denoisers: CapacityIndex, size: Size, held: Collection[HeldJob]) -> Prefetch:
    workers = [slots for slots in denoisers.slots.values() if slots.open]
    room = sum(len(slots.taken) + slots.free(None) for slots in workers)
    room -= sum(job.samples for job in held)
    # An elastic pool grows only for jobs that the engine has already taken.
    later = (size.most - len(workers)) * size.elastic
    later += sum(job.samples for job in held if job.ends_soon)
    now = min(max(room, 0), MOST)
    return Prefetch(now, min(max(room + later, 0), MOST) - now)
