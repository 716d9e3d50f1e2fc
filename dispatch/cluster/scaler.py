"""Which workers there are to be, where they sit, and who gives way when devices are short."""

import itertools
import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

from dispatch.cluster.placement import Seat, Seating
from dispatch.cluster.sizing import Rules, Size, Sizer
from dispatch.messages import PoolId, Stage, WorkerId
from dispatch.scheduling.loads import Load

SCALE_SECONDS = 2.0
TURN_STARTS = 3
SHORTEST_TURN = 10.0
"""A busy worker keeps its device for so many of its start-up times, and at least these seconds."""
CLEARLY_BUSIER = 2
"""A device moves only to a pool whose workers have this many times the need. So none moves back."""
LOADING_AT_ONCE = 4


@dataclass(frozen=True)
class Hire:
    """There is to be this worker. It can start once it has a seat."""

    worker: WorkerId


@dataclass(frozen=True)
class Dismiss:
    """Drain this worker, and do not replace it."""

    worker: WorkerId
    reason: str


@dataclass
class _Post:
    ready: bool = False
    since: float = math.inf
    """When its turn on the device began: once it was ready, or had failed to start."""
    moving: bool = False
    """Until it is ready, it is one more than its pool's size."""


@dataclass
class _Pool:
    sizer: Sizer
    posts: dict[WorkerId, _Post] = field(default_factory=dict)
    """Without those that are dismissed."""


