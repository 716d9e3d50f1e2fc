"""How the busy workers of a machine share its cores."""

from collections import defaultdict
from collections.abc import Collection

from dispatch.messages import Stage, WorkerId


def share_cores(cores: int, busy: Collection[WorkerId]) -> dict[WorkerId, int]:
    """Return the thread count of each busy worker of a node. Spare cores go to denoisers first."""
    if not busy:
        return {}
    each, odd = divmod(cores, len(busy))
    ordered = sorted(busy, key=lambda worker: worker.stage is not Stage.DENOISER)
    return {worker: max(1, each + (place < odd)) for place, worker in enumerate(ordered)}


class Cores:
    """Owns the record of which workers are busy on each node. It runs on the engine's event loop.

    Each method returns the new thread counts of the workers whose count may have changed.
    """

    def __init__(self) -> None:
        self._busy: defaultdict[str, dict[WorkerId, None]] = defaultdict(dict)
        self._places: dict[WorkerId, tuple[str, int]] = {}

    def occupy(self, worker: WorkerId, node: str, cores: int) -> dict[WorkerId, int]:
        if worker in self._places:
            return {}
        busy = self._busy[node]
        busy[worker], self._places[worker] = None, (node, cores)
        return {worker: 1} if len(busy) > cores else share_cores(cores, busy)

    def vacate(self, worker: WorkerId) -> dict[WorkerId, int]:
        if worker not in self._places:
            return {}
        node, cores = self._places.pop(worker)
        busy = self._busy[node]
        del busy[worker]
        return {} if len(busy) >= cores else share_cores(cores, busy)
