"""Decides which workers should exist, and which give up their device when devices are short."""

import itertools
import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace

from dispatch.cluster.placement import DeviceId, Placement
from dispatch.cluster.sizing import Rules, Size, Sizer
from dispatch.messages import PoolId, Stage, WorkerId
from dispatch.scheduling.loads import Load

SCALE_SECONDS = 2.0
TURN_STARTS = 3
SHORTEST_TURN = 10.0
"""A busy worker keeps its device for `TURN_STARTS` start-up times, and at least these seconds."""
CLEARLY_BUSIER = 2
"""A device moves only to a pool with this many times the need per worker, so none moves back."""
LOADING_AT_ONCE = 4


@dataclass(frozen=True)
class ScaleUp:
    """Add this worker. It can start once it has a device."""

    worker: WorkerId


@dataclass(frozen=True)
class ScaleDown:
    """Drain this worker, and do not replace it."""

    worker: WorkerId
    reason: str


@dataclass(frozen=True)
class Handover:
    """A model takes another's place. Where both do not fit, it takes that one's devices in turn."""

    old: Collection[PoolId]
    """These are the pools that only the old model has."""
    new: Collection[PoolId]
    at_rest: bool = False
    """The old model has no work and gets none, so even its last workers may go."""


@dataclass
class _WorkerState:
    ready: bool = False
    since: float = math.inf
    """When the worker's turn on its device began, which is when it was ready or failed to start."""
    moving: bool = False
    """The worker will replace a badly placed one. Until it is ready, its pool does not count it."""


@dataclass
class _Pool:
    sizer: Sizer
    states: dict[WorkerId, _WorkerState] = field(default_factory=dict)
    """The pool's workers, except those that are being scaled down."""


