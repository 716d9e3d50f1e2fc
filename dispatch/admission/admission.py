"""Decides which jobs are admitted, and tracks them until their first step."""

import bisect
import itertools
import math
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from dispatch.admission.forecast import Forecast
from dispatch.admission.quota import Quota
from dispatch.messages import JobId, Submitted
from dispatch.scheduling.queues import FairQueue, Order, QueueKey

EARLY_CANCEL_SECONDS = 30.0
EARLY_CANCELS = 1024
"""How many early cancels are kept. The limit is per tenant, so none can push out another's."""


@dataclass(frozen=True)
class Tenant:
    """The API customer that a job belongs to, with its limits. None means no limit."""

    name: str = ""
    max_priority: int | None = None
    max_queued: int | None = None
    models: frozenset[str] | None = None
    adapters: frozenset[str] | None = None
    quota: Quota = field(default_factory=Quota)
    own_loras: int = 0

    def may_use(self, model: str) -> bool:
        return self.models is None or model in self.models


class Refusal(Enum):
    CLOSED = auto()
    PRIORITY = auto()
    DUPLICATE = auto()
    CANCELLED = auto()
    QUOTA = auto()
    FULL = auto()


class Expiry(Enum):
    QUEUE = auto()
    LEASE = auto()


class Deadlines:
    """Holds at most one deadline for each job, sorted by time."""

    def __init__(self) -> None:
        self._times: dict[JobId, float] = {}
        self._sorted: list[tuple[float, JobId]] = []

    def __len__(self) -> int:
        return len(self._times)

    @property
    def earliest(self) -> float:
        return self._sorted[0][0] if self._sorted else math.inf

    def set(self, job: JobId, time: float) -> None:
        self.clear(job)
        self._times[job] = time
        bisect.insort(self._sorted, (time, job))

    def clear(self, job: JobId) -> None:
        if job in self._times:
            del self._sorted[bisect.bisect_left(self._sorted, (self._times.pop(job), job))]

    def passed(self, now: float) -> list[JobId]:
        end = bisect.bisect_right(self._sorted, now, key=lambda entry: entry[0])
        return [job for _, job in self._sorted[:end]]


class _Clock:
    """A clock that stops while no job could be served, with the deadlines that are set by it."""

    def __init__(self) -> None:
        self.deadlines = {Expiry.LEASE: Deadlines(), Expiry.QUEUE: Deadlines()}
        self.running = False
        self._stopped_at = self._downtime = 0.0

    @property
    def next_expiry(self) -> float:
        earliest = min(deadlines.earliest for deadlines in self.deadlines.values())
        return earliest + self._downtime if self.running else math.inf

    def read(self, now: float) -> float:
        return (now if self.running else self._stopped_at) - self._downtime

    def set_running(self, running: bool, now: float) -> None:
        if running and not self.running:
            self._downtime += now - self._stopped_at
        elif self.running and not running:
            self._stopped_at = now
        self.running = running


class _Waiting(NamedTuple):
    place: QueueKey
    lease: float | None
    clock: _Clock


