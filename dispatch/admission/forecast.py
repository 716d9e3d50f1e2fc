"""How long a job will wait, from the work that is ahead of it and the pace of the running jobs."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from dispatch.messages import JobId, Submitted

PLANNED = 64
"""So many waiting jobs are played through one by one. Those behind them count as average ones."""
FRESH_SECONDS = 0.25


@dataclass
class _Running:
    demand: Submitted
    began: float
    first_share: float | None = None
    share: float = 0.0
    pace: float | None = None
    """Its work a second."""


class Forecast:
    """Each running job is taken to hold a place that the next one of its model gets."""

    def __init__(self) -> None:
        self.running: dict[JobId, _Running] = {}
        self._waiting: dict[JobId, Submitted] = {}
        self._work: defaultdict[str, float] = defaultdict(float)
        self._count: Counter[str] = Counter()
        self._paces: dict[str, float] = {}
        self._waits: dict[JobId, float | None] = {}
        self._tails: dict[str, tuple[float, float]] = {}
        """By model: the wait behind the planned jobs, and how much each further one adds."""
        self._planned_at = -FRESH_SECONDS

    def add(self, demand: Submitted) -> None:
        self._waiting[demand.job] = demand
        self._work[demand.model] += demand.work
        self._count[demand.model] += 1

    def start(self, job: JobId, now: float) -> None:
        if demand := self.stop_waiting(job):
            self.running[job] = _Running(demand, now)

    def advance(self, job: JobId, share: float, now: float) -> None:
        """It is timed from its first report, since its first step may have been at any time."""
        if not (running := self.running.get(job)):
            return
        running.share = share
        if running.first_share is None:
            running.first_share, running.began = share, now
        elif share > running.first_share and now > running.began:
            done = running.demand.work * (share - running.first_share)
            running.pace = self._paces[running.demand.model] = done / (now - running.began)

    def remove(self, job: JobId) -> None:
        self.stop_waiting(job)
        self.running.pop(job, None)

    def wait(self, job: JobId, position: int, line: Iterable[JobId], now: float) -> float | None:
        """`line` is lazy, and has the waiting jobs in their order. None if nothing tells yet."""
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
            if pace := running.pace or self._paces.get(model):
                heapq.heappush(free_in[model], left / pace)
        self._waits = {}
        for _, job in zip(range(PLANNED), line, strict=False):
            demand = self._waiting[job]
            places = free_in.get(demand.model)
            self._waits[job] = places[0] if places else None
            if places:
                heapq.heapreplace(places, places[0] + demand.work / self._paces[demand.model])
        self._tails = {
            model: (places[0], self._work[model] / count / self._paces[model] / len(places))
            for model, places in free_in.items()
            if (count := self._count[model])
        }

    def stop_waiting(self, job: JobId) -> Submitted | None:
        if demand := self._waiting.pop(job, None):
            self._work[demand.model] -= demand.work
            self._count[demand.model] -= 1
        return demand
