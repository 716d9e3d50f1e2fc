"""Decides when a running sample is previewed, and on which decoder. Previews use only idle time."""

from collections.abc import Iterator

from dispatch.messages import PoolId, WorkerId
from dispatch.scheduling.capacity import CapacityIndex

MOST_BESIDE_A_DENOISER = 2
"""The most previews where a decoder shares a denoiser's GPU, because there they slow the steps."""


def previews_due(step: int, steps: int, wanted: int) -> int:
    """Return how many previews are due by this step.

    Previews are spread evenly. The last step has none, because the real picture follows.
    """
    return min(step * (wanted + 1) // steps, wanted) if step < steps else 0


class Previews:
    """Owns the previews that wait for one pool of decoders.

    A sample waits for at most one preview, which shows its state when a decoder becomes idle.
    """

    def __init__(self) -> None:
        self.waiting: dict[int, None] = {}
        """The attempts that wait for a preview, starting with the one that has waited longest."""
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
