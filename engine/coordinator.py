"""Feeds events to the scheduler and carries out its decisions, all on one event loop.

It never polls, and it never loads a tensor: work goes from worker to worker by reference.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine
from typing import Any

from ray.exceptions import RayActorError, RayError, RayTaskError

from dispatch import PoolDispatcher, Stage
from dispatch import messages as m
from dispatch.placement import share_cores
from dispatch.scheduler import MAX_LOSSES, Scheduler
from engine.config import Config
from engine.errors import JobError, StartError
from engine.fleet import Fleet
from engine.jobs import Job, Status
from engine.live_job import LiveJob
from engine.pool import Member
from engine.protocol import Assignment, Header, Progress
from engine.spec import Spec
from stages.errors import CannotSplit, one_line

log = logging.getLogger(__name__)


class Coordinator:
    def __init__(self, config: Config, fleet: Fleet, on_crash: Callable[[BaseException], None]):
        dispatcher = PoolDispatcher(
            *(max(1, size) for size in config.pool_sizes.values()),
            policy_name=config.dispatch_policy,
            encoder_policy=config.encoder_policy,
            denoiser_policy=config.denoiser_policy,
            decoder_policy=config.decoder_policy,
        )
        self.scheduler = Scheduler(dispatcher, tuple(fleet.pools), config.max_queue)
        self._fleet = fleet
        self._on_crash = on_crash
        self._jobs: dict[str, LiveJob] = {}
        self._attempts: dict[int, tuple[LiveJob, m.HandOut]] = {}
        """The hand-outs whose results are still wanted."""
        self._results: dict[int, tuple[Any, Header]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._stopped = False
        for member in fleet.members:
            self._spawn(self._supervise(member))

    async def run(self, spec: Spec, on_progress: Callable[[int, int], None] | None) -> Job:
        """Run a job to its end. Cancelling this call cancels the job."""
        if self._stopped:
            raise JobError("unavailable", "the server is stopping")
        if spec.id in self._jobs:
            raise JobError("duplicate_request", "request_id: this id is in use", "request_id")
        job = self._jobs[spec.id] = LiveJob(spec, on_progress)
        self._tell(m.Submitted(spec.id, spec.n, spec.priority))
        try:
            return await job.done
        finally:
            if self._jobs.get(spec.id) is job:
                self._tell(m.Cancelled(spec.id))

    def stop(self) -> None:
        """End every job with an error, so that nobody is left waiting."""
        self._stopped = True
        for task in self._tasks:
            task.cancel()
        for job in self._jobs.values():
            job.error = JobError("unavailable", "the server stopped before this job finished")
            job.end(Status.FAILED)
        self._jobs.clear()

    def _tell(self, event: m.Event) -> None:
        if self._stopped:
            return
        try:
            decisions = self.scheduler.handle(event, time.monotonic())
            self._share_cores()
            for decision in decisions:
                self._carry_out(decision)
        except Exception as error:
            self._crash(error)

    def _carry_out(self, decision: m.Decision) -> None:
        match decision:
            case m.Refuse(job_id, retry_after):
                job = self._jobs.pop(job_id)
                message = f"the queue is full ({self.scheduler.max_queue} jobs); try again shortly"
                job.error = JobError("queue_full", message, retry_after=retry_after)
                job.end(Status.FAILED)
            case m.HandOut():
                self._hand_out(decision)
            case m.Accept(hand_out):
                self._jobs[hand_out.job].accept(hand_out, *self._results[hand_out.attempt])
            case m.Abort(hand_out):
                self._attempts.pop(hand_out.attempt, None)
                self._fleet.member(hand_out.worker).actor.abort.remote(hand_out.attempt)
            case m.Start(job_id):
                self._jobs[job_id].status = Status.RUNNING
            case m.End(job_id, m.Ending.KEPT_KILLING_WORKERS):
                job = self._jobs.pop(job_id)
                job.error = JobError("generation_failed", f"{MAX_LOSSES} workers died on this job")
                job.end(Status.FAILED)
            case m.End(job_id, ending):
                self._jobs.pop(job_id).end(Status(ending))

    def _hand_out(self, hand_out: m.HandOut) -> None:
        job, member = self._jobs[hand_out.job], self._fleet.member(hand_out.worker)
        spec, index = job.spec, hand_out.samples[0]
        previous = job.samples[index].payload
        assignment = Assignment(hand_out.attempt, spec.arguments, spec.seed + index, spec.rendition)
        payload, header = member.actor.run.remote(
            assignment, [] if previous is None else [previous]
        )
        job.hand_out(hand_out)
        self._attempts[hand_out.attempt] = job, hand_out
        self._spawn(self._collect(hand_out.attempt, member, payload, header))

    async def _collect(self, attempt: int, member: Member, payload: Any, header_ref: Any) -> None:
        try:
            header: Header = await header_ref
            if Stage.DECODER in member.placement.stages and not header.error:
                payload = await payload
        except RayActorError:
            # `_supervise` hears of the same death, and has the sample handed out again.
            self._attempts.pop(attempt, None)
            return
        except RayError as error:
            cause = error.cause if isinstance(error, RayTaskError) else error
            header = Header(JobError("generation_failed", f"{member.id}: {one_line(cause)}"))

        wanted = self._attempts.pop(attempt, None)
        if header.error:
            if wanted:
                wanted[0].error = header.error
            self._tell(m.Failed(attempt))
            return
        member.completed += 1
        self._results[attempt] = payload, header
        self._tell(m.Finished(attempt, header.tokens))
        del self._results[attempt]

    async def _supervise(self, member: Member) -> None:
        """Pass on a worker's progress for as long as it lives, and then replace it."""
        while True:
            self._tell(m.WorkerReady(member.id, member.slots, member.batch_tokens))
            try:
                async for news in member.actor.progress.remote():
                    for progress in await news:
                        self._note(progress)
            except RayError as error:
                log.error("%s died, and will be replaced: %s", member.id, one_line(error))
            member.state = "starting"
            self._tell(m.WorkerLost(member.id))
            member = await self._replace(member)

    async def _replace(self, member: Member) -> Member:
        delay = 1
        while True:
            await asyncio.sleep(delay)
            try:
                return await self._fleet.replace(member)
            except (StartError, CannotSplit) as error:
                log.error("%s", error)
            member, delay = self._fleet.member(member.id), min(2 * delay, 30)

    def _note(self, progress: Progress) -> None:
        if progress.attempt in self._attempts:
            job, hand_out = self._attempts[progress.attempt]
            job.advance(hand_out.samples[0], progress.step, progress.steps)
            self._tell(m.Stepped(progress.attempt, progress.tokens, progress.steps - progress.step))

    def _share_cores(self) -> None:
        on_cpu = (member.id for member in self._fleet.members if member.device == "cpu")
        busy = [worker for worker in on_cpu if self.scheduler.active(worker)]
        for worker, threads in share_cores(self._fleet.cores, busy).items():
            self._fleet.member(worker).set_threads(threads)

    def _spawn(self, coroutine: Coroutine[Any, Any, None]) -> None:
        def done(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            if not task.cancelled() and (error := task.exception()):
                self._crash(error)

        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(done)

    def _crash(self, error: BaseException) -> None:
        log.critical("the coordinator failed", exc_info=error)
        self.stop()
        self._on_crash(error)
