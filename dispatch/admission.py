"""Which jobs get in, and what becomes of them until their first step."""

import itertools
import math
from collections import Counter, OrderedDict, defaultdict, deque
from dataclasses import dataclass
from enum import Enum, auto

from dispatch.deadlines import Deadlines
from dispatch.messages import JobId, Submitted
from dispatch.queues import FairQueue, Order, Place

EARLY_CANCEL_SECONDS = 30.0
EARLY_CANCELS = 1024
"""For each tenant, so that none can push out another's."""


@dataclass(frozen=True)
class Tenant:
    """Who a job belongs to, and what they may ask for. None is no limit."""

    name: str = ""
    max_priority: int | None = None
    max_queued: int | None = None
    models: frozenset[str] | None = None
    adapters: frozenset[str] | None = None


class Refusal(Enum):
    CLOSED = auto()
    MODEL = auto()
    PRIORITY = auto()
    DUPLICATE = auto()
    CANCELLED = auto()
    QUOTA = auto()
    FULL = auto()


class Expiry(Enum):
    QUEUE = auto()
    LEASE = auto()


@dataclass(frozen=True)
class _Waiting:
    place: Place
    lease: float | None


class Admission:
    """A job is known here from `admit` to `release`, and waits until `start` or `leave`."""

    def __init__(self, max_queue: int, max_wait: float, order: Order = Order.OLDEST) -> None:
        self.accepting = False
        self.max_queue = max_queue
        self._max_wait = max_wait
        self._order = order
        self._known: set[JobId] = set()
        self._waiting: dict[JobId, _Waiting] = {}
        self._line: FairQueue[JobId] = FairQueue()
        self._per_tenant: Counter[str] = Counter()
        self._early_cancels: defaultdict[str, OrderedDict[str, float]] = defaultdict(OrderedDict)
        self._wait_deadlines = Deadlines()
        self._leases = Deadlines()
        self._serial = itertools.count()
        self._down_since: float | None = 0.0
        self._downtime = 0.0
        self._gaps: deque[float] = deque(maxlen=64)
        self._gap_began = 0.0

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    def refusal(self, job: Submitted, tenant: Tenant, model: str, now: float) -> Refusal | None:
        cancelled_at = self._early_cancels[tenant.name].get(job.job.name, -math.inf)
        checks = {
            Refusal.CLOSED: not self.accepting,
            Refusal.MODEL: tenant.models is not None and model not in tenant.models,
            Refusal.PRIORITY: tenant.max_priority is not None
            and job.priority > tenant.max_priority,
            Refusal.DUPLICATE: job.job in self._known,
            Refusal.CANCELLED: now < cancelled_at + EARLY_CANCEL_SECONDS,
            Refusal.QUOTA: tenant.max_queued is not None
            and self._per_tenant[tenant.name] >= tenant.max_queued,
            Refusal.FULL: self.waiting >= self.max_queue,
        }
        return next((refusal for refusal, applies in checks.items() if applies), None)

    def admit(self, job: Submitted, lease: float | None, now: float) -> None:
        """Take a job that has no `refusal`, or one that was admitted before a restart."""
        if not self._waiting:
            self._gap_began = self._uptime(now)
        key = (self._order.key(now, job.work), next(self._serial))
        place = Place(job.priority, job.job.tenant, key)
        self._known.add(job.job)
        self._waiting[job.job] = _Waiting(place, lease)
        self._line.add(place, job.job)
        self._per_tenant[job.job.tenant] += 1
        self._wait_deadlines.set(job.job, self._uptime(now) + self._max_wait)
        self.renew(job.job, now)

    def renew(self, job: JobId, now: float) -> None:
        if job in self._waiting and (lease := self._waiting[job].lease):
            self._leases.set(job, self._uptime(now) + lease)

    def start(self, job: JobId, now: float) -> None:
        if job in self._waiting:
            self._gaps.append(self._uptime(now) - self._gap_began)
            self._gap_began = self._uptime(now)
            self.leave(job, served=True)

    def leave(self, job: JobId, served: bool = False) -> None:
        """Give up the job's place in the queue. Its id stays in use."""
        if waiting := self._waiting.pop(job, None):
            self._line.remove(waiting.place, served)
            self._per_tenant[job.tenant] -= 1
            self._wait_deadlines.clear(job)
            self._leases.clear(job)

    def release(self, job: JobId) -> None:
        self.leave(job)
        self._known.discard(job)

    def cancel_early(self, job: JobId, now: float) -> None:
        cancels = self._early_cancels[job.tenant]
        cancels[job.name] = now
        cancels.move_to_end(job.name)
        if len(cancels) > EARLY_CANCELS:
            cancels.popitem(last=False)

    def forget_early_cancel(self, job: JobId) -> None:
        self._early_cancels[job.tenant].pop(job.name, None)

    def set_serving(self, serving: bool, now: float) -> None:
        """No job expires for the time in which nothing could have served it."""
        if serving and self._down_since is not None:
            self._downtime += now - self._down_since
            self._down_since = None
        elif not serving and self._down_since is None:
            self._down_since = now

    def expire(self, now: float) -> list[tuple[JobId, Expiry]]:
        """The jobs whose time is up. They leave the queue."""
        expired = []
        for reason, deadlines in (Expiry.LEASE, self._leases), (Expiry.QUEUE, self._wait_deadlines):
            for job in deadlines.passed(self._uptime(now)):
                self.leave(job)
                expired.append((job, reason))
        return expired

    @property
    def next_expiry(self) -> float:
        """When `expire` is next worth calling; infinity for never, as things stand."""
        if self._down_since is not None:
            return math.inf
        return min(self._leases.earliest, self._wait_deadlines.earliest) + self._downtime

    def position(self, job: JobId) -> int | None:
        return self._line.position(self._waiting[job].place) if job in self._waiting else None

    @property
    def seconds_per_job(self) -> float | None:
        """The recent time from one start to the next, not counting when nobody waited."""
        return sum(self._gaps) / len(self._gaps) if self._gaps else None

    @property
    def retry_after(self) -> int:
        return max(1, math.ceil(self.seconds_per_job or 0))

    def _uptime(self, now: float) -> float:
        return (now if self._down_since is None else self._down_since) - self._downtime