class Scaler:
    """Call `decide` every `SCALE_SECONDS`, and when work comes to a pool that is `asleep`."""

    def __init__(self, seating: Seating, rules: Rules) -> None:
        self._seating = seating
        self._rules = rules
        self._pools: dict[PoolId, _Pool] = {}
        self._unseated: dict[WorkerId, None] = {}
        """The longest waiting first."""
        self._indices: dict[Stage, set[int]] = {stage: set() for stage in Stage}

    @property
    def unseated(self) -> list[WorkerId]:
        return list(self._unseated)

    def resize(self, pool: PoolId, size: Size) -> None:
        self._pools.setdefault(pool, _Pool(Sizer(size, self._rules))).sizer.size = size

    def remove(self, pool: PoolId) -> list[Dismiss]:
        workers = list(self._pools[pool].posts) if pool in self._pools else []
        leaving = [self._dismiss(worker, "its model has gone") for worker in workers]
        self._pools.pop(pool, None)
        return leaving

    def asleep(self, pool: PoolId) -> bool:
        return not self._pools[pool].posts

    def unused_ids(self, pool: PoolId, count: int) -> list[WorkerId]:
        """A stage's workers are numbered across its pools, so that their names stay short."""
        unused = (i for i in itertools.count() if i not in self._indices[pool.stage])
        return [WorkerId(pool.stage, i, pool.name) for i in itertools.islice(unused, max(count, 0))]

    def note_ready(self, worker: WorkerId, start_seconds: float, now: float) -> None:
        pool = self._pools[worker.pool]
        pool.posts[worker] = _Post(ready=True, since=now)
        pool.sizer.note_start(start_seconds, sum(post.ready for post in pool.posts.values()), now)

    def note_lost(self, worker: WorkerId, now: float) -> None:
        """Its process has ended, and another is to take its place."""
        posts = self._pools[worker.pool].posts
        posts[worker] = _Post(since=min(posts[worker].since, now))

    def note_gone(self, worker: WorkerId) -> None:
        """A dismissed worker's process has ended."""
        self._indices[worker.stage].discard(worker.index)
        self._seating.vacate(worker)

    def reseat(self, worker: WorkerId, now: float) -> None:
        """A replacement takes the best seat that there now is."""
        if worker not in self._unseated and not self._seating.take(worker, now):
            self.unseat(worker)

    def unseat(self, worker: WorkerId) -> None:
        self._seating.vacate(worker)
        self._unseated[worker] = None

    def move_one(self, now: float) -> list[Hire]:
        """Hire a worker for a better seat. Once it is ready, the worst placed is dismissed."""
        pools = self._pools.values()
        # Elastic pools free devices all the time, and the others would be forever chasing those.
        fixed = not any(pool.sizer.size.elastic for pool in pools)
        posts = (
            post for pool in pools for w, post in pool.posts.items() if w not in self._unseated
        )
        settled = fixed and not self._seating.leaving and all(post.ready for post in posts)
        if not (move := settled and self._seating.better_seat(now)):
            return []
        hire = self._hire(move[0])
        self._pools[move[0]].posts[hire.worker].moving = True
        self._seat(hire.worker, move[1])
        return [hire]

    def movable(self, route: Collection[PoolId]) -> list[WorkerId]:
        """All the workers that could ever give way to a model with this route."""
        return [
            worker
            for name, pool in self._pools.items()
            for worker in self._by_dispensability(name)[: -_floor(pool, name in route) or None]
        ]

    def decide(
        self, loads: Mapping[PoolId, Load], now: float, loading: Collection[Collection[PoolId]] = ()
    ) -> list[Hire | Dismiss]:
        """`loading` has the routes of models that are yet to be tried.

        Only the first may displace others, as several that each held a part could wait for ever.
        """
        urgent = next(iter(loading), ())
        wished = {name for route in itertools.islice(loading, LOADING_AT_ONCE) for name in route}
        for name, pool in self._pools.items():
            pool.sizer.weigh(loads[name], now, name in wished, name in urgent)
        decisions: list[Hire | Dismiss] = []
        reserved = self._reserved()
        # The denoisers choose their seats first.
        for name in sorted(self._pools, key=lambda name: name.stage is not Stage.DENOISER):
            decisions += self._fit(name, name == reserved, now)
        refused = set()
        for worker in sorted(self._unseated, key=lambda w: not self._pools[w.pool].sizer.urgent):
            if worker.pool not in refused:
                decisions += self._claim(worker, reserved, urgent, now)
                refused |= {worker.pool} if worker in self._unseated else set()
        return decisions

    def _reserved(self) -> PoolId | None:
        warm = (n for n, pool in self._pools.items() if n.stage is Stage.DENOISER and pool.posts)
        return max(warm, key=lambda name: self._pools[name].sizer.popularity, default=None)

    def _fit(self, name: PoolId, reserved: bool, now: float) -> Iterator[Hire | Dismiss]:
        pool = self._pools[name]
        counted = [worker for worker, post in pool.posts.items() if not post.moving]
        size = pool.sizer.target(sum(w not in self._unseated for w in counted), reserved, now)
        for _ in range(size - len(counted)):
            yield self._hire(name)
        for _ in range(len(counted) - size):
            yield self._dismiss(self._most_dispensable(name), "its pool has enough without it")

    def _most_dispensable(self, name: PoolId) -> WorkerId:
        first, *_ = workers = self._by_dispensability(name)
        if first in self._unseated:
            return first
        least = self._worth(first)
        return self._seating.most_crowded([w for w in workers if self._worth(w) == least])

    def _by_dispensability(self, name: PoolId) -> list[WorkerId]:
        return sorted(self._pools[name].posts, key=lambda w: (self._worth(w), -w.index))

    def _worth(self, worker: WorkerId) -> tuple[bool, ...]:
        pool = self._pools[worker.pool]
        post, size = pool.posts[worker], pool.sizer.size
        busy = size.elastic and worker.index in pool.sizer.load.busy
        return post.moving, worker not in self._unseated, post.ready, busy

    def _seated(self, name: PoolId) -> int:
        return sum(worker not in self._unseated for worker in self._pools[name].posts)

    def _claim(
        self, worker: WorkerId, reserved: PoolId | None, spared: Collection[PoolId], now: float
    ) -> list[Dismiss]:
        sizer, seated = self._pools[worker.pool].sizer, self._seated(worker.pool)
        rivals = set()
        if seated >= max(sizer.size.least, 1):
            # It is hired for its speed, and would add none to a GPU that is at work already.
            working = (n for n, pool in self._pools.items() if pool.sizer.load.coming)
            rivals = {worker.pool, *(name for name in working if name.stage is Stage.DENOISER)}
        if self._seating.take(worker, now, rivals):
            del self._unseated[worker]
            return []
        if not (sizer.load.coming or sizer.urgent or seated < sizer.size.least):
            return []
        offers = [
            offer
            for name in self._pools
            if name != worker.pool
            for offer in self._offers(name, sizer, seated, name == reserved, name in spared, now)
        ]
        candidates = [other for _, other in sorted(offers, key=lambda offer: offer[0])]
        if not (room := self._seating.make_room(worker, candidates, rivals)):
            return []
        self._seat(worker, room[0])
        return [self._dismiss(other, f"it gives way to {worker}") for other in room[1]]

    def _offers(
        self, name: PoolId, claimant: Sizer, has: int, reserved: bool, spared: bool, now: float
    ) -> Iterator[tuple[tuple[float, ...], WorkerId]]:
        """The workers that a pool would give up to one that `has` so many, each with its loss."""
        pool, sizer = self._pools[name], self._pools[name].sizer
        workers = [w for w in self._by_dispensability(name) if w not in self._unseated]
        turn = max(SHORTEST_TURN, TURN_STARTS * sizer.start_seconds)
        for left, worker in zip(range(len(workers) - 1, -1, -1), workers, strict=True):
            had_its_turn = now - pool.posts[worker].since >= turn
            if left < _floor(pool, spared) or (has and not had_its_turn):
                continue
            if left >= max(sizer.wanted, 1) or not sizer.load.coming:
                in_reserve = reserved and left < self._rules.reserve
                yield (0, in_reserve, not left, sizer.load.used_at), worker
            elif left and (not has or claimant.need / has > CLEARLY_BUSIER * sizer.need / left):
                yield (1, sizer.need / left), worker
            elif not left and not has and claimant.urgent and had_its_turn:
                yield (2, pool.posts[worker].since), worker

    def _hire(self, name: PoolId) -> Hire:
        [worker] = self.unused_ids(name, 1)
        self._indices[name.stage].add(worker.index)
        self._pools[name].posts[worker], self._unseated[worker] = _Post(), None
        return Hire(worker)

    def _seat(self, worker: WorkerId, seat: Seat) -> None:
        self._seating.seats[worker] = seat
        del self._unseated[worker]

    def _dismiss(self, worker: WorkerId, reason: str) -> Dismiss:
        del self._pools[worker.pool].posts[worker]
        self._unseated.pop(worker, None)
        self._seating.leaving.add(worker)
        return Dismiss(worker, reason)


def _floor(pool: _Pool, spared: bool) -> int:
    return max(pool.sizer.size.least, spared)