class Admission:
    """Owns the queue's limits, each waiting job's position and deadlines, and the ids in use.

    A job is known here from `admit` to `release`, and waits until `start` or `leave`. This runs on
    the engine's event loop and has no lock.
    """

    def __init__(
        self,
        max_queue: int,
        max_wait: float,
        order: Order = Order.OLDEST,
        broker_level: Callable[[int], int] | None = None,
    ) -> None:
        """With a broker, all tenants share one queue, and `broker_level` maps a priority to its
        level.
        """
        self.accepting = False
        self.max_queue = max_queue
        self.forecast = Forecast()
        self._max_wait = max_wait
        self._order = order
        self._broker_level = broker_level
        self._known: set[JobId] = set()
        self._waiting: dict[JobId, _Waiting] = {}
        self._line: FairQueue[JobId] = FairQueue()
        self._per_tenant: Counter[str] = Counter()
        self._early_cancels: defaultdict[str, OrderedDict[str, float]] = defaultdict(OrderedDict)
        self._clocks: defaultdict[str, _Clock] = defaultdict(_Clock)
        """Each model has its own clock."""
        self._any_clock = _Clock()
        self._serial = itertools.count()
        self._gaps: deque[float] = deque(maxlen=64)
        self._gap_began = 0.0

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    @property
    def running(self) -> Collection[JobId]:
        """The jobs that have started, and are not released yet."""
        return self.forecast.running.keys()

    def refusal(self, job: Submitted, tenant: Tenant, now: float) -> Refusal | None:
        cancelled_at = self._early_cancels[tenant.name].get(job.job.name, -math.inf)
        queued, top_priority = self._per_tenant[tenant.name], tenant.max_priority
        checks = {
            Refusal.CLOSED: not self.accepting,
            Refusal.PRIORITY: top_priority is not None and job.priority > top_priority,
            Refusal.DUPLICATE: job.job in self._known,
            Refusal.CANCELLED: now < cancelled_at + EARLY_CANCEL_SECONDS,
            Refusal.QUOTA: tenant.max_queued is not None and queued >= tenant.max_queued,
            Refusal.FULL: self.waiting >= self.max_queue and not self._is_below_share(job.model),
        }
        return next((refusal for refusal, applies in checks.items() if applies), None)

    def _is_below_share(self, model: str) -> bool:
        """Say whether the model is below its even share of the queue, which no other may take."""
        share = max(self.max_queue // max(len(self._clocks), 1), 1)
        return len(self._clocks[model].deadlines[Expiry.QUEUE]) < share

    def admit(self, job: Submitted, lease: float | None, now: float) -> None:
        """Take a job that has no `refusal`, or one that was admitted before a restart."""
        if not self._waiting:
            self._gap_began = self._any_clock.read(now)
        key = (self._order.key(now, job.work), next(self._serial))
        place = QueueKey(job.priority, job.job.tenant, key)
        if self._broker_level:
            place = QueueKey(self._broker_level(job.priority), "", key)
        self._known.add(job.job)
        clock = self._clocks[job.model]
        self._waiting[job.job] = _Waiting(place, lease, clock)
        self._line.add(place, job.job)
        self.forecast.add(job)
        self._per_tenant[job.job.tenant] += 1
        clock.deadlines[Expiry.QUEUE].set(job.job, clock.read(now) + self._max_wait)
        self.renew(job.job, now)

    def renew(self, job: JobId, now: float) -> None:
        if (waiting := self._waiting.get(job)) and waiting.lease:
            waiting.clock.deadlines[Expiry.LEASE].set(job, waiting.clock.read(now) + waiting.lease)

    def start(self, job: JobId, now: float) -> None:
        if job in self._waiting:
            self._gaps.append(self._any_clock.read(now) - self._gap_began)
            self._gap_began = self._any_clock.read(now)
            self.forecast.start(job, now)
            self.leave(job, served=True)

    def leave(self, job: JobId, served: bool = False) -> None:
        """Give up the job's place in the queue. Its id stays in use."""
        if waiting := self._waiting.pop(job, None):
            self._line.remove(waiting.place, served)
            self.forecast.stop_waiting(job)
            self._per_tenant[job.tenant] -= 1
            for deadlines in waiting.clock.deadlines.values():
                deadlines.clear(job)

    def release(self, job: JobId) -> None:
        self.leave(job)
        self.forecast.stop_running(job)
        self._known.discard(job)

    def cancel_early(self, job: JobId, now: float) -> None:
        """Remember a cancel that arrived before its job, so that the job is refused."""
        cancels = self._early_cancels[job.tenant]
        cancels[job.name] = now
        cancels.move_to_end(job.name)
        if len(cancels) > EARLY_CANCELS:
            cancels.popitem(last=False)

    def forget_early_cancel(self, job: JobId) -> None:
        self._early_cancels[job.tenant].pop(job.name, None)

    def set_serving(self, serving: bool, now: float, model: str = "") -> None:
        """Start or stop the model's clock.

        Time in which it cannot serve counts toward no deadline.
        """
        self._clocks[model].set_running(serving, now)
        self._any_clock.set_running(any(clock.running for clock in self._clocks.values()), now)

    def expire(self, now: float) -> list[tuple[JobId, Expiry]]:
        """Remove the jobs whose deadline has passed from the queue, and return them."""
        expired = []
        for clock in self._clocks.values():
            for reason, deadlines in clock.deadlines.items():
                for job in deadlines.passed(clock.read(now)):
                    self.leave(job)
                    expired.append((job, reason))
        return expired

    @property
    def next_expiry(self) -> float:
        """When `expire` should next be called, or infinity if no deadline is running."""
        return min((clock.next_expiry for clock in self._clocks.values()), default=math.inf)

    def position(self, job: JobId) -> int | None:
        return self._line.position(self._waiting[job].place) if job in self._waiting else None

    def estimated_wait(self, job: JobId, position: int, now: float) -> float | None:
        """Estimate the wait from the running jobs' throughput, or else from the recent starts."""
        wait = self.forecast.wait(job, position, self._line.upcoming(), now)
        gap = self.seconds_per_job
        return wait if wait is not None else position * gap if gap else None

    @property
    def seconds_per_job(self) -> float | None:
        """The recent mean time from one start to the next, without the time when no job waited."""
        return sum(self._gaps) / len(self._gaps) if self._gaps else None

    @property
    def retry_after(self) -> int:
        return max(1, math.ceil(self.seconds_per_job or 0))
