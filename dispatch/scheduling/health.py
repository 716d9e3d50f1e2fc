"""Decides whether a worker is alive and making progress, and how soon a lost one is replaced."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from dispatch import messages as m
from dispatch.messages import Cause, PoolId, WorkerId

PING_SECONDS = 3.0
MISSES_WHEN_READY = 3
SILENT_START_SECONDS = 300.0
"""Importing torch on a busy machine, or from a cold disk, can keep a process from answering."""

STALL_SECONDS = 30.0
STALL_STEPS = 10
SMALL_PIXELS = 512 * 512
MOST_FOR_A_NEW_SIZE = 20

LONGEST_BACKOFF = 30.0
PROVEN_SECONDS = 60.0
"""A worker that was ready for this long, or finished a sample, starts its back-off again."""


@dataclass
class _Watch:
    ready_at: float | None = None
    asked: bool = False
    heard: bool = True
    """Whether the worker has been heard from since the last tick."""
    missed: int = 0
    progress: int = 0
    quiet: float = 0.0
    """A lower bound on how long the worker has been busy while its progress count stood still."""


class Health:
    """Owns each worker's missed pings, time without progress, and back-off before a restart.

    An answer to a ping shows that the process is alive. Only a growing progress count shows that
    its model thread is alive too. The scheduler calls this on the engine's event loop.
    """

    def __init__(self, stall_timeout: float | None, ping_seconds: float) -> None:
        """A tick is due every `ping_seconds`, and the back-off after a loss scales with that."""
        self._stall_timeout, self._ping_seconds = stall_timeout, ping_seconds
        self._watches: dict[WorkerId, _Watch] = {}
        self._backoffs: dict[WorkerId, float] = {}
        self._slowest_step: defaultdict[PoolId, float] = defaultdict(float)
        self._largest_done: defaultdict[PoolId, int] = defaultdict(lambda: SMALL_PIXELS)
        self._ticked_at = 0.0

    def __contains__(self, worker: WorkerId) -> bool:
        return worker in self._watches

    def watch(self, worker: WorkerId, ready_at: float | None = None) -> None:
        self._watches[worker] = _Watch(ready_at)

    def hear(self, worker: WorkerId) -> None:
        watch = self._watches[worker]
        watch.heard, watch.missed = True, 0

    def credit(self, worker: WorkerId, pixels: int) -> None:
        """The worker finished a sample of this size."""
        self._backoffs.pop(worker, None)
        self._largest_done[worker.pool] = max(self._largest_done[worker.pool], pixels)

    def tick(self, now: float) -> Iterator[m.Ping | m.Suspect | m.WorkerLost]:
        elapsed, self._ticked_at = now - self._ticked_at, now
        # A tick this late means that the engine itself was held up, which is no worker's fault.
        counts = elapsed < 2 * self._ping_seconds
        starting = SILENT_START_SECONDS / self._ping_seconds
        for worker, watch in list(self._watches.items()):
            watch.quiet += elapsed * counts
            if counts and not watch.heard:
                watch.missed += 1
                if watch.missed >= (starting if watch.ready_at is None else MISSES_WHEN_READY):
                    silence = watch.missed * self._ping_seconds
                    detail = f"nothing was heard from it for {silence:g} s"
                    yield m.WorkerLost(worker, Cause.SILENT, detail)
                    continue
                if watch.missed == 1 and watch.ready_at is not None:
                    yield m.Suspect(worker)
            watch.heard = False
            if not watch.asked:
                watch.asked = True
                yield m.Ping(worker)

    def stall(self, heartbeat: m.Heartbeat, pixels: int) -> m.WorkerLost | None:
        """Record a heartbeat, and return a loss if the worker has stalled.

        `pixels` is the size of the largest sample that the worker holds.
        """
        watch, pool = self._watches[heartbeat.worker], heartbeat.worker.pool
        watch.asked = False
        self._slowest_step[pool] = max(self._slowest_step[pool], heartbeat.slowest_step)
        if not heartbeat.busy or heartbeat.progress != watch.progress:
            watch.progress, watch.quiet = heartbeat.progress, 0.0
        limit = self._stall_timeout or self._automatic_timeout(pool, pixels)
        if watch.quiet < limit:
            return None
        detail = f"its model did not move for {limit:g} s (--stall-timeout)"
        return m.WorkerLost(heartbeat.worker, Cause.STALLED, detail)

    def retire(self, loss: m.WorkerLost, now: float) -> m.Retire:
        ready_at = self._watches.pop(loss.worker).ready_at
        previous = self._backoffs.pop(loss.worker, 0.0)
        if loss.cause in (Cause.DRAINED, Cause.STUCK):
            return m.Retire(loss, 0.0)
        if ready_at is not None and now - ready_at >= PROVEN_SECONDS:
            previous = 0.0
        delay = self._backoffs[loss.worker] = min(max(2 * previous, 1.0), LONGEST_BACKOFF)
        return m.Retire(loss, delay * min(self._ping_seconds / PING_SECONDS, 1))

    def _automatic_timeout(self, pool: PoolId, pixels: int) -> float:
        """Allow several steps without progress, and more for a size that the pool has not finished.

        A GPU runs behind its host, so the progress count can stand still for a whole step.
        """
        growth = min(max(pixels / self._largest_done[pool], 1), MOST_FOR_A_NEW_SIZE)
        return round(growth * max(STALL_SECONDS, STALL_STEPS * self._slowest_step[pool]))
