"""The scheduler: one central queue per stage, bound late to free slots."""

import bisect
import itertools
import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from dispatch.dispatcher import PoolDispatcher
from dispatch.messages import (
    Abort,
    Accept,
    Cancelled,
    Decision,
    End,
    Ending,
    Event,
    Failed,
    Finished,
    HandOut,
    Refuse,
    Stage,
    Start,
    Stepped,
    Submitted,
    WorkerId,
    WorkerLost,
    WorkerReady,
)
from dispatch.slots import Slots

SECONDS_PER_PRIORITY = 60.0
"""A level of priority is worth this much waiting, so an old job overtakes any newcomer in time."""

MAX_LOSSES = 3
"""A sample fails once this many workers have died while holding it."""


@dataclass(eq=False)
class _Job:
    id: str
    rank: tuple[float, int]
    unfinished: int
    tasks: list["_Task"] = field(default_factory=list)


@dataclass(eq=False)
class _Task:
    """Samples of one job, waiting for a stage or running in it."""

    job: _Job
    samples: tuple[int, ...]
    stage: Stage
    tokens: int | None = None
    losses: int = 0
    hand_out: HandOut | None = None


def _order(task: _Task) -> tuple[tuple[float, int], tuple[int, ...]]:
    return task.job.rank, task.samples


