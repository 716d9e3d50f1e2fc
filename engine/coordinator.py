"""Feeds events to the scheduler and carries out its decisions, all on one event loop.

It never polls, and it never loads a tensor: work goes from worker to worker by reference.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import Any

import ray
from ray.exceptions import OutOfMemoryError, RayActorError, RayError, RayTaskError

from dispatch import PoolDispatcher, Stage
from dispatch import messages as m
from dispatch.placement import share_cores
from dispatch.scheduler import MAX_LOSSES, Scheduler
from engine.config import Config
from engine.errors import JobError, StartError
from engine.fleet import Fleet
from engine.jobs import Status
from engine.live_job import LiveJob
from engine.pool import Member
from engine.protocol import Assignment, Header, Progress
from engine.spec import Spec
from engine.tasks import Tasks
from stages.errors import CannotSplit, one_line

log = logging.getLogger(__name__)
_NO_HEADER = Header()


class Coordinator:
    def __init__(
        self,
        config: Config,
        fleet: Fleet,
        on_serving: Callable[[bool], None],
        on_crash: Callable[[BaseException], None],
    ) -> None:
        dispatcher = PoolDispatcher(
            num_encoders=max(1, config.encoders),
            num_denoisers=config.denoisers,
            num_decoders=max(1, config.decoders),
            policy_name=config.dispatch_policy,
            encoder_policy=config.encoder_policy,
            denoiser_policy=config.denoiser_policy,
            decoder_policy=config.decoder_policy,
        )
        self.scheduler = Scheduler(dispatcher, tuple(fleet.pools), config.order)
        self._fleet = fleet
        self._on_serving = on_serving
        self._tasks = Tasks(on_crash)
        self._jobs: dict[m.JobId, tuple[LiveJob, Spec]] = {}
        self._attempts: dict[int, m.HandOut] = {}
        """The hand-outs whose results are still wanted."""
        self._stopped = False
        for member in fleet.members:
            self._tasks.spawn(self._supervise(member))

    @property
    def serving(self) -> bool:
        pools = self._fleet.pools.values()
        return not self._stopped and all(any(w.state == "ready" for w in p.members) for p in pools)

    def submit(self, job: LiveJob, spec: Spec) -> None:
        self._jobs[job.id] = job, spec
        self._tell(spec.demand)

    def withdraw(self, job: m.JobId) -> None:
        """Stop working on a job, and leave it to the caller to say how it ended."""
        if self._jobs.pop(job, None):
            self._tell(m.Cancelled(job))

    def stop(self) -> None:
        self._stopped = True
        self._tasks.cancel()

    def _tell(self, event: m.Event, payload: Any = None, header: Header = _NO_HEADER) -> None:
        """`payload` and `header` are the result that the event is about, if it is about one."""
        if self._stopped:
            return
        try:
            decisions = self.scheduler.handle(event, time.monotonic())
            self._share_cores()
            for decision in decisions:
                self._carry_out(decision, payload, header)
        except Exception as error:
            self._tasks.on_crash(error)

    def _carry_out(self, decision: m.Decision, payload: Any, header: Header) -> None:
        match decision:
            case m.HandOut():
                self._hand_out(decision)
            case m.Accept(hand_out):
                self._jobs[hand_out.job][0].accept(hand_out, payload, header)
            case m.Abort(hand_out):
                self._attempts.pop(hand_out.attempt, None)
                self._fleet.member(hand_out.worker).actor.abort.remote(hand_out.attempt)
            case m.Pause(hand_out):
                self._fleet.member(hand_out.worker).actor.pause.remote(hand_out.attempt)
            case m.Start(job):
                self._jobs[job][0].start()
            case m.End(job, m.Ending.KEPT_KILLING_WORKERS):
                error = JobError("generation_failed", f"{MAX_LOSSES} workers died on this job")
                self._jobs.pop(job)[0].end(Status.FAILED, error)
            case m.End(job, m.Ending.SUCCEEDED | m.Ending.FAILED as ending):
                self._jobs.pop(job)[0].end(Status(ending), header.error)

    def _hand_out(self, hand_out: m.HandOut) -> None:
        (job, spec), member = self._jobs[hand_out.job], self._fleet.member(hand_out.worker)
        index = hand_out.samples[0]
        previous = job.samples[index].payload
        assignment = Assignment(hand_out.attempt, spec.arguments, spec.seed + index, spec.rendition)
        payload, header = member.actor.run.remote(
            assignment, [] if previous is None else [previous]
        )
        job.hand_out(hand_out)
        self._attempts[hand_out.attempt] = hand_out
        self._tasks.spawn(self._collect(hand_out.attempt, member, payload, header))

    async def _collect(self, attempt: int, member: Member, payload: Any, header_ref: Any) -> None:
        try:
            header: Header = await header_ref
            if Stage.DECODER in member.placement.stages and not (header.error or header.paused):
                payload = await payload
        except (RayActorError, OutOfMemoryError):
            # If it is only unreachable, this makes sure that `_supervise` hears of a death too,
            # and so has the sample handed out again.
            ray.kill(member.actor)
            return
        except RayError as error:
            cause = error.cause if isinstance(error, RayTaskError) else error
            header = Header(JobError("generation_failed", f"{member.id}: {one_line(cause)}"))
        finally:
            self._attempts.pop(attempt, None)

        if header.error:
            self._tell(m.Failed(attempt), None, header)
        elif header.paused:
            self._tell(m.Paused(attempt), payload, header)
        else:
            member.completed += 1
            self._tell(m.Finished(attempt, header.tokens), payload, header)

    async def _supervise(self, member: Member) -> None:
        """Pass on a worker's progress for as long as it lives, and then replace it."""
        while True:
            can_pause = not self._fleet.abilities.why_not_resume
            self._tell(m.WorkerReady(member.id, member.slots, member.batch_tokens, can_pause))
            self._on_serving(self.serving)
            try:
                async for news in member.actor.progress.remote():
                    for progress in await news:
                        self._note(progress)
            except RayError as error:
                log.error("%s died, and will be replaced: %s", member.id, one_line(error))
            member.state = "starting"
            self._tell(m.WorkerLost(member.id))
            self._on_serving(self.serving)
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

    def _note(self, news: Progress) -> None:
        if hand_out := self._attempts.get(news.attempt):
            self._jobs[hand_out.job][0].advance(hand_out.samples[0], news.step, news.steps)
            self._tell(m.Stepped(news.attempt, news.tokens, news.step, news.steps))

    def _share_cores(self) -> None:
        on_cpu = (member.id for member in self._fleet.members if member.device == "cpu")
        busy = [worker for worker in on_cpu if self.scheduler.active(worker)]
        for worker, threads in share_cores(self._fleet.cores, busy).items():
            self._fleet.member(worker).set_threads(threads)