class Scaler:
    """Owns the list of each pool's workers, their ids, and the queue of those without a device.

    Call `decide` every `SCALE_SECONDS`, and when work comes to a pool that is `asleep`. This runs
    on the engine's event loop and has no lock.
    """

    def __init__(self, placement: Placement, rules: Rules) -> None:
        self.placement = placement
        self.handovers: Collection[Handover] = ()
        self._rules = rules
        self._pools: dict[PoolId, _Pool] = {}
        self._unplaced: dict[WorkerId, None] = {}
        """The workers that have no device, starting with the one that has waited longest."""
        self._indices: dict[Stage, set[int]] = {stage: set() for stage in Stage}

    @property
    def unplaced(self) -> list[WorkerId]:
        return list(self._unplaced)

    def resize(self, pool: PoolId, size: Size) -> None:
        self._pools.setdefault(pool, _Pool(Sizer(size, self._rules))).sizer.size = size

    def size(self, pool: PoolId) -> Size:
        return self._pools[pool].sizer.size

    def remove(self, pool: PoolId) -> list[ScaleDown]:
        workers = list(self._pools[pool].states) if pool in self._pools else []
        leaving = [self._scale_down(worker, "its model has gone") for worker in workers]
        self._pools.pop(pool, None)
        return leaving

    def asleep(self, pool: PoolId) -> bool:
        return not self._pools[pool].states

    def unused_ids(self, pool: PoolId, count: int) -> list[WorkerId]:
        """A stage's workers are numbered across its pools, so that their names stay short."""
        unused = (i for i in itertools.count() if i not in self._indices[pool.stage])
        return [WorkerId(pool.stage, i, pool.name) for i in itertools.islice(unused, max(count, 0))]

    def note_ready(self, worker: WorkerId, start_seconds: float, now: float) -> None:
        pool = self._pools[worker.pool]
        pool.states[worker] = _WorkerState(ready=True, since=now)
        ready = sum(state.ready for state in pool.states.values())
        pool.sizer.note_start(start_seconds, ready, now)

    def note_lost(self, worker: WorkerId, now: float) -> None:
        """Note that the worker's process has ended, and that another process will replace it."""
        states = self._pools[worker.pool].states
        states[worker] = _WorkerState(since=min(states[worker].since, now))

    def note_gone(self, worker: WorkerId) -> None:
        """Free the id and the device of a scaled-down worker whose process has ended."""
        self._indices[worker.stage].discard(worker.index)
        self.placement.vacate(worker)

    def place_again(self, worker: WorkerId, now: float) -> None:
        """Give a worker's replacement the device that is best now."""
        if worker not in self._unplaced and not self.placement.take(worker, now):
            self.unplace(worker)

    def unplace(self, worker: WorkerId) -> None:
        self.placement.vacate(worker)
        self._unplaced[worker] = None

    def move_one(self, now: float) -> list[ScaleUp]:
        """Add a worker on a better device.

        Once it is ready, the worst placed one is scaled down.
        """
        pools = self._pools.values()
        # Elastic pools free devices all the time, so the other pools would never stop moving.
        fixed = not any(pool.sizer.size.elastic for pool in pools)
        placed = (s for pool in pools for w, s in pool.states.items() if w not in self._unplaced)
        settled = fixed and not self.placement.leaving and all(state.ready for state in placed)
        if not (move := settled and self.placement.better_device(now)):
            return []
        scale_up = self._scale_up(move[0])
        self._pools[move[0]].states[scale_up.worker].moving = True
        self._place(scale_up.worker, move[1])
        return [scale_up]

    def movable(self, route: Collection[PoolId]) -> list[WorkerId]:
        """List all the workers that could ever give their device to a model with this route."""
        replaced = {name for h in self.handovers if set(h.new) == set(route) for name in h.old}
        floors = {
            n: _floor(pool, n in route) * (n not in replaced) for n, pool in self._pools.items()
        }
        return [
            w for n, floor in floors.items() for w in self._by_dispensability(n)[: -floor or None]
        ]

    def needs_rest(self, handover: Handover) -> bool:
        """Say whether a new pool can have its first worker only in place of an old pool's last."""
        placement, spare = self.placement, self._spare(handover, first=True)
        everyone = self._spare(replace(handover, at_rest=True), first=True)
        return any(
            not placement.has_vacancy(w.pool, spare) and placement.has_vacancy(w.pool, everyone)
            for w in self._unplaced
            if w.pool in handover.new and not self._placed(w.pool)
        )

    def decide(
        self, loads: Mapping[PoolId, Load], now: float, loading: Collection[Collection[PoolId]] = ()
    ) -> list[ScaleUp | ScaleDown]:
        """Size every pool, and find devices for the workers that have none.

        `loading` has the routes of the models that have not finished loading. Only the first may
        displace other workers, because models that each held a part of what they need could wait
        for each other for ever.
        """
        urgent = next(iter(loading), ())
        wished = {name for route in itertools.islice(loading, LOADING_AT_ONCE) for name in route}
        for name, pool in self._pools.items():
            pool.sizer.weigh(loads[name], now, name in wished, name in urgent)
        decisions: list[ScaleUp | ScaleDown] = []
        reserved = self._reserved()
        # The denoisers choose their devices first.
        for name in sorted(self._pools, key=lambda name: name.stage is not Stage.DENOISER):
            decisions += self._fit(name, name == reserved, now)
        refused = set()
        for worker in sorted(self._unplaced, key=lambda w: not self._pools[w.pool].sizer.urgent):
            if worker.pool not in refused:
                decisions += self._claim(worker, reserved, urgent, now)
                refused |= {worker.pool} if worker in self._unplaced else set()
        return decisions

    def _reserved(self) -> PoolId | None:
        """Return the most popular denoiser pool that has workers. The reserve applies to it."""
        warm = (n for n, pool in self._pools.items() if n.stage is Stage.DENOISER and pool.states)
        return max(warm, key=lambda name: self._pools[name].sizer.popularity, default=None)

    def _fit(self, name: PoolId, reserved: bool, now: float) -> Iterator[ScaleUp | ScaleDown]:
        pool = self._pools[name]
        counted = [worker for worker, state in pool.states.items() if not state.moving]
        size = pool.sizer.target(sum(w not in self._unplaced for w in counted), reserved, now)
        for _ in range(size - len(counted)):
            yield self._scale_up(name)
        for _ in range(len(counted) - size):
            yield self._scale_down(self._most_dispensable(name), "its pool has enough without it")

    def _most_dispensable(self, name: PoolId) -> WorkerId:
        first, *_ = workers = self._by_dispensability(name)
        if first in self._unplaced:
            return first
        least = self._worth(first)
        return self.placement.most_crowded([w for w in workers if self._worth(w) == least])

    def _by_dispensability(self, name: PoolId) -> list[WorkerId]:
        return sorted(self._pools[name].states, key=lambda w: (self._worth(w), -w.index))

    def _worth(self, worker: WorkerId) -> tuple[bool, ...]:
        pool = self._pools[worker.pool]
        state, size = pool.states[worker], pool.sizer.size
        busy = size.elastic and worker.index in pool.sizer.load.busy
        return state.moving, worker not in self._unplaced, state.ready, busy

    def _claim(
        self, worker: WorkerId, reserved: PoolId | None, spared: Collection[PoolId], now: float
    ) -> list[ScaleDown]:
        """Find a device for the worker. Other pools' workers may be scaled down to make room."""
        sizer, states = self._pools[worker.pool].sizer, self._pools[worker.pool].states
        placed = len(states.keys() - self._unplaced.keys())
        rivals = set()
        if placed >= max(sizer.size.least, 1):
            # This worker is added for throughput, and would add none on a GPU that is already busy.
            working = (n for n, pool in self._pools.items() if pool.sizer.load.coming)
            rivals = {worker.pool, *(name for name in working if name.stage is Stage.DENOISER)}
        if self.placement.take(worker, now, rivals):
            del self._unplaced[worker]
            return []
        if not (sizer.load.coming or sizer.urgent or placed < sizer.size.least):
            return []
        handovers = [handover for handover in self.handovers if worker.pool in handover.new]
        old = {name for handover in handovers for name in handover.old}
        offers: list[tuple[tuple[float, ...], WorkerId]] = []
        for name in (name for name in self._pools if name != worker.pool and name not in old):
            offers += self._offers(name, sizer, placed, name == reserved, name in spared, now)
        candidates = [other for _, other in sorted(offers, key=lambda offer: offer[0])]
        # The next old worker goes only once the new one before has shown that it works.
        if handovers and all(states[other].ready for other in self._placed(worker.pool)):
            candidates[:0] = (w for h in handovers for w in self._spare(h, first=not placed))
        if not (room := self.placement.make_room(worker, candidates, rivals)):
            return []
        self._place(worker, room[0])
        return [self._scale_down(other, f"it gives way to {worker}") for other in room[1]]

    def _placed(self, name: PoolId) -> list[WorkerId]:
        return [w for w in self._by_dispensability(name) if w not in self._unplaced]

    def _spare(self, handover: Handover, first: bool) -> list[WorkerId]:
        """List the old workers that may go, for a new pool's `first` worker or for a further one.

        An old pool keeps half of its workers while it serves, and at least one.
        """
        spare = []
        for name in handover.old:
            kept = 1 if first else max(self._pools[name].sizer.size.least // 2, 1)
            spare += self._placed(name)[: None if handover.at_rest else -kept]
        return spare

    def _offers(
        self, name: PoolId, claimant: Sizer, has: int, reserved: bool, spared: bool, now: float
    ) -> Iterator[tuple[tuple[float, ...], WorkerId]]:
        """Yield the workers that a pool would give up, each with a key that sorts by the cost.

        `claimant` sizes the pool that asks for a device, and that pool `has` this many placed
        workers.
        """
        pool, sizer = self._pools[name], self._pools[name].sizer
        workers = self._placed(name)
        turn = max(SHORTEST_TURN, TURN_STARTS * sizer.start_seconds)
        for left, worker in zip(range(len(workers) - 1, -1, -1), workers, strict=True):
            had_its_turn = now - pool.states[worker].since >= turn
            if left < _floor(pool, spared) or (has and not had_its_turn):
                continue
            if left >= max(sizer.wanted, 1) or not sizer.load.coming:
                in_reserve = reserved and left < self._rules.reserve
                yield (0, in_reserve, not left, sizer.load.used_at), worker
            elif left and (not has or claimant.need / has > CLEARLY_BUSIER * sizer.need / left):
                yield (1, sizer.need / left), worker
            elif not left and not has and claimant.urgent and had_its_turn:
                yield (2, pool.states[worker].since), worker

    def _scale_up(self, name: PoolId) -> ScaleUp:
        [worker] = self.unused_ids(name, 1)
        self._indices[name.stage].add(worker.index)
        self._pools[name].states[worker], self._unplaced[worker] = _WorkerState(), None
        return ScaleUp(worker)

    def _place(self, worker: WorkerId, device: DeviceId) -> None:
        self.placement.devices[worker] = device
        del self._unplaced[worker]

    def _scale_down(self, worker: WorkerId, reason: str) -> ScaleDown:
        del self._pools[worker.pool].states[worker]
        self._unplaced.pop(worker, None)
        self.placement.leaving.add(worker)
        return ScaleDown(worker, reason)


def _floor(pool: _Pool, spared: bool) -> int:
    """Return how many workers the pool keeps in any case. A `spared` pool keeps at least one."""
    return max(pool.sizer.size.least, spared)
