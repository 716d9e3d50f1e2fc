"""Feeds events to the scheduler and carries out its decisions, all on one event loop.

Work is never polled for, and no tensor is loaded here: it goes from worker to worker by reference.
"""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from ray.exceptions import ObjectLostError, RayTaskError

from dispatch import PoolDispatcher, Stage
from dispatch import messages as m
from dispatch.health import PROBE_SECONDS
from dispatch.placement import share_cores
from dispatch.scheduler import Scheduler
from engine import refusals
from engine.config import Config
from engine.errors import JobError
from engine.fleet import Fleet
from engine.jobs import Status
from engine.live_job import LiveJob
from engine.pool import Member
from engine.protocol import Assignment, Header, Progress
from engine.spec import Spec
from engine.tasks import Tasks
from stages.checkpoint import Checkpoint
from stages.errors import one_line

log = logging.getLogger(__name__)
_NO_HEADER = Header()


class Coordinator:
    """`why_whole` is None for a pipeline that is to be cut."""

    def __init__(
        self,
        config: Config,
        checkpoint: Checkpoint,
        why_whole: str | None,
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
        self.fleet = Fleet(config, checkpoint, why_whole, self._tell, self._note, on_crash)
        route = tuple(self.fleet.pools)
        self.scheduler = Scheduler(dispatcher, route, config.order, config.stall_timeout)
        self._on_serving = on_serving
        self._tasks = Tasks(self.fleet.fail)
        self._jobs: dict[m.JobId, tuple[LiveJob, Spec]] = {}
        self._stopped = False

    @property
    def serving(self) -> bool:
        return self.scheduler.serving and not self._stopped

    async def start(self) -> None:
        self._tasks.spawn(self._keep_ticking())
        await self.fleet.start()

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
        self.fleet.stop()

    async def close(self) -> None:
        self.stop()
        await self.fleet.close()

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
            self.fleet.fail(error)

    def _carry_out(self, decision: m.Decision, payload: Any, header: Header) -> None:
        member = self.fleet.member
        match decision:
            case m.HandOut():
                self._hand_out(decision)
            case m.Accept(hand_out):
                self._jobs[hand_out.job][0].accept(hand_out, payload, header)
            case m.Abort(hand_out):
                member(hand_out.worker).attempts.pop(hand_out.attempt, None)
                member(hand_out.worker).actor.abort.remote(hand_out.attempt)
            case m.Pause(hand_out):
                member(hand_out.worker).actor.pause.remote(hand_out.attempt)
            case m.Save(hand_out):
                member(hand_out.worker).converse(self._save, hand_out.attempt)
            case m.Keep(hand_out):
                self._jobs[hand_out.job][0].keep_cursor(hand_out, payload, header)
            case m.Supersede(hand_out, reason, from_seed):
                self._jobs[hand_out.job][0].supersede(hand_out, reason, from_seed)
            case m.Start(job):
                self._jobs[job][0].start()
            case m.End(job, m.Ending.SUCCEEDED | m.Ending.FAILED as ending):
                self._jobs.pop(job)[0].end(Status(ending), header.error)
            case m.End(job, ending, loss) if ending is not m.Ending.CANCELLED:
                self._jobs.pop(job)[0].end(Status.FAILED, refusals.given_up(loss))
            case m.Probe(worker):
                member(worker).converse(self._probe)
            case m.Suspect(worker):
                log.warning("%s missed a probe, and gets no work until it answers", worker)
            case m.Retire(loss, delay):
                self.fleet.retire(loss, delay)
            case m.Serving(serving):
                self._on_serving(serving)

    def _hand_out(self, hand_out: m.HandOut) -> None:
        (job, spec), member = self._jobs[hand_out.job], self.fleet.member(hand_out.worker)
        index = hand_out.samples[0]
        sample, seed = job.samples[index], spec.seed + index
        assignment = Assignment(
            hand_out.attempt,
            spec.arguments,
            seed,
            hand_out.memory_kills,
            spec.rendition,
            sample.size,
        )
        payload, header = member.actor.run.remote(assignment, [sample.payload, sample.cursor])
        job.hand_out(hand_out)
        member.attempts[hand_out.attempt] = hand_out
        member.converse(self._collect, hand_out.attempt, payload, header)

    async def _collect(self, member: Member, attempt: int, payload: Any, header_ref: Any) -> None:
        try:
            header: Header = await header_ref
            done = not (header.error or header.paused or header.tensors_lost)
            if done and Stage.DECODER in member.stages:
                payload = await payload
        except RayTaskError as error:
            header = Header(JobError("generation_failed", f"{member.id}: {one_line(error.cause)}"))
        except ObjectLostError:
            header = Header(tensors_lost=True)
        member.attempts.pop(attempt, None)

        if header.tensors_lost:
            self._tell(m.TensorsLost(attempt))
        elif header.error:
            outcome = m.OutOfMemory if header.error.code == "out_of_memory" else m.Failed
            self._tell(outcome(attempt), None, header)
        elif header.paused:
            self._tell(m.Paused(attempt), payload, header)
        else:
            member.completed += 1
            self._tell(m.Finished(attempt, header.tokens), payload, header)

    async def _save(self, member: Member, attempt: int) -> None:
        cursor, header_ref = member.actor.save.remote(attempt)
        try:
            header = await header_ref
        except RayTaskError as error:
            # The sample can do without. Its worker and its batch mates are not to pay for it.
            return log.warning("%s could not save a cursor: %s", member.id, one_line(error.cause))
        if header:
            self._tell(m.Saved(attempt, header.step, header.size), cursor, header)

    async def _probe(self, member: Member) -> None:
        pulse: m.Pulse = await member.actor.probe.remote(member.id)
        member.batch_tokens = pulse.batch_tokens or member.batch_tokens
        self._tell(pulse)

    async def _keep_ticking(self) -> None:
        while True:
            await asyncio.sleep(PROBE_SECONDS)
            self._tell(m.Tick())

    def _note(self, member: Member, news: Progress) -> None:
        if hand_out := member.attempts.get(news.attempt):
            self._jobs[hand_out.job][0].advance(hand_out.samples[0], news.step, news.steps)
            self._tell(m.Stepped(news.attempt, news.tokens, news.step, news.steps))

    def _share_cores(self) -> None:
        seating, busy = self.fleet.seating, defaultdict(list)
        for worker, seat in seating.seats.items():
            if self.scheduler.active(worker) and self.fleet.member(worker).device == "cpu":
                busy[seat.node].append(worker)
        for node, workers in busy.items():
            for worker, threads in share_cores(int(seating.nodes[node].cores), workers).items():
                self.fleet.member(worker).set_threads(threads)
