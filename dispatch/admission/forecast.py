"""Estimates a job's wait from the work ahead of it and the throughput of the running jobs."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from dispatch.messages import JobId, Submitted

PLANNED = 64
"""This many waiting jobs are simulated one by one. The jobs behind them count as average ones."""
FRESH_SECONDS = 0.25


@dataclass
class _Running:
    demand: Submitted
    began: float
    first_share: float | None = None
    share: float = 0.0
    speed: float | None = None
    """The job's work per second."""


class Forecast:
    """Owns the measured throughput of the running jobs, and the waits that follow from it.

    It assumes that each running job holds a place, which the next job of the same model gets.
    `Admission` owns it, on the engine's event loop.
    """

    def __init__(self) -> None:
        self.running: dict[JobId, _Running] = {}
        self._waiting: dict[JobId, Submitted] = {}
        self._work: defaultdict[str, float] = defaultdict(float)
        self._count: Counter[str] = Counter()
        self._speeds: dict[str, float] = {}
        self._waits: dict[JobId, float | None] = {}
        self._tails: dict[str, tuple[float, float]] = {}
        """For each model, the wait behind the planned jobs and how much each further job adds."""
        self._planned_at = -FRESH_SECONDS

    def add(self, demand: Submitted) -> None:
        self._waiting[demand.job] = demand
        self._work[demand.model] += demand.work
        self._count[demand.model] += 1

    def start(self, job: JobId, now: float) -> None:
        if demand := self.stop_waiting(job):
            self.running[job] = _Running(demand, now)

    def advance(self, job: JobId, share: float, now: float) -> None:
        """Note that `share` of the job is done.

        A job is timed from its first report, because the time of its first step is not known.
        """
        if not (running := self.running.get(job)):
            return
        running.share = share
        if running.first_share is None:
            running.first_share, running.began = share, now
        elif share > running.first_share and now > running.began:
            done = running.demand.work * (share - running.first_share)
            running.speed = self._speeds[running.demand.model] = done / (now - running.began)

    def stop_running(self, job: JobId) -> None:
        self.running.pop(job, None)

    def wait(self, job: JobId, position: int, line: Iterable[JobId], now: float) -> float | None:
        """Estimate the job's wait in seconds, or return None if no throughput is known yet.

        `line` yields the waiting jobs in order, and is read only as far as needed.
        """
        unplanned = position <= PLANNED and job not in self._waits
        if unplanned or now - self._planned_at >= FRESH_SECONDS:
            self._plan(line)
            self._planned_at = now
        if job in self._waits:
            return self._waits[job]
        tail = self._tails.get(self._waiting[job].model)
        return tail and tail[0] + tail[1] * max(position - PLANNED - 1, 0)

    def _plan(self, line: Iterable[JobId]) -> None:
        free_in: defaultdict[str, list[float]] = defaultdict(list)
        for running in self.running.values():
            model, left = running.demand.model, running.demand.work * (1 - running.share)
            if speed := running.speed or self._speeds.get(model):
                heapq.heappush(free_in[model], left / speed)
        self._waits = {}
        for _, job in zip(range(PLANNED), line, strict=False):
            demand = self._waiting[job]
            places = free_in.get(demand.model)
            self._waits[job] = places[0] if places else None
            if places:
                heapq.heapreplace(places, places[0] + demand.work / self._speeds[demand.model])
        self._tails = {
            model: (places[0], self._work[model] / count / self._speeds[model] / len(places))
            for model, places in free_in.items()
            if (count := self._count[model])
        }

    def stop_waiting(self, job: JobId) -> Submitted | None:
        if demand := self._waiting.pop(job, None):
            self._work[demand.model] -= demand.work
            self._count[demand.model] -= 1
        return demand
