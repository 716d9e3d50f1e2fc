"""When a running sample is shown, and by which decoder. Previews only ever use idle time."""

from collections.abc import Iterator

from dispatch.messages import PoolId, WorkerId
from dispatch.scheduling.capacity import CapacityIndex

MOST_BESIDE_A_DENOISER = 2
"""A decoder that shares a denoiser's GPU is never idle for free: its previews slow the steps."""


def previews_due(step: int, steps: int, wanted: int) -> int:
    """They are spread evenly, and the last step has the real picture instead."""
    return min(step * (wanted + 1) // steps, wanted) if step < steps else 0


class Previews:
    """A sample waits for one at most, and it shows wherever the sample has come to by then."""

    def __init__(self) -> None:
        self.waiting: dict[int, None] = {}
        """Attempts, the longest waiting first."""
        self.drawing: set[WorkerId] = set()

    def bind(self, pool: PoolId, decoders: CapacityIndex) -> Iterator[tuple[int, WorkerId]]:
        for index, slots in decoders.slots.items():
            if not self.waiting:
                return
            decoder = WorkerId(pool.stage, index, pool.name)
            if slots.open and not slots.taken and decoder not in self.drawing:
                attempt = next(iter(self.waiting))
                del self.waiting[attempt]
                self.drawing.add(decoder)
                yield attempt, decoder
