"""The scheduler. Work waits in central queues, and gets a worker only when a slot is free."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import cast

from dispatch import messages as m
from dispatch.dispatcher import PoolDispatcher
from dispatch.messages import Cause, Decision, Ending, PoolId, Stage
from dispatch.policies import LoadEstimate
from dispatch.scheduling.capacity import CapacityIndex
from dispatch.scheduling.health import PING_SECONDS, Health
from dispatch.scheduling.lending import Lending
from dispatch.scheduling.loads import Load, load_of
from dispatch.scheduling.preemption import choose_victims
from dispatch.scheduling.previews import previews_due
from dispatch.scheduling.queues import Order
from dispatch.scheduling.routes import Route, ScheduledPool
from dispatch.scheduling.slots import Slots
from dispatch.scheduling.work_items import MAX_KILLS, MAX_RESTARTS, ScheduledJob, WorkItem


class Scheduler:
    """Owns every job's work items, every attempt, and each worker's slots and health.

    `handle` turns one event into a list of decisions, which the engine carries out. The scheduler
    does no I/O. It runs on the engine's event loop and has no lock.
    """

    def __init__(
        self,
        order: Order = Order.OLDEST,
        stall_timeout: float | None = None,
        ping_seconds: float = PING_SECONDS,
    ) -> None:
        self._order = order
        self._health = Health(stall_timeout, ping_seconds)
        self._routes: dict[str, Route] = {}
        self._pools: dict[PoolId, ScheduledPool] = {}
        self._touched: dict[Stage, dict[ScheduledPool, None]] = {s: {} for s in reversed(Stage)}
        """The pools that the current event has touched.

        No other pool can have anything new to do.
        """
        self._jobs: dict[m.JobId, ScheduledJob] = {}
        self._running: dict[int, WorkItem] = {}
        self._holders: dict[int, Route] = {}
        """The route of each attempt.

        It is kept here because an aborted attempt can outlive its model.
        """
        self._leaving: set[int] = set()
        """Attempts that were told to abort or pause."""
        self._serial = itertools.count(1)
        self._now = 0.0

    def add_model(self, model: str, pools: Sequence[PoolId], dispatcher: PoolDispatcher) -> None:
        """Route a model's jobs through these pools. A pool that is in use keeps its policy."""
        own = {name.stage: self._pools.setdefault(name, ScheduledPool(name)) for name in pools}
        route = self._routes[model] = Route(model, own, dispatcher, self._order)
        for stage, pool in own.items():
            if other := next(iter(pool.routes.values()), None):
                dispatcher.share(stage, other.dispatcher)
            pool.routes[model] = route

    def remove_model(self, model: str) -> None:
        """Remove a model. All of its jobs must have ended."""
        for pool in self._routes.pop(model).pools.values():
            del pool.routes[model]
            self._forget_if_unused(pool)

    def serving(self, model: str = "") -> bool:
        return self._routes[model].serving

    def loads(self) -> dict[PoolId, Load]:
        return {name: load_of(pool) for name, pool in self._pools.items()}

    def capacity(self, pool: PoolId) -> CapacityIndex:
        return self._pools[pool].capacity

    def active(self, worker: m.WorkerId) -> int:
        return len(slots.taken) if (slots := self.slots(worker)) else 0

    def hand_out(self, attempt: int) -> m.HandOut | None:
        return item.hand_out if (item := self._running.get(attempt)) else None

    def wanted(self, attempt: int) -> m.HandOut | None:
        """Like `hand_out`, but None once the attempt's job has ended."""
        item = self._running.get(attempt)
        return item.hand_out if item and not item.job.ended else None

    def state(self, worker: m.WorkerId) -> str:
        if not (slots := self.slots(worker)):
            return "starting"
        return "suspect" if slots.suspect else "draining" if slots.draining else "ready"

    def handle(self, event: m.Event, now: float) -> list[Decision]:
        self._now = now
        decisions = [*self._absorb(event), *self._announce(), *self._bind()]
        decisions += [*self._preempt(), *self._lend(), *self._show()]
        for pools in self._touched.values():
            pools.clear()
        return decisions

    def _touch(self, route: Route) -> Route:
        """Age the route's queues, and mark its pools to be checked for work after this event."""
        route.age(self._now)
        for stage, pool in route.pools.items():
            self._touched[stage][pool] = None
        return route

    def _route(self, job: ScheduledJob) -> Route:
        """Touch and return the job's route. An ended job may no longer have one."""
        return self._touch(self._routes[job.submitted.model])

    def _absorb(self, event: m.Event) -> Iterator[Decision]:
        """Apply the event.

        If its job, worker or attempt has already ended, it is dropped as late.
        """
        match event:
            case m.Submitted(job_id, samples):
                since = self._now if event.since is None else event.since
                job = self._jobs[job_id] = ScheduledJob(event, since, next(self._serial))
                route = self._route(job)
                route.jobs[job] = None
                for stage, pool in route.pools.items():
                    pool.offered += job.work_in(stage) * (1 if stage is Stage.ENCODER else samples)
                # Without an encoder to tell its size, a job is taken to be like the last such one.
                guess = route.tokens.get(event.pixels) if Stage.ENCODER not in route.pools else None
                self._enqueue(WorkItem(job, tuple(range(samples)), route.stages[0], guess))
            case m.Cancelled(job_id):
                if job_id in self._jobs:
                    yield from self._end(self._jobs[job_id], Ending.CANCELLED)
            case m.Tick():
                yield from self._tick()
            case m.WorkerStarted(worker):
                self._health.watch(worker)
            case m.WorkerReady():
                self._add_worker(event)
            case m.Previewed(worker):
                if worker.pool in self._pools:
                    self._pool(worker).previews.drawing.discard(worker)
            case m.WorkerLost() | m.Drain() | m.Heartbeat() if event.worker not in self._health:
                pass
            case m.Shared() | m.TeamFailed():
                self._hear_of_team(event)
            case m.WorkerLost():
                yield from self._retire(event)
            case m.Drain(worker):
                yield from self._drain(worker)
            case m.Heartbeat():
                yield from self._on_heartbeat(event)
            case _ if item := self._running.get(event.attempt):
                yield from self._follow(item, event)

    # Workers

    def slots(self, worker: m.WorkerId) -> Slots | None:
        """Return the worker's slots, or None until the worker is ready."""
        pool = self._pools.get(worker.pool)
        return pool.capacity.slots.get(worker.index) if pool else None

    def _pool(self, worker: m.WorkerId) -> ScheduledPool:
        """Return the worker's pool, and mark it as touched because the caller will change it.

        A change to the denoisers also changes their models' look-ahead, so it touches their routes.
        """
        pool = self._pools[worker.pool]
        self._touched[worker.stage][pool] = None
        for route in pool.routes.values() if worker.stage is Stage.DENOISER else ():
            self._touch(route)
        return pool

    def _add_worker(self, ready: m.WorkerReady) -> None:
        self._health.watch(ready.worker, ready_at=self._now)
        pool, ability = self._pool(ready.worker), (ready.can_pause, ready.degrees, ready.node)
        pool.capacity.add(ready.worker.index, Slots(ready.slots, ready.batch_tokens, *ability))
        if ready.degrees[1] > 1 and not pool.lending:
            pool.lending = Lending(pool.id, pool.capacity)

    def _hear_of_team(self, event: m.Shared | m.TeamFailed) -> None:
        if self.slots(event.worker) and (lending := self._pool(event.worker).lending):
            if isinstance(event, m.Shared):
                lending.gains.note(event, self._now)
            else:
                lending.note_failure(event.worker.index)

    def _forget_if_unused(self, pool: ScheduledPool) -> None:
        if not pool.routes and not pool.capacity.slots:
            del self._pools[pool.id]

    def _changing(self, worker: m.WorkerId) -> AbstractContextManager[Slots]:
        return self._pool(worker).capacity.changing(worker.index)

    def _tick(self) -> Iterator[Decision]:
        for finding in self._health.tick(self._now):
            if isinstance(finding, m.WorkerLost):
                yield from self._retire(finding)
                continue
            if isinstance(finding, m.Suspect):
                with self._changing(finding.worker) as slots:
                    slots.suspect = True
            yield finding

    def _on_heartbeat(self, heartbeat: m.Heartbeat) -> Iterator[Decision]:
        self._health.hear(heartbeat.worker)
        pixels = 0
        if self.slots(heartbeat.worker):
            with self._changing(heartbeat.worker) as slots:
                slots.suspect, slots.adapters = False, heartbeat.adapters
                slots.batch_tokens = heartbeat.batch_tokens or slots.batch_tokens
            if lending := self._pool(heartbeat.worker).lending:
                lending.note_heartbeat(heartbeat.worker.index)
            pixels = max((self._running[a].job.submitted.pixels for a in slots.taken), default=0)
        if stall := self._health.stall(heartbeat, pixels):
            yield from self._retire(stall)

    def _drain(self, worker: m.WorkerId) -> Iterator[Decision]:
        slots = self.slots(worker)
        if not slots or not slots.taken:
            yield from self._retire(m.WorkerLost(worker, Cause.DRAINED))
            return
        with self._changing(worker):
            slots.draining = True
        if slots.can_pause:
            yield from map(self._pause, sorted(slots.taken.keys() - self._leaving))

    def _retire(self, loss: m.WorkerLost) -> Iterator[Decision]:
        slots = self.slots(loss.worker)
        held = [self._release(attempt) for attempt in list(slots.taken if slots else ())]
        if slots:
            pool = self._pool(loss.worker)
            pool.capacity.remove(loss.worker.index)
            if pool.lending:
                pool.lending.forget(loss.worker.index)
            self._forget_if_unused(pool)
        yield self._health.retire(loss, self._now)
        for item, hand_out in held:
            if item.job.ended:
                continue
            item.note_death(loss.cause)
            if item.failures.kills >= MAX_KILLS:
                yield from self._end(item.job, Ending.KEPT_KILLING_WORKERS, loss)
            else:
                yield m.Supersede(hand_out, str(loss))
                self._enqueue(replace(item, rescued=True))

    def _announce(self) -> Iterator[Decision]:
        """Report each model that has started or stopped being able to serve."""
        touched = (pool for pools in self._touched.values() for pool in pools)
        for pool in (pool for pool in touched if pool.open != bool(pool.capacity.open)):
            pool.open = not pool.open
            for route in pool.routes.values():
                if all(other.capacity.open for other in route.pools.values()) != route.serving:
                    route.serving = not route.serving
                    yield m.Serving(route.serving, route.model)

    # Samples

    def _follow(self, item: WorkItem, event: m.Stepped | m.Saved | m.Outcome) -> Iterator[Decision]:
        """Apply a worker's report about a running attempt. Any report shows that it is alive."""
        assert item.hand_out
        worker = item.hand_out.worker
        slots = self._pool(worker).capacity.slots[worker.index]
        self._health.hear(worker)
        if slots.suspect:
            with self._changing(worker):
                slots.suspect = False
        if isinstance(event, m.Stepped):
            yield from self._step(item, slots, event)
        elif isinstance(event, m.Saved):
            if not item.job.ended and item.saved_at is None:
                item.note_cursor(event, self._now)
                yield m.Keep(item.hand_out)
        else:
            item.rescued |= slots.draining and isinstance(event, m.Paused)
            slots.throughput.credit(item.work * isinstance(event, m.Finished), self._now)
            yield from self._take_back(event)
            if slots.draining:
                yield from self._drain(worker)

    def _step(self, item: WorkItem, slots: Slots, event: m.Stepped) -> Iterator[Decision]:
        assert item.hand_out
        item.tokens, item.step, before = event.tokens, event.step, item.work
        item.share_left = 1 - event.step / max(event.steps, event.step)
        slots.throughput.credit(max(before - item.work, 0), self._now)
        # A sample on its last step counts as no tokens, so that the next one is sent in time.
        ending = event.steps - event.step in (0, 1)
        with self._changing(item.hand_out.worker):
            slots.taken[event.attempt] = 0 if ending and not item.isolated else item.size
        yield from self._start(item.job)
        due = previews_due(event.step, event.steps, item.job.submitted.previews)
        if due > item.previews and not item.job.ended:
            item.previews = due
            if decoders := self._route(item.job).pools.get(Stage.DECODER):
                decoders.previews.waiting[event.attempt] = None
        worth_saving = slots.can_pause and not ending and event.attempt not in self._leaving
        if worth_saving and item.save_is_due(len(slots.taken), self._now):
            item.saved_at = None
            yield m.Save(item.hand_out)

    def _start(self, job: ScheduledJob) -> Iterator[Decision]:
        if not job.started and not job.ended:
            job.started = True
            yield m.Start(job.submitted.job)

    def _take_back(self, event: m.Outcome) -> Iterator[Decision]:
        """End an attempt, and pass its samples on, queue them again or end their job."""
        item, hand_out = self._release(event.attempt)
        job = item.job
        if job.ended:
            return
        match event:
            case m.Finished() | m.Paused():
                if item.stage is Stage.DENOISER:
                    yield from self._start(job)
                yield m.Accept(hand_out)
                if isinstance(event, m.Paused):
                    self._enqueue(item)
                else:
                    self._health.credit(hand_out.worker, job.submitted.pixels)
                    yield from self._pass_on(item, event.tokens)
            case m.OutOfMemory(shared=shared) if item.may_fit_next_time(shared):
                item.failures.crowded_out = True
                yield m.Supersede(hand_out, f"{hand_out.worker} ran out of memory")
                self._enqueue(replace(item, rescued=True))
            case m.TensorsLost() if job.restarts[item.samples[0]] < MAX_RESTARTS:
                job.restarts[item.samples[0]] += 1
                yield m.Supersede(hand_out, "its tensors were lost", from_seed=True)
                first = self._route(job).stages[0]
                self._enqueue(WorkItem(job, item.samples, first, item.tokens, rescued=True))
            case m.TensorsLost():
                yield from self._end(job, Ending.KEPT_LOSING_TENSORS)
            case _:
                yield from self._end(job, Ending.FAILED)

    def _pass_on(self, item: WorkItem, tokens: int | None) -> Iterator[Decision]:
        job, stages = item.job, self._route(item.job).stages
        if tokens and item.stage is Stage.DENOISER:
            self._route(job).note_tokens(job.submitted.pixels, tokens)
        if later := stages[stages.index(item.stage) + 1 :]:
            self._enqueue(WorkItem(job, item.samples, later[0], tokens, item.rescued))
        elif not job.items:
            yield from self._end(job, Ending.SUCCEEDED)

    def _end(
        self, job: ScheduledJob, ending: Ending, loss: m.WorkerLost | None = None
    ) -> Iterator[Decision]:
        job.ended, route = True, self._route(job)
        del self._jobs[job.submitted.job], route.jobs[job]
        for item in job.items:
            if item.hand_out:
                self._leaving.add(item.hand_out.attempt)
                route.drop_preview(item.hand_out.attempt)
                yield m.Abort(item.hand_out)
            else:
                route.remove(item)
        job.items.clear()
        yield m.End(job.submitted.job, ending, loss)

    def _hand_out_of(self, attempt: int) -> m.HandOut:
        return cast(m.HandOut, self._running[attempt].hand_out)

    def _pause(self, attempt: int) -> m.Pause:
        self._leaving.add(attempt)
        return m.Pause(self._hand_out_of(attempt))

    def _release(self, attempt: int) -> tuple[WorkItem, m.HandOut]:
        item, route = self._running.pop(attempt), self._touch(self._holders.pop(attempt))
        assert item.hand_out
        with self._changing(item.hand_out.worker) as slots:
            del slots.taken[attempt]
        route.dispatcher.policy(item.stage).record_completion(item.hand_out.worker.index)
        route.pools[item.stage].used_at = self._now
        self._leaving.discard(attempt)
        route.drop_preview(attempt)
        route.count_running(item, -1)
        if not item.job.ended:
            item.job.items.remove(item)
        return item, item.hand_out

    # Queues

    def _enqueue(self, item: WorkItem) -> None:
        """Queue the samples singly, or as one item for an encoder, whose result they share."""
        groups = [item.samples] if item.stage is Stage.ENCODER else [(i,) for i in item.samples]
        for samples in groups:
            part = replace(item, samples=samples, hand_out=None, had_company=False)
            item.job.items.append(part)
            self._route(item.job).add(part)

    def _bind(self) -> Iterator[Decision]:
        """Hand out work, last stage first, because that makes room for the stage before it.

        Each queue is served strictly in order. Letting small samples pass a large one that fits
        nowhere yet would keep the workers from ever emptying enough for it.
        """
        for stage, pools in self._touched.items():
            for pool in pools:
                capacity = pool.capacity
                pool.arrange_teams(self._running, self._now)
                while capacity.has_room and (found := pool.next_item(self._now)):
                    route, item = found
                    free = item.adapters and capacity.holders(item.adapters, item.size)
                    free = free or capacity.free_slots(item.size)
                    estimate = partial(self._estimate_load, pool, item)
                    if (index := route.dispatcher.route(stage, free, estimate)) is None:
                        break
                    # An item that got its turn by aging must not be displaced by the items that it
                    # passed.
                    top_priority = route.queues[stage].top_priority
                    item.effective_priority = self._claim(item, top_priority, self._now)
                    item.saved_at = self._now
                    self._touch(route).remove(item, served=True)
                    yield self._hand_out(route, item, m.WorkerId(stage, index, pool.id.name))
                    pool.arrange_teams(self._running, self._now)

    def _claim(self, item: WorkItem, priority: int, running_at: float | None = None) -> float:
        shortest = self._order is Order.SHORTEST
        return item.claim(priority) + (item.shortness(running_at) if shortest else 0)

    def _estimate_load(self, pool: ScheduledPool, item: WorkItem, index: int) -> LoadEstimate:
        slots = pool.capacity.slots[index]
        there = [self._running[attempt] for attempt in slots.taken]
        joined = sum(other.work for other in there if item.batches_with(other))
        rest = sum(other.work for other in there) - joined
        return LoadEstimate(item.work, joined, rest, slots.throughput.speed)

    def _hand_out(self, route: Route, item: WorkItem, worker: m.WorkerId) -> m.HandOut:
        attempt, job, kills = next(self._serial), item.job.submitted.job, item.failures.memory_kills
        shortest = self._order is Order.SHORTEST
        pass_order = (-item.effective_priority, route.place(item).key[0]) if shortest else ()
        item.hand_out = m.HandOut(attempt, worker, job, item.samples, kills, pass_order)
        self._holders[attempt] = route
        with self._changing(worker) as slots:
            if not slots.taken:
                slots.throughput.wake(self._now)
            slots.taken[attempt], self._running[attempt] = item.size, item
            if item.adapters:
                slots.adapters |= {item.adapters}
        for held in slots.taken:
            self._running[held].had_company |= len(slots.taken) > 1
        route.count_running(item, 1)
        return item.hand_out

    def _lend(self) -> Iterator[Decision]:
        for pool in (pool for pools in self._touched.values() for pool in pools):
            if lending := pool.lending:
                yield from map(self._pause, sorted(set(lending.wanted_back) - self._leaving))
                yield from lending.changes()

    def _show(self) -> Iterator[Decision]:
        for pool in self._touched[Stage.DECODER]:
            for attempt, decoder in pool.previews.bind(pool.id, pool.capacity):
                yield m.Preview(self._hand_out_of(attempt), decoder, next(self._serial))

    def _preempt(self) -> Iterator[Decision]:
        for pool in self._touched[Stage.DENOISER]:
            for route in pool.queued:
                yield from map(self._pause, self._victims(route, pool))

    def _victims(self, route: Route, pool: ScheduledPool) -> list[int]:
        queue, workers = route.queues[Stage.DENOISER], pool.capacity.slots.values()
        first, running = next(queue.upcoming()), route.running[Stage.DENOISER]
        if not running or min(running) >= self._claim(first, queue.top_priority):
            return []
        claims = {
            attempt: self._running[attempt].effective_priority
            for slots in workers
            for attempt, size in slots.taken.items()
            if slots.can_pause and size != 0
        }
        waiting = ((self._claim(t, t.priority), t.size) for t in route.upcoming(Stage.DENOISER))
        return choose_victims(waiting, workers, claims, self._leaving)
