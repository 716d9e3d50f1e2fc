"""The scheduler: one central queue per stage, bound late to free slots."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any

from dispatch import messages as m
from dispatch.dispatcher import PoolDispatcher
from dispatch.health import Health
from dispatch.messages import Cause, Decision, Ending, Stage
from dispatch.policies import Outlook
from dispatch.preemption import choose_victims
from dispatch.previews import Previews, previews_due
from dispatch.queues import FairQueue, Order, Place
from dispatch.roster import Roster
from dispatch.slots import Slots
from dispatch.tasks import MAX_KILLS, MAX_RESTARTS, Job, Task

OVERTAKING_LOOK_AHEADS = 4


class Scheduler:
    """Turns events into decisions, and does nothing else.

    `route` lists the stages that have a pool of their own; the denoisers do the rest.
    """

    def __init__(
        self,
        dispatcher: PoolDispatcher,
        route: Sequence[Stage] = tuple(Stage),
        order: Order = Order.OLDEST,
        stall_timeout: float | None = None,
    ) -> None:
        self.serving = False
        self._dispatcher = dispatcher
        self._route = tuple(route)
        self._order = order
        self._health = Health(stall_timeout)
        self._queues: dict[Stage, FairQueue[Task]] = {stage: FairQueue() for stage in Stage}
        self._pools = {stage: Roster() for stage in Stage}
        self._jobs: dict[m.JobId, Job] = {}
        self._running: dict[int, Task] = {}
        self._leaving: set[int] = set()
        """Attempts that were told to abort or pause."""
        self._standings: Counter[float] = Counter()
        """How many samples on the denoisers have each standing."""
        self._encoding: Counter[int] = Counter()
        """How many jobs on the encoders have each priority."""
        self._previews = Previews()
        self._serial = itertools.count(1)

    def active(self, worker: m.WorkerId) -> int:
        return len(slots.taken) if (slots := self._slots(worker)) else 0

    def hand_out(self, attempt: int) -> m.HandOut | None:
        return task.hand_out if (task := self._running.get(attempt)) else None

    def state(self, worker: m.WorkerId) -> str:
        if not (slots := self._slots(worker)):
            return "starting"
        return "suspect" if slots.suspect else "draining" if slots.draining else "ready"

    def handle(self, event: m.Event, now: float) -> list[Decision]:
        for queue in self._queues.values():
            queue.age(now)
        decisions = [*self._absorb(event, now), *self._announce(), *self._bind(now)]
        return [*decisions, *self._preempt(), *self._show()]

    def _absorb(self, event: m.Event, now: float) -> Iterator[Decision]:
        """An event about a job, worker or attempt that is over is late, and is dropped."""
        match event:
            case m.Submitted(job_id, samples):
                job = self._jobs[job_id] = Job(event, now, next(self._serial), samples)
                self._enqueue(Task(job, tuple(range(samples)), self._route[0]))
            case m.Cancelled(job_id):
                if job_id in self._jobs:
                    yield from self._end(self._jobs[job_id], Ending.CANCELLED)
            case m.Tick():
                yield from self._tick(now)
            case m.WorkerStarted(worker):
                self._health.watch(worker)
            case m.WorkerReady(worker, slots, batch_tokens, can_pause):
                self._health.watch(worker, ready_at=now)
                pool, policy = self._pools[worker.stage], self._dispatcher.policy(worker.stage)
                pool.add(worker.index, Slots(slots, batch_tokens, can_pause))
                policy.resize(max(policy.num_instances, worker.index + 1))
            case m.Previewed(worker):
                self._previews.drawing.discard(worker)
            case m.WorkerLost() | m.Drain() | m.Pulse() if event.worker not in self._health:
                pass
            case m.WorkerLost():
                yield from self._retire(event, now)
            case m.Drain(worker):
                yield from self._drain(worker, now)
            case m.Pulse():
                yield from self._take_pulse(event, now)
            case _ if task := self._running.get(event.attempt):
                yield from self._follow(task, event, now)

    # Workers

    def _slots(self, worker: m.WorkerId) -> Slots | None:
        return self._pools[worker.stage].slots.get(worker.index)

    def _changing(self, worker: m.WorkerId) -> AbstractContextManager[Slots]:
        return self._pools[worker.stage].changing(worker.index)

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
        self._pools[loss.worker.stage].remove(loss.worker.index)
        yield self._health.retire(loss, now)
        for task, hand_out in held:
            if task.job.ended:
                continue
            task.note_death(loss.cause)
            if task.past.kills >= MAX_KILLS:
                yield from self._end(task.job, Ending.KEPT_KILLING_WORKERS, loss)
            else:
                yield m.Supersede(hand_out, str(loss))
                self._enqueue(replace(task, rescued=True))

    def _announce(self) -> Iterator[Decision]:
        if all(self._pools[stage].open for stage in self._route) != self.serving:
            self.serving = not self.serving
            yield m.Serving(self.serving)

    # Samples

    def _follow(
        self, task: Task, event: m.Stepped | m.Saved | m.Outcome, now: float
    ) -> Iterator[Decision]:
        assert task.hand_out
        worker = task.hand_out.worker
        slots = self._pools[worker.stage].slots[worker.index]
        self._health.hear(worker)
        if slots.suspect:
            with self._changing(worker):
                slots.suspect = False
        if isinstance(event, m.Stepped):
            yield from self._step(task, slots, event, now)
        elif isinstance(event, m.Saved):
            if not task.job.ended and task.saved_at is None:
                task.note_cursor(event, now)
                yield m.Keep(task.hand_out)
        else:
            task.rescued |= slots.draining and isinstance(event, m.Paused)
            slots.pace.credit(task.work * isinstance(event, m.Finished), now)
            yield from self._take_back(event)
            if slots.draining:
                yield from self._drain(worker, now)

    def _step(self, task: Task, slots: Slots, event: m.Stepped, now: float) -> Iterator[Decision]:
        assert task.hand_out
        task.tokens, task.step, before = event.tokens, event.step, task.work
        task.share_left = 1 - event.step / max(event.steps, event.step)
        slots.pace.credit(max(before - task.work, 0), now)
        # A sample on its last step weighs nothing, so that its successor is already on the way.
        ending = event.steps - event.step in (0, 1)
        with self._changing(task.hand_out.worker):
            slots.taken[event.attempt] = 0 if ending and not task.isolated else task.size
        yield from self._start(task.job)
        due = previews_due(event.step, event.steps, task.job.submitted.previews)
        if due > task.previews and not task.job.ended:
            task.previews, self._previews.waiting[event.attempt] = due, None
        worth_saving = slots.can_pause and not ending and event.attempt not in self._leaving
        if worth_saving and task.save_is_due(len(slots.taken), now):
            task.saved_at = None
            yield m.Save(task.hand_out)

    def _start(self, job: Job) -> Iterator[Decision]:
        if not job.started and not job.ended:
            job.started = True
            yield m.Start(job.submitted.job)

    def _take_back(self, event: m.Outcome) -> Iterator[Decision]:
        task, hand_out = self._release(event.attempt)
        job = task.job
        if job.ended:
            return
        match event:
            case m.Finished() | m.Paused():
                if task.stage is Stage.DENOISER:
                    yield from self._start(job)
                yield m.Accept(hand_out)
                if isinstance(event, m.Paused):
                    self._enqueue(task)
                else:
                    self._health.credit(hand_out.worker, job.submitted.pixels)
                    yield from self._pass_on(task, event.tokens)
            case m.OutOfMemory() if task.had_company:
                task.past.crowded_out = True
                yield m.Supersede(hand_out, f"{hand_out.worker} ran out of memory")
                self._enqueue(replace(task, rescued=True))
            case m.TensorsLost() if job.restarts[task.samples[0]] < MAX_RESTARTS:
                job.restarts[task.samples[0]] += 1
                yield m.Supersede(hand_out, "its tensors were lost", from_seed=True)
                self._enqueue(Task(job, task.samples, self._route[0], task.tokens, rescued=True))
            case m.TensorsLost():
                yield from self._end(job, Ending.KEPT_LOSING_TENSORS)
            case _:
                yield from self._end(job, Ending.FAILED)

    def _pass_on(self, task: Task, tokens: int | None) -> Iterator[Decision]:
        job = task.job
        if later := self._route[self._route.index(task.stage) + 1 :]:
            self._enqueue(Task(job, task.samples, later[0], tokens, task.rescued))
        else:
            job.unfinished -= 1
            if not job.unfinished:
                yield from self._end(job, Ending.SUCCEEDED)

    def _end(
        self, job: Job, ending: Ending, loss: m.WorkerLost | None = None
    ) -> Iterator[Decision]:
        job.ended = True
        del self._jobs[job.submitted.job]
        for task in job.tasks:
            if task.hand_out:
                self._leaving.add(task.hand_out.attempt)
                self._previews.waiting.pop(task.hand_out.attempt, None)
                yield m.Abort(task.hand_out)
            else:
                self._queues[task.stage].remove(self._place(task))
        job.tasks.clear()
        yield m.End(job.submitted.job, ending, loss)

    def _pause(self, attempt: int) -> m.Pause:
        hand_out = self._running[attempt].hand_out
        assert hand_out
        self._leaving.add(attempt)
        return m.Pause(hand_out)

    def _release(self, attempt: int) -> tuple[Task, m.HandOut]:
        task = self._running.pop(attempt)
        assert task.hand_out
        with self._changing(task.hand_out.worker) as slots:
            del slots.taken[attempt]
        self._dispatcher.policy(task.stage).record_completion(task.hand_out.worker.index)
        self._leaving.discard(attempt)
        self._previews.waiting.pop(attempt, None)
        if task.stage is Stage.DENOISER:
            _uncount(self._standings, task.standing)
        elif task.stage is Stage.ENCODER:
            _uncount(self._encoding, task.priority)
        if not task.job.ended:
            task.job.tasks.remove(task)
        return task, task.hand_out

    # Queues

    def _enqueue(self, task: Task) -> None:
        """Queue the samples together for an encoder, whose result they share, and else singly."""
        groups = [task.samples] if task.stage is Stage.ENCODER else [(i,) for i in task.samples]
        for samples in groups:
            part = replace(task, samples=samples, hand_out=None, had_company=False)
            task.job.tasks.append(part)
            self._queues[task.stage].add(self._place(part), part)

    def _place(self, task: Task) -> Place:
        job = task.job
        key = self._order.key(job.time, job.submitted.work * task.share_left)
        tenant = None if task.rescued else job.submitted.job.tenant
        return Place(task.priority, tenant, (key, job.serial, task.samples[0]))

    def _bind(self, now: float) -> Iterator[Decision]:
        """Hand out work, last stage first, because that makes room for the stage before it.

        Each queue is served strictly in order. Letting small samples pass a large one that fits
        nowhere yet would keep the workers from ever emptying enough for it.
        """
        for stage in reversed(self._route):
            queue, pool = self._queues[stage], self._pools[stage]
            policy = self._dispatcher.policy(stage)
            while queue and pool.has_room and (task := next(self._upcoming(stage), None)):
                free = task.adapters and pool.holders(task.adapters, task.size)
                free = free or pool.free_slots(task.size)
                index = policy.select_with_capacity(free, partial(self._outlook, task))
                if index is None:
                    break
                # A sample that got its turn through age must not be displaced by those it passed.
                task.standing, task.saved_at = self._claim(task, queue.top_priority, now), now
                queue.remove(self._place(task), served=True)
                yield self._hand_out(task, m.WorkerId(stage, index), now)

    def _claim(self, task: Task, priority: int, running_at: float | None = None) -> float:
        shortest = self._order is Order.SHORTEST
        return task.claim(priority) + (task.shortness(running_at) if shortest else 0)

    def _outlook(self, task: Task, index: int) -> Outlook:
        slots = self._pools[task.stage].slots[index]
        there = [self._running[attempt] for attempt in slots.taken]
        joined = sum(other.work for other in there if task.batches_with(other))
        return Outlook(task.work, joined, sum(t.work for t in there) - joined, slots.pace.speed)

    def _hand_out(self, task: Task, worker: m.WorkerId, now: float) -> m.HandOut:
        attempt, job = next(self._serial), task.job.submitted.job
        shortest = self._order is Order.SHORTEST
        rank = (-task.standing, self._place(task).key[0]) if shortest else ()
        task.hand_out = m.HandOut(attempt, worker, job, task.samples, task.past.memory_kills, rank)
        with self._changing(worker) as slots:
            if not slots.taken:
                slots.pace.wake(now)
            slots.taken[attempt], self._running[attempt] = task.size, task
            if task.adapters:
                slots.adapters |= {task.adapters}
        for held in slots.taken:
            self._running[held].had_company |= len(slots.taken) > 1
        if worker.stage is Stage.DENOISER:
            self._standings[task.standing] += 1
        elif worker.stage is Stage.ENCODER:
            self._encoding[task.priority] += 1
        return task.hand_out

    def _upcoming(self, stage: Stage) -> Iterator[Task]:
        """A stage is held back once enough of its results wait to fill every denoiser slot."""
        queue = self._queues[stage]
        if stage is self._route[-1] or not queue:
            return queue.upcoming()
        look_ahead = max(1, self._pools[Stage.DENOISER].total)
        if stage is Stage.DENOISER:
            return queue.upcoming(lambda _: len(self._queues[Stage.DECODER]) < look_ahead)
        # Each priority has a look-ahead of its own, as only an encoded sample can displace another.
        encoded, encoding = self._queues[Stage.DENOISER], self._encoding
        if self._order is Order.SHORTEST:
            # What would pass those that are encoded is not to wait here until they have left.
            first, most = next(queue.upcoming()), OVERTAKING_LOOK_AHEADS * look_ahead
            if encoded.count(first.priority) < most and encoded.would_lead(self._place(first)):
                return iter([first])
        return queue.upcoming(lambda level: encoded.count(level) + encoding[level] < look_ahead)

    def _show(self) -> Iterator[Decision]:
        for attempt, decoder in self._previews.bind(self._pools[Stage.DECODER]):
            hand_out = self._running[attempt].hand_out
            assert hand_out
            yield m.Preview(hand_out, decoder, next(self._serial))

    def _preempt(self) -> Iterator[Decision]:
        queue, workers = self._queues[Stage.DENOISER], self._pools[Stage.DENOISER].slots.values()
        first = next(queue.upcoming(), None)
        if not first or not self._standings:
            return
        if min(self._standings) >= self._claim(first, queue.top_priority):
            return
        standings = {
            attempt: self._running[attempt].standing
            for slots in workers
            for attempt, size in slots.taken.items()
            if slots.can_pause and size != 0
        }
        waiting = ((self._claim(t, t.priority), t.size) for t in self._upcoming(Stage.DENOISER))
        yield from map(self._pause, choose_victims(waiting, workers, standings, self._leaving))


def _uncount(counts: Counter[Any], key: object) -> None:
    counts[key] -= 1
    if not counts[key]:
        del counts[key]
