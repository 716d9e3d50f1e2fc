"""The scheduler: one central queue per stage, bound late to free slots."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from dispatch import messages as m
from dispatch.dispatcher import PoolDispatcher
from dispatch.messages import Decision, Ending, Stage
from dispatch.preemption import choose_victims
from dispatch.queues import FairQueue, Order, Place
from dispatch.slots import Slots

MAX_LOSSES = 3
"""A sample fails once this many workers have died while holding it."""


@dataclass(eq=False)
class _Job:
    submitted: m.Submitted
    time: float
    serial: int
    unfinished: int
    started: bool = False
    ended: bool = False
    tasks: list["_Task"] = field(default_factory=list)


@dataclass(eq=False)
class _Task:
    """Samples of one job, waiting for a stage or running in it."""

    job: _Job
    samples: tuple[int, ...]
    stage: Stage
    tokens: int | None = None
    share_left: float = 1.0
    losses: int = 0
    hand_out: m.HandOut | None = None
    standing: int = 0
    """While it runs, the priority that another must beat to displace it."""

    @property
    def priority(self) -> int:
        return self.job.submitted.priority


class Scheduler:
    """Turns events into decisions, and does nothing else.

    `route` lists the stages that have a pool of their own; the denoisers do the rest.
    """

    def __init__(
        self,
        dispatcher: PoolDispatcher,
        route: Sequence[Stage] = tuple(Stage),
        order: Order = Order.OLDEST,
    ) -> None:
        self._dispatcher = dispatcher
        self._route = tuple(route)
        self._order = order
        self._queues: dict[Stage, FairQueue[_Task]] = {stage: FairQueue() for stage in Stage}
        self._pools: dict[Stage, dict[int, Slots]] = {stage: {} for stage in Stage}
        self._jobs: dict[m.JobId, _Job] = {}
        self._running: dict[int, _Task] = {}
        self._leaving: set[int] = set()
        """Attempts that were told to abort or pause."""
        self._standings: Counter[int] = Counter()
        """How many samples on the denoisers have each standing."""
        self._serial = itertools.count(1)

    def active(self, worker: m.WorkerId) -> int:
        slots = self._pools[worker.stage].get(worker.index)
        return len(slots.taken) if slots else 0

    def handle(self, event: m.Event, now: float) -> list[Decision]:
        for queue in self._queues.values():
            queue.age(now)
        return [*self._absorb(event, now), *self._bind(), *self._preempt()]

    def _absorb(self, event: m.Event, now: float) -> Iterator[Decision]:
        match event:
            case m.Submitted(job_id, samples):
                job = self._jobs[job_id] = _Job(event, now, next(self._serial), samples)
                self._enqueue(_Task(job, tuple(range(samples)), self._route[0]))
            case m.Cancelled(job_id) if job_id in self._jobs:
                yield from self._end(self._jobs[job_id], Ending.CANCELLED)
            case m.WorkerReady(worker, slots, batch_tokens, can_pause):
                yield from self._lose(worker)
                self._pools[worker.stage][worker.index] = Slots(slots, batch_tokens, can_pause)
                policy = self._dispatcher.policy(worker.stage)
                policy.resize(max(policy.num_instances, worker.index + 1))
            case m.WorkerLost(worker):
                yield from self._lose(worker)
            case m.Stepped(attempt) if attempt in self._running:
                yield from self._step(event)
            case m.Finished(attempt) | m.Paused(attempt) | m.Failed(attempt):
                if attempt in self._running:
                    yield from self._take_back(event)

    def _step(self, event: m.Stepped) -> Iterator[Decision]:
        task = self._running[event.attempt]
        assert task.hand_out
        task.tokens, task.share_left = event.tokens, 1 - event.step / max(event.steps, event.step)
        # A sample on its last step weighs nothing, so that its successor is already on the way.
        slots = self._pools[task.stage][task.hand_out.worker.index]
        slots.taken[event.attempt] = 0 if event.steps - event.step in (0, 1) else event.tokens
        yield from self._start(task.job)

    def _start(self, job: _Job) -> Iterator[Decision]:
        if not job.started and not job.ended:
            job.started = True
            yield m.Start(job.submitted.job)

    def _take_back(self, event: m.Finished | m.Paused | m.Failed) -> Iterator[Decision]:
        task, hand_out = self._release(event.attempt)
        job = task.job
        if job.ended:
            return
        if isinstance(event, m.Failed):
            yield from self._end(job, Ending.FAILED)
            return
        if task.stage is Stage.DENOISER:
            yield from self._start(job)
        yield m.Accept(hand_out)
        if isinstance(event, m.Paused):
            self._enqueue(task)
        elif later := self._route[self._route.index(task.stage) + 1 :]:
            self._enqueue(_Task(job, task.samples, later[0], event.tokens))
        else:
            job.unfinished -= 1
            if not job.unfinished:
                yield from self._end(job, Ending.SUCCEEDED)

    def _lose(self, worker: m.WorkerId) -> Iterator[Decision]:
        slots = self._pools[worker.stage].get(worker.index)
        if slots is None:
            return
        tasks = [self._release(attempt)[0] for attempt in list(slots.taken)]
        del self._pools[worker.stage][worker.index]
        for task in (task for task in tasks if not task.job.ended):
            task.losses += 1
            if task.losses < MAX_LOSSES:
                self._enqueue(task)
            else:
                yield from self._end(task.job, Ending.KEPT_KILLING_WORKERS)

    def _end(self, job: _Job, ending: Ending) -> Iterator[Decision]:
        job.ended = True
        del self._jobs[job.submitted.job]
        for task in job.tasks:
            if task.hand_out:
                self._leaving.add(task.hand_out.attempt)
                yield m.Abort(task.hand_out)
            else:
                self._queues[task.stage].remove(self._place(task))
        job.tasks.clear()
        yield m.End(job.submitted.job, ending)

    def _enqueue(self, task: _Task) -> None:
        """Queue the samples together for an encoder, whose result they share, and else singly."""
        groups = [task.samples] if task.stage is Stage.ENCODER else [(i,) for i in task.samples]
        for samples in groups:
            part = replace(task, samples=samples, hand_out=None)
            task.job.tasks.append(part)
            self._queues[task.stage].add(self._place(part), part)

    def _place(self, task: _Task) -> Place:
        job = task.job
        key = self._order.key(job.time, job.submitted.work * task.share_left)
        return Place(task.priority, job.submitted.job.tenant, (key, job.serial, task.samples[0]))

    def _release(self, attempt: int) -> tuple[_Task, m.HandOut]:
        task = self._running.pop(attempt)
        assert task.hand_out
        index = task.hand_out.worker.index
        del self._pools[task.stage][index].taken[attempt]
        self._dispatcher.policy(task.stage).record_completion(index)
        self._leaving.discard(attempt)
        if task.stage is Stage.DENOISER:
            self._standings -= Counter([task.standing])
        if not task.job.ended:
            task.job.tasks.remove(task)
        return task, task.hand_out

    def _bind(self) -> Iterator[Decision]:
        """Hand out work, last stage first, because that makes room for the stage before it.

        Each queue is served strictly in order. Letting small samples pass a large one that fits
        nowhere yet would keep the workers from ever emptying enough for it.
        """
        for stage in reversed(self._route):
            queue, pool = self._queues[stage], self._pools[stage]
            policy = self._dispatcher.policy(stage)
            while task := next(self._upcoming(stage), None):
                indices = range(policy.num_instances)
                free = [pool[i].free(task.tokens) if i in pool else 0 for i in indices]
                index = policy.select_with_capacity(free)
                if index is None:
                    break
                # A sample that got its turn through age must not be displaced by those it passed.
                task.standing = queue.top_priority
                queue.remove(self._place(task), served=True)
                attempt, worker = next(self._serial), m.WorkerId(stage, index)
                task.hand_out = m.HandOut(attempt, worker, task.job.submitted.job, task.samples)
                pool[index].taken[attempt] = task.tokens
                self._running[attempt] = task
                if stage is Stage.DENOISER:
                    self._standings[task.standing] += 1
                yield task.hand_out

    def _upcoming(self, stage: Stage) -> Iterator[_Task]:
        """A stage is held back once enough of its results wait to fill every denoiser slot."""
        queue = self._queues[stage]
        if stage is self._route[-1] or not queue:
            return queue.upcoming()
        look_ahead = max(1, sum(slots.total for slots in self._pools[Stage.DENOISER].values()))
        if stage is Stage.DENOISER:
            return queue.upcoming(lambda _: len(self._queues[Stage.DECODER]) < look_ahead)
        # Each priority has a look-ahead of its own, as only an encoded sample can displace another.
        encoders = self._pools[Stage.ENCODER].values()
        encoding = Counter(self._running[a].priority for slots in encoders for a in slots.taken)
        encoded = self._queues[Stage.DENOISER]
        return queue.upcoming(lambda level: encoded.count(level) + encoding[level] < look_ahead)

    def _preempt(self) -> Iterator[Decision]:
        queue, workers = self._queues[Stage.DENOISER], self._pools[Stage.DENOISER].values()
        if not queue or not self._standings or min(self._standings) >= queue.top_priority:
            return
        standings = {
            attempt: self._running[attempt].standing
            for slots in workers
            for attempt, size in slots.taken.items()
            if slots.can_pause and size != 0
        }
        waiting = ((task.priority, task.tokens) for task in self._upcoming(Stage.DENOISER))
        for attempt in choose_victims(waiting, workers, standings, self._leaving):
            hand_out = self._running[attempt].hand_out
            assert hand_out
            self._leaving.add(attempt)
            yield m.Pause(hand_out)
