"""How the busy workers of a machine share its cores."""

from collections import defaultdict
from collections.abc import Collection

from dispatch.messages import Stage, WorkerId

LONGEST_WAIT = 0.1
"""A worker that has waited this many seconds for a core starts anyway, and shares one."""


def share_cores(cores: int, busy: Collection[WorkerId]) -> dict[WorkerId, int]:
    """Return the thread count of each busy worker of a node. Spare cores go to denoisers first."""
    if not busy:
        return {}
    each, odd = divmod(cores, len(busy))
    ordered = sorted(busy, key=lambda worker: worker.stage is not Stage.DENOISER)
    return {worker: max(1, each + (place < odd)) for place, worker in enumerate(ordered)}


class Cores:
    """Owns the record of which workers are busy on each node. It runs on the engine's event loop.

    A worker that gets work while every core is taken waits for one. That costs no throughput, and
    its work gathers into a batch meanwhile. `occupy` and `vacate` return the new thread counts of
    the workers whose count may have changed.
    """

    def __init__(self) -> None:
        self._busy: defaultdict[str, dict[WorkerId, None]] = defaultdict(dict)
        self._places: dict[WorkerId, tuple[str, int]] = {}
        self._waiting: defaultdict[str, dict[WorkerId, None]] = defaultdict(dict)

    def is_waiting(self, worker: WorkerId) -> bool:
        return worker in self._places and worker in self._waiting[self._places[worker][0]]

    def stop_waiting(self, worker: WorkerId) -> None:
        if self.is_waiting(worker):
            del self._waiting[self._places[worker][0]][worker]

    def occupy(self, worker: WorkerId, node: str, cores: int) -> dict[WorkerId, int]:
        if worker in self._places:
            return {}
        busy = self._busy[node]
        busy[worker], self._places[worker] = None, (node, cores)
        if len(busy) <= cores:
            return share_cores(cores, busy)
        self._waiting[node][worker] = None
        return {worker: 1}

    def vacate(self, worker: WorkerId) -> dict[WorkerId, int]:
        if worker not in self._places:
            return {}
        self.stop_waiting(worker)
        node, cores = self._places.pop(worker)
        busy, waiting = self._busy[node], self._waiting[node]
        del busy[worker]
        if waiting and len(busy) - len(waiting) < cores:
            del waiting[next(iter(waiting))]
        return {} if len(busy) >= cores else share_cores(cores, busy)