class Scheduler:
    """Turns events into decisions, and does nothing else.

    `route` lists the stages that have a pool of their own; the denoisers do the rest.
    """

    def __init__(
        self,
        dispatcher: PoolDispatcher,
        route: Sequence[Stage] = tuple(Stage),
        max_queue: int = 256,
    ) -> None:
        self.max_queue = max_queue
        self._dispatcher = dispatcher
        self._route = tuple(route)
        self._queues: dict[Stage, list[_Task]] = {stage: [] for stage in Stage}
        self._pools: dict[Stage, dict[int, Slots]] = {stage: {} for stage in Stage}
        self._jobs: dict[str, _Job] = {}
        self._unstarted: set[str] = set()
        self._running: dict[int, _Task] = {}
        self._serial = itertools.count(1)
        self._recent_starts: deque[float] = deque(maxlen=32)

    @property
    def waiting(self) -> int:
        """Jobs that have not taken their first step."""
        return len(self._unstarted)

    def active(self, worker: WorkerId) -> int:
        slots = self._pools[worker.stage].get(worker.index)
        return len(slots.taken) if slots else 0

    def handle(self, event: Event, now: float) -> list[Decision]:
        return [*self._absorb(event, now), *self._bind()]

    def _absorb(self, event: Event, now: float) -> Iterator[Decision]:
        match event:
            case Submitted():
                yield from self._admit(event, now)
            case Cancelled(job) if job in self._jobs:
                yield from self._end(self._jobs[job], Ending.CANCELLED)
            case WorkerReady(worker, slots, batch_tokens):
                yield from self._lose(worker)
                self._pools[worker.stage][worker.index] = Slots(slots, batch_tokens)
                policy = self._dispatcher.policy(worker.stage)
                policy.resize(max(policy.num_instances, worker.index + 1))
            case WorkerLost(worker):
                yield from self._lose(worker)
            case Stepped(attempt) if attempt in self._running:
                yield from self._step(event, now)
            case Finished(attempt, tokens) if attempt in self._running:
                yield from self._finish(attempt, tokens, now)
            case Failed(attempt) if attempt in self._running:
                task, _ = self._release(attempt)
                if self._wanted(task):
                    yield from self._end(task.job, Ending.FAILED)

    def _admit(self, event: Submitted, now: float) -> Iterator[Decision]:
        if self.waiting >= self.max_queue:
            yield Refuse(event.job, self._seconds_between_starts())
            return
        rank = (now - event.priority * SECONDS_PER_PRIORITY, next(self._serial))
        job = self._jobs[event.job] = _Job(event.job, rank, event.samples)
        self._unstarted.add(job.id)
        self._enqueue(_Task(job, tuple(range(event.samples)), self._route[0]))

    def _step(self, event: Stepped, now: float) -> Iterator[Decision]:
        task = self._running[event.attempt]
        assert task.hand_out
        task.tokens = event.tokens
        # A sample on its last step weighs nothing, so that its successor is already on the way.
        slots = self._pools[task.stage][task.hand_out.worker.index]
        slots.taken[event.attempt] = event.tokens if event.steps_left > 1 else 0
        if self._wanted(task):
            yield from self._start(task.job, now)

    def _start(self, job: _Job, now: float) -> Iterator[Decision]:
        if job.id in self._unstarted:
            self._unstarted.remove(job.id)
            self._recent_starts.append(now)
            yield Start(job.id)

    def _finish(self, attempt: int, tokens: int | None, now: float) -> Iterator[Decision]:
        task, hand_out = self._release(attempt)
        if not self._wanted(task):
            return
        if task.stage is Stage.DENOISER:
            yield from self._start(task.job, now)
        yield Accept(hand_out)
        later = self._route[self._route.index(task.stage) + 1 :]
        if later:
            self._enqueue(_Task(task.job, task.samples, later[0], tokens))
            return
        task.job.unfinished -= 1
        if not task.job.unfinished:
            yield from self._end(task.job, Ending.SUCCEEDED)

    def _lose(self, worker: WorkerId) -> Iterator[Decision]:
        slots = self._pools[worker.stage].get(worker.index)
        if slots is None:
            return
        tasks = [self._release(attempt)[0] for attempt in list(slots.taken)]
        del self._pools[worker.stage][worker.index]
        for task in filter(self._wanted, tasks):
            if task.losses + 1 < MAX_LOSSES:
                self._enqueue(replace(task, losses=task.losses + 1, hand_out=None))
            else:
                yield from self._end(task.job, Ending.KEPT_KILLING_WORKERS)

    def _end(self, job: _Job, ending: Ending) -> Iterator[Decision]:
        del self._jobs[job.id]
        self._unstarted.discard(job.id)
        for task in job.tasks:
            if task.hand_out:
                yield Abort(task.hand_out)
            else:
                queue = self._queues[task.stage]
                del queue[bisect.bisect_left(queue, _order(task), key=_order)]
        job.tasks.clear()
        yield End(job.id, ending)

    def _enqueue(self, task: _Task) -> None:
        """Queue the samples together for an encoder, whose result they share, and else singly."""
        together = task.stage is Stage.ENCODER
        for part in [task] if together else [replace(task, samples=(i,)) for i in task.samples]:
            task.job.tasks.append(part)
            bisect.insort(self._queues[task.stage], part, key=_order)

    def _release(self, attempt: int) -> tuple[_Task, HandOut]:
        task = self._running.pop(attempt)
        assert task.hand_out
        index = task.hand_out.worker.index
        del self._pools[task.stage][index].taken[attempt]
        self._dispatcher.policy(task.stage).record_completion(index)
        if self._wanted(task):
            task.job.tasks.remove(task)
        return task, task.hand_out

    def _wanted(self, task: _Task) -> bool:
        return self._jobs.get(task.job.id) is task.job

    def _bind(self) -> Iterator[Decision]:
        """Hand out work, last stage first, because that makes room for the stage before it.

        Each queue is served strictly in order. Letting small samples pass a large one that fits
        nowhere yet would keep the workers from ever emptying enough for it.
        """
        for stage in reversed(self._route):
            queue, pool = self._queues[stage], self._pools[stage]
            policy = self._dispatcher.policy(stage)
            while queue and not self._held_back(stage):
                task = queue[0]
                indices = range(policy.num_instances)
                free = [pool[i].free(task.tokens) if i in pool else 0 for i in indices]
                index = policy.select_with_capacity(free)
                if index is None:
                    break
                del queue[0]
                attempt = next(self._serial)
                task.hand_out = HandOut(attempt, WorkerId(stage, index), task.job.id, task.samples)
                pool[index].taken[attempt] = task.tokens
                self._running[attempt] = task
                yield task.hand_out

    def _held_back(self, stage: Stage) -> bool:
        """Whether enough of this stage's results already wait to fill every denoiser slot once."""
        if stage is self._route[-1]:
            return False
        look_ahead = max(1, sum(slots.total for slots in self._pools[Stage.DENOISER].values()))
        if stage is Stage.DENOISER:
            return len(self._queues[Stage.DECODER]) >= look_ahead
        encoding = sum(len(slots.taken) for slots in self._pools[Stage.ENCODER].values())
        return len(self._queues[Stage.DENOISER]) + encoding >= look_ahead

    def _seconds_between_starts(self) -> int:
        starts = self._recent_starts
        gaps = sorted(later - earlier for earlier, later in itertools.pairwise(starts))
        # The upper quartile passes over both the bursts of a batch and the odd idle spell.
        return max(1, math.ceil(gaps[len(gaps) * 3 // 4])) if gaps else 1
