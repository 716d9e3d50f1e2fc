"""The scheduler: central queues for each model and stage, bound late to free slots."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any

from dispatch import messages as m
from dispatch.dispatcher import PoolDispatcher
from dispatch.messages import Cause, Decision, Ending, PoolId, Stage
from dispatch.policies import Outlook
from dispatch.scheduling.capacity import Roster
from dispatch.scheduling.health import Health
from dispatch.scheduling.loads import Load, load_of
from dispatch.scheduling.preemption import choose_victims
from dispatch.scheduling.previews import previews_due
from dispatch.scheduling.queues import Order
from dispatch.scheduling.routes import Pool, Route
from dispatch.scheduling.slots import Slots
from dispatch.scheduling.work_items import MAX_KILLS, MAX_RESTARTS, Job, Lot


class Scheduler:
    """Turns events into decisions, and does nothing else."""

    def __init__(self, order: Order = Order.OLDEST, stall_timeout: float | None = None) -> None:
        self._order = order
        self._health = Health(stall_timeout)
        self._routes: dict[str, Route] = {}
        self._pools: dict[PoolId, Pool] = {}
        self._stirred: dict[Stage, dict[Pool, None]] = {stage: {} for stage in reversed(Stage)}
        """The pools that the present event has touched. No other can have anything new to do."""
        self._jobs: dict[m.JobId, Job] = {}
        self._running: dict[int, Lot] = {}
        self._holders: dict[int, Route] = {}
        """By attempt, because an aborted one can outlive its model."""
        self._leaving: set[int] = set()
        """Attempts that were told to abort or pause."""
        self._serial = itertools.count(1)
        self._now = 0.0

    def add_model(self, model: str, pools: Sequence[PoolId], dispatcher: PoolDispatcher) -> None:
        """A pool that another model has already keeps its policy."""
        for name in pools:
            self._pools.setdefault(name, Pool(name, dispatcher.policy(name.stage)))
        route = Route(model, {name.stage: self._pools[name] for name in pools}, self._order)
        self._routes[model] = route
        for pool in route.pools.values():
            pool.routes[model] = route

    def remove_model(self, model: str) -> None:
        """Once it has no jobs."""
        for pool in self._routes.pop(model).pools.values():
            del pool.routes[model]
            self._forget_if_unused(pool)

    def serving(self, model: str = "") -> bool:
        return self._routes[model].serving

    def loads(self) -> dict[PoolId, Load]:
        return {name: load_of(pool) for name, pool in self._pools.items()}

    def roster(self, pool: PoolId) -> Roster:
        return self._pools[pool].roster

    def active(self, worker: m.WorkerId) -> int:
        return len(slots.taken) if (slots := self._slots(worker)) else 0

    def hand_out(self, attempt: int) -> m.HandOut | None:
        return lot.hand_out if (lot := self._running.get(attempt)) else None

    def state(self, worker: m.WorkerId) -> str:
        if not (slots := self._slots(worker)):
            return "starting"
        return "suspect" if slots.suspect else "draining" if slots.draining else "ready"

    def handle(self, event: m.Event, now: float) -> list[Decision]:
        self._now = now
        decisions = [*self._absorb(event, now), *self._announce(), *self._bind(now)]
        decisions += [*self._preempt(), *self._show()]
        for pools in self._stirred.values():
            pools.clear()
        return decisions

    def _stir(self, route: Route) -> Route:
        route.age(self._now)
        for stage, pool in route.pools.items():
            self._stirred[stage][pool] = None
        return route

    def _route(self, job: Job) -> Route:
        """Of a job that has not ended."""
        return self._stir(self._routes[job.submitted.model])

    def _absorb(self, event: m.Event, now: float) -> Iterator[Decision]:
        """An event about a job, worker or attempt that is over is late, and is dropped."""
        match event:
            case m.Submitted(job_id, samples):
                job = self._jobs[job_id] = Job(event, now, next(self._serial), samples)
                route = self._route(job)
                route.jobs[job] = None
                for stage, pool in route.pools.items():
                    pool.offered += job.work_in(stage) * (1 if stage is Stage.ENCODER else samples)
                self._enqueue(Lot(job, tuple(range(samples)), route.stages[0]))
            case m.Cancelled(job_id):
                if job_id in self._jobs:
                    yield from self._end(self._jobs[job_id], Ending.CANCELLED)
            case m.Tick():
                yield from self._tick(now)
            case m.WorkerStarted(worker):
                self._health.watch(worker)
            case m.WorkerReady(worker, slots, batch_tokens, can_pause):
                self._health.watch(worker, ready_at=now)
                pool = self._pool(worker)
                pool.roster.add(worker.index, Slots(slots, batch_tokens, can_pause))
                pool.policy.resize(max(pool.policy.num_instances, worker.index + 1))
            case m.Previewed(worker):
                if worker.pool in self._pools:
                    self._pool(worker).previews.drawing.discard(worker)
            case m.WorkerLost() | m.Drain() | m.Pulse() if event.worker not in self._health:
                pass
            case m.WorkerLost():
                yield from self._retire(event, now)
            case m.Drain(worker):
                yield from self._drain(worker, now)
            case m.Pulse():
                yield from self._take_pulse(event, now)
            case _ if lot := self._running.get(event.attempt):
                yield from self._follow(lot, event, now)

    # Workers

    def _slots(self, worker: m.WorkerId) -> Slots | None:
        pool = self._pools.get(worker.pool)
        return pool.roster.slots.get(worker.index) if pool else None

    def _pool(self, worker: m.WorkerId) -> Pool:
        """For changing it. A change to the denoisers also moves their model's look-ahead."""
        pool = self._pools[worker.pool]
        self._stirred[worker.stage][pool] = None
        for route in pool.routes.values() if worker.stage is Stage.DENOISER else ():
            self._stir(route)
        return pool

    def _forget_if_unused(self, pool: Pool) -> None:
        if not pool.routes and not pool.roster.slots:
            del self._pools[pool.id]

    def _changing(self, worker: m.WorkerId) -> AbstractContextManager[Slots]:
        return self._pool(worker).roster.changing(worker.index)

    def _tick(self, now: float) -> Iterator[Decision]:
        for finding in self._health.tick(now):
            if isinstance(finding, m.WorkerLost):
                yield from self._retire(finding, now)
                continue
            if isinstance(finding, m.Suspect):
                with self._changing(finding.worker) as slots:
                    slots.suspect = True
            yield finding

    def _take_pulse(self, pulse: m.Pulse, now: float) -> Iterator[Decision]:
        self._health.hear(pulse.worker)
        pixels = 0
        if self._slots(pulse.worker):
            with self._changing(pulse.worker) as slots:
                slots.suspect, slots.batch_tokens = False, pulse.batch_tokens or slots.batch_tokens
                slots.adapters = pulse.adapters
            pixels = max((self._running[a].job.submitted.pixels for a in slots.taken), default=0)
        if stall := self._health.stall(pulse, pixels):
            yield from self._retire(stall, now)

    def _drain(self, worker: m.WorkerId, now: float) -> Iterator[Decision]:
        slots = self._slots(worker)
        if not slots or not slots.taken:
            yield from self._retire(m.WorkerLost(worker, Cause.DRAINED), now)
            return
        with self._changing(worker):
            slots.draining = True
        if slots.can_pause:
            yield from map(self._pause, sorted(slots.taken.keys() - self._leaving))

    def _retire(self, loss: m.WorkerLost, now: float) -> Iterator[Decision]:
        slots = self._slots(loss.worker)
        held = [self._release(attempt) for attempt in list(slots.taken if slots else ())]
        if slots:
            pool = self._pool(loss.worker)
            pool.roster.remove(loss.worker.index)
            self._forget_if_unused(pool)
        yield self._health.retire(loss, now)
        for lot, hand_out in held:
            if lot.job.ended:
                continue
            lot.note_death(loss.cause)
            if lot.past.kills >= MAX_KILLS:
                yield from self._end(lot.job, Ending.KEPT_KILLING_WORKERS, loss)
            else:
                yield m.Supersede(hand_out, str(loss))
                self._enqueue(replace(lot, rescued=True))

    def _announce(self) -> Iterator[Decision]:
        stirred = (pool for pools in self._stirred.values() for pool in pools)
        for pool in (pool for pool in stirred if pool.open != bool(pool.roster.open)):
            pool.open = not pool.open
            for route in pool.routes.values():
                if all(other.roster.open for other in route.pools.values()) != route.serving:
                    route.serving = not route.serving
                    yield m.Serving(route.serving, route.model)

    # Samples

    def _follow(
        self, lot: Lot, event: m.Stepped | m.Saved | m.Outcome, now: float
    ) -> Iterator[Decision]:
        assert lot.hand_out
        worker = lot.hand_out.worker
        slots = self._pool(worker).roster.slots[worker.index]
        self._health.hear(worker)
        if slots.suspect:
            with self._changing(worker):
                slots.suspect = False
        if isinstance(event, m.Stepped):
            yield from self._step(lot, slots, event, now)
        elif isinstance(event, m.Saved):
            if not lot.job.ended and lot.saved_at is None:
                lot.note_cursor(event, now)
                yield m.Keep(lot.hand_out)
        else:
            lot.rescued |= slots.draining and isinstance(event, m.Paused)
            slots.pace.credit(lot.work * isinstance(event, m.Finished), now)
            yield from self._take_back(event)
            if slots.draining:
                yield from self._drain(worker, now)

    def _step(self, lot: Lot, slots: Slots, event: m.Stepped, now: float) -> Iterator[Decision]:
        assert lot.hand_out
        lot.tokens, lot.step, before = event.tokens, event.step, lot.work
        lot.share_left = 1 - event.step / max(event.steps, event.step)
        slots.pace.credit(max(before - lot.work, 0), now)
        # A sample on its last step weighs nothing, so that its successor is already on the way.
        ending = event.steps - event.step in (0, 1)
        with self._changing(lot.hand_out.worker):
            slots.taken[event.attempt] = 0 if ending and not lot.isolated else lot.size
        yield from self._start(lot.job)
        due = previews_due(event.step, event.steps, lot.job.submitted.previews)
        if due > lot.previews and not lot.job.ended:
            lot.previews = due
            if decoders := self._route(lot.job).pools.get(Stage.DECODER):
                decoders.previews.waiting[event.attempt] = None
        worth_saving = slots.can_pause and not ending and event.attempt not in self._leaving
        if worth_saving and lot.save_is_due(len(slots.taken), now):
            lot.saved_at = None
            yield m.Save(lot.hand_out)

    def _start(self, job: Job) -> Iterator[Decision]:
        if not job.started and not job.ended:
            job.started = True
            yield m.Start(job.submitted.job)

    def _take_back(self, event: m.Outcome) -> Iterator[Decision]:
        lot, hand_out = self._release(event.attempt)
        job = lot.job
        if job.ended:
            return
        match event:
            case m.Finished() | m.Paused():
                if lot.stage is Stage.DENOISER:
                    yield from self._start(job)
                yield m.Accept(hand_out)
                if isinstance(event, m.Paused):
                    self._enqueue(lot)
                else:
                    self._health.credit(hand_out.worker, job.submitted.pixels)
                    yield from self._pass_on(lot, event.tokens)
            case m.OutOfMemory() if lot.had_company or (event.shared and not lot.past.crowded_out):
                lot.past.crowded_out = True
                yield m.Supersede(hand_out, f"{hand_out.worker} ran out of memory")
                self._enqueue(replace(lot, rescued=True))
            case m.TensorsLost() if job.restarts[lot.samples[0]] < MAX_RESTARTS:
                job.restarts[lot.samples[0]] += 1
                yield m.Supersede(hand_out, "its tensors were lost", from_seed=True)
                first = self._route(job).stages[0]
                self._enqueue(Lot(job, lot.samples, first, lot.tokens, rescued=True))
            case m.TensorsLost():
                yield from self._end(job, Ending.KEPT_LOSING_TENSORS)
            case _:
                yield from self._end(job, Ending.FAILED)

    def _pass_on(self, lot: Lot, tokens: int | None) -> Iterator[Decision]:
        job, stages = lot.job, self._route(lot.job).stages
        if later := stages[stages.index(lot.stage) + 1 :]:
            self._enqueue(Lot(job, lot.samples, later[0], tokens, lot.rescued))
        else:
            job.unfinished -= 1
            if not job.unfinished:
                yield from self._end(job, Ending.SUCCEEDED)

    def _end(
        self, job: Job, ending: Ending, loss: m.WorkerLost | None = None
    ) -> Iterator[Decision]:
        job.ended, route = True, self._route(job)
        del self._jobs[job.submitted.job], route.jobs[job]
        for lot in job.lots:
            if lot.hand_out:
                self._leaving.add(lot.hand_out.attempt)
                route.drop_preview(lot.hand_out.attempt)
                yield m.Abort(lot.hand_out)
            else:
                route.remove(lot)
        job.lots.clear()
        yield m.End(job.submitted.job, ending, loss)

    def _pause(self, attempt: int) -> m.Pause:
        hand_out = self._running[attempt].hand_out
        assert hand_out
        self._leaving.add(attempt)
        return m.Pause(hand_out)

    def _release(self, attempt: int) -> tuple[Lot, m.HandOut]:
        lot, route = self._running.pop(attempt), self._stir(self._holders.pop(attempt))
        assert lot.hand_out
        with self._changing(lot.hand_out.worker) as slots:
            del slots.taken[attempt]
        pool = route.pools[lot.stage]
        pool.policy.record_completion(lot.hand_out.worker.index)
        pool.used_at = self._now
        self._leaving.discard(attempt)
        route.drop_preview(attempt)
        if lot.stage is Stage.DENOISER:
            _uncount(route.standings, lot.standing)
        elif lot.stage is Stage.ENCODER:
            _uncount(route.encoding, lot.priority)
        if not lot.job.ended:
            lot.job.lots.remove(lot)
        return lot, lot.hand_out

    # Queues

    def _enqueue(self, lot: Lot) -> None:
        """Queue the samples together for an encoder, whose result they share, and else singly."""
        groups = [lot.samples] if lot.stage is Stage.ENCODER else [(i,) for i in lot.samples]
        for samples in groups:
            part = replace(lot, samples=samples, hand_out=None, had_company=False)
            lot.job.lots.append(part)
            self._route(lot.job).add(part)

    def _bind(self, now: float) -> Iterator[Decision]:
        """Hand out work, last stage first, because that makes room for the stage before it.

        Each queue is served strictly in order. Letting small samples pass a large one that fits
        nowhere yet would keep the workers from ever emptying enough for it.
        """
        for stage, pools in self._stirred.items():
            for pool in pools:
                roster = pool.roster
                while roster.has_room and (found := pool.next_lot(now)):
                    route, lot = found
                    free = lot.adapters and roster.holders(lot.adapters, lot.size)
                    free = free or roster.free_slots(lot.size)
                    outlook = partial(self._outlook, pool, lot)
                    if (index := pool.policy.select_with_capacity(free, outlook)) is None:
                        break
                    # One that got its turn through age must not be displaced by those it passed.
                    lot.standing = self._claim(lot, route.queues[stage].top_priority, now)
                    lot.saved_at = now
                    self._stir(route).remove(lot, served=True)
                    yield self._hand_out(route, lot, m.WorkerId(stage, index, pool.id.name), now)

    def _claim(self, lot: Lot, priority: int, running_at: float | None = None) -> float:
        shortest = self._order is Order.SHORTEST
        return lot.claim(priority) + (lot.shortness(running_at) if shortest else 0)

    def _outlook(self, pool: Pool, lot: Lot, index: int) -> Outlook:
        slots = pool.roster.slots[index]
        there = [self._running[attempt] for attempt in slots.taken]
        joined = sum(other.work for other in there if lot.batches_with(other))
        return Outlook(lot.work, joined, sum(t.work for t in there) - joined, slots.pace.speed)

    def _hand_out(self, route: Route, lot: Lot, worker: m.WorkerId, now: float) -> m.HandOut:
        attempt, job = next(self._serial), lot.job.submitted.job
        shortest = self._order is Order.SHORTEST
        rank = (-lot.standing, route.place(lot).key[0]) if shortest else ()
        lot.hand_out = m.HandOut(attempt, worker, job, lot.samples, lot.past.memory_kills, rank)
        self._holders[attempt] = route
        with self._changing(worker) as slots:
            if not slots.taken:
                slots.pace.wake(now)
            slots.taken[attempt], self._running[attempt] = lot.size, lot
            if lot.adapters:
                slots.adapters |= {lot.adapters}
        for held in slots.taken:
            self._running[held].had_company |= len(slots.taken) > 1
        if worker.stage is Stage.DENOISER:
            route.standings[lot.standing] += 1
        elif worker.stage is Stage.ENCODER:
            route.encoding[lot.priority] += 1
        return lot.hand_out

    def _show(self) -> Iterator[Decision]:
        for pool in self._stirred[Stage.DECODER]:
            for attempt, decoder in pool.previews.bind(pool.id, pool.roster):
                hand_out = self._running[attempt].hand_out
                assert hand_out
                yield m.Preview(hand_out, decoder, next(self._serial))

    def _preempt(self) -> Iterator[Decision]:
        for pool in self._stirred[Stage.DENOISER]:
            for route in pool.queued:
                yield from map(self._pause, self._victims(route, pool))

    def _victims(self, route: Route, pool: Pool) -> list[int]:
        queue, workers = route.queues[Stage.DENOISER], pool.roster.slots.values()
        first = next(queue.upcoming())
        if not route.standings or min(route.standings) >= self._claim(first, queue.top_priority):
            return []
        standings = {
            attempt: self._running[attempt].standing
            for slots in workers
            for attempt, size in slots.taken.items()
            if slots.can_pause and size != 0
        }
        waiting = ((self._claim(t, t.priority), t.size) for t in route.upcoming(Stage.DENOISER))
        return choose_victims(waiting, workers, standings, self._leaving)


def _uncount(counts: Counter[Any], key: object) -> None:
    counts[key] -= 1
    if not counts[key]:
        del counts[key]
