"""The pools that a model's work passes. Each model has its own queues, also at a shared pool."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from dispatch.dispatcher import PoolDispatcher
from dispatch.messages import PoolId, Stage
from dispatch.scheduling.capacity import CapacityIndex
from dispatch.scheduling.lending import Lending, standing
from dispatch.scheduling.previews import Previews
from dispatch.scheduling.queues import SECONDS_PER_PRIORITY, FairQueue, Order, QueueKey
from dispatch.scheduling.work_items import ScheduledJob, WorkItem

OVERTAKING_LOOK_AHEADS = 4

REMEMBERED_SIZES = 256


@dataclass(eq=False)
class ScheduledPool:
    """The scheduler's record of one pool: its workers, and the models that use it."""

    id: PoolId
    capacity: CapacityIndex = field(default_factory=CapacityIndex)
    routes: dict[str, "Route"] = field(default_factory=dict)
    queued: dict["Route", float] = field(default_factory=dict)
    """The routes that have work waiting here, and since when each has had no turn."""
    previews: Previews = field(default_factory=Previews)
    lending: Lending | None = None
    """It is there once a worker that can share its passes has been ready."""
    open: bool = False
    offered: float = 0.0
    """All the work that was ever submitted for this pool."""
    used_at: float = 0.0

    def arrange_teams(self, running: Mapping[int, WorkItem], now: float) -> None:
        if self.lending:
            queues = (route.queues[self.id.stage] for route in self.queued)
            firsts = (
                standing(next(queue.upcoming(priority.__eq__)), now)
                for queue in queues
                for priority in queue.priorities
            )
            self.lending.arrange(running, max(firsts, default=None), now)

    def next_item(self, now: float) -> "tuple[Route, WorkItem] | None":
        """Pick the next item to hand out.

        Models take turns. A model that is passed over for its low priority gains priority as it
        waits.
        """
        best, highest = None, 0.0
        for route, since in self.queued.items():
            route.age(now)
            if item := next(route.upcoming(self.id.stage), None):
                aged = item.priority + (now - since) / SECONDS_PER_PRIORITY
                if best is None or aged > highest:
                    best, highest = (route, item), aged
        return best


@dataclass(eq=False)
class Route:
    """Owns one model's queues, and decides how far each stage may run ahead of the next.

    `pools` has the stages that have a pool of their own, in order. The denoisers run the other
    stages. The scheduler calls this on the engine's event loop.
    """

    model: str
    pools: dict[Stage, ScheduledPool]
    dispatcher: PoolDispatcher
    order: Order
    serving: bool = False
    jobs: dict[ScheduledJob, None] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.stages = tuple(self.pools)
        self.queues = {stage: FairQueue[WorkItem]() for stage in self.stages}
        self.running = {stage: Counter[float]() for stage in self.stages}
        """How many items run in each stage, by priority. The denoisers count the effective one."""
        self.tokens: dict[int, int] = {}
        """The tokens that the last sample with this many pixels had."""
        self._now = 0.0

    def note_tokens(self, pixels: int, tokens: int) -> None:
        if pixels:
            self.tokens[pixels] = tokens
        if len(self.tokens) > REMEMBERED_SIZES:
            del self.tokens[next(iter(self.tokens))]

    @property
    def look_ahead(self) -> int:
        """A stage is held back once enough of its results wait to fill every denoiser slot."""
        return max(1, self.pools[Stage.DENOISER].capacity.total)

    def age(self, now: float) -> None:
        """Age the queues. Call this before any change that happens at `now`."""
        if now != self._now:
            self._now = now
            for queue in self.queues.values():
                queue.age(now)

    def place(self, item: WorkItem) -> QueueKey:
        job = item.job
        key = self.order.key(job.time, job.submitted.work * item.share_left)
        tenant = None if item.rescued else job.submitted.job.tenant
        return QueueKey(item.priority, tenant, (key, job.serial, item.samples[0]))

    def add(self, item: WorkItem) -> None:
        self.queues[item.stage].add(self.place(item), item)
        self.pools[item.stage].queued.setdefault(self, self._now)

    def remove(self, item: WorkItem, served: bool = False) -> None:
        queue, queued = self.queues[item.stage], self.pools[item.stage].queued
        queue.remove(self.place(item), served)
        if served or not queue:
            del queued[self]
        if queue:
            queued.setdefault(self, self._now)

    def count_running(self, item: WorkItem, change: int) -> None:
        counts = self.running[item.stage]
        priority = item.effective_priority if item.stage is Stage.DENOISER else item.priority
        counts[priority] += change
        if not counts[priority]:
            del counts[priority]

    def drop_preview(self, attempt: int) -> None:
        if decoders := self.pools.get(Stage.DECODER):
            decoders.previews.waiting.pop(attempt, None)

    def upcoming(self, stage: Stage) -> Iterator[WorkItem]:
        """Yield the items that the stage may take now, in order."""
        queue = self.queues[stage]
        if stage is self.stages[-1] or not queue:
            return queue.upcoming()
        look_ahead = self.look_ahead
        if stage is Stage.DENOISER:
            return queue.upcoming(lambda _: len(self.queues[Stage.DECODER]) < look_ahead)
        # Each priority has its own look-ahead, because only an encoded sample can displace another.
        encoded, encoding = self.queues[Stage.DENOISER], self.running[Stage.ENCODER]
        if self.order is Order.SHORTEST:
            # A job that would overtake the encoded ones must not wait here until they have left.
            first, most = next(queue.upcoming()), OVERTAKING_LOOK_AHEADS * look_ahead
            if encoded.count(first.priority) < most and encoded.would_lead(self.place(first)):
                return iter([first])
        return queue.upcoming(lambda level: encoded.count(level) + encoding[level] < look_ahead)
