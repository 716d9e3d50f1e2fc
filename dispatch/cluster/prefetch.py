"""How many more jobs of a model an engine should take from a queue that others also draw on."""

from collections.abc import Collection
from typing import NamedTuple

from dispatch.cluster.sizing import Size
from dispatch.scheduling.capacity import CapacityIndex

LEAD_SECONDS = 2.0
"""A job's successor is taken so long before its end, to be encoded by then."""
MOST = 8
"""At a time. The rest follows as these arrive, and their sizes become known."""


class HeldJob(NamedTuple):
    samples: int
    step: int = 0
    steps: int = 0
    seconds: float = 0.0
    """Since its first step was seen."""

    @property
    def ends_soon(self) -> bool:
        return self.step > 0 and self.seconds / self.step * (self.steps - self.step) < LEAD_SECONDS


class Prefetch(NamedTuple):
    now: int
    soon: int
    """These would have to wait, so an engine that is free is to have them first."""


def prefetch(denoisers: CapacityIndex, size: Size, held: Collection[HeldJob]) -> Prefetch:
    workers = [slots for slots in denoisers.slots.values() if slots.open]
    room = sum(len(slots.taken) + slots.free(None) for slots in workers)
    room -= sum(job.samples for job in held)
    # An elastic pool grows only for work that it has.
    later = (size.most - len(workers)) * size.elastic
    later += sum(job.samples for job in held if job.ends_soon)
    now = min(max(room, 0), MOST)
    return Prefetch(now, min(max(room + later, 0), MOST) - now)
