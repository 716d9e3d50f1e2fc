"""Feeds events to the scheduler and carries out its decisions, all on one event loop.

Work is never polled for, and no tensor is loaded here: it goes from worker to worker by reference.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

from ray.exceptions import ObjectLostError, RayTaskError

from dispatch import PoolDispatcher, Stage
from dispatch import messages as m
from dispatch.cluster.cores import Cores
from dispatch.cluster.prefetch import HeldJob, Prefetch, prefetch
from dispatch.scheduling.health import PING_SECONDS
from dispatch.scheduling.previews import MOST_BESIDE_A_DENOISER
from dispatch.scheduling.scheduler import Scheduler
from engine.config import Config
from engine.errors import JobError
from engine.executors.ray.executor import Nodes
from engine.job_service import refusals
from engine.job_service.live_job import LiveJob
from engine.jobs import Status
from engine.requests.spec import Spec
from engine.runtime import previews
from engine.runtime.deployment import Deployment
from engine.runtime.supervisor import Supervisor
from engine.runtime.worker_handle import WorkerHandle
from engine.tasks import Tasks
from engine.telemetry.timeline import SpanEnd, Timeline
from engine.worker.protocol import Assignment, Header, Progress
from stages.errors import one_line

log = logging.getLogger(__name__)
LEAST_ABORT_SECONDS = 3.0
_NO_HEADER = Header()


class Coordinator:
    def __init__(
        self,
        config: Config,
        on_serving: Callable[[bool, str], None],
        on_crash: Callable[[BaseException], None],
        timeline: Timeline | None = None,
        nodes: Nodes | None = None,
    ) -> None:
        self.scheduler = scheduler = Scheduler(config.order, config.stall_timeout)
        self.fleet = Supervisor(
            config, self._tell, scheduler.loads, self._note, on_crash, nodes or Nodes()
        )
        self._on_serving = on_serving
        self._tasks = Tasks(self.fleet.fail)
        self._jobs: dict[m.JobId, tuple[LiveJob, Spec]] = {}
        self._cores = Cores()
        self._timeline = timeline or Timeline()
        self._stopped = False

    def can_serve(self, model: Deployment) -> bool:
        return not self._stopped and self.fleet.pools.can_serve(
            model, lambda worker: self.scheduler.state(worker) == "ready"
        )

    def prefetch(self, model: Deployment, held: Collection[HeldJob]) -> Prefetch:
        name, pools = model.route[Stage.DENOISER], self.fleet.pools
        return prefetch(self.scheduler.capacity(name), pools.size_of(pools[name]), held)

    async def start(self) -> None:
        self._tasks.spawn(self._keep_ticking())
        await self.fleet.start()

    def add(self, model: Deployment) -> None:
        """`fleet.open` then starts and tries it."""
        config = model.config
        dispatcher = PoolDispatcher(
            # Policies grow with their pools.
            num_encoders=1,
            num_denoisers=1,
            num_decoders=1,
            policy_name=config.dispatch_policy,
            encoder_policy=config.encoder_policy,
            denoiser_policy=config.denoiser_policy,
            decoder_policy=config.decoder_policy,
        )
        self.fleet.add(model)
        self.scheduler.add_model(model.name, list(model.route.values()), dispatcher)

    def remove(self, model: Deployment) -> None:
        """Once it has no jobs."""
        self.scheduler.remove_model(model.name)
        self.fleet.remove(model)
        self._on_serving(False, model.name)

    def submit(self, job: LiveJob, spec: Spec) -> None:
        if spec.demand.previews > MOST_BESIDE_A_DENOISER:
            decoders = self.fleet.pools.models[spec.demand.model].route.get(Stage.DECODER)
            if decoders and self.fleet.placement.is_beside_a_denoiser(decoders):
                spec = replace(spec, demand=replace(spec.demand, previews=MOST_BESIDE_A_DENOISER))
        self._jobs[job.id] = job, spec
        self._tell(spec.demand)
        self._wake(spec)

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
            back = self.scheduler.hand_out(event.attempt) if isinstance(event, m.Outcome) else None
            decisions = self.scheduler.handle(event, time.monotonic())
            self._share_cores(decisions, back.worker if back else None)
            for decision in decisions:
                self._carry_out(decision, payload, header)
        except Exception as error:
            self.fleet.fail(error)

    def _carry_out(self, decision: m.Decision, payload: Any, header: Header) -> None:
        member = self.fleet.pools.member
        match decision:
            case m.HandOut():
                self._hand_out(decision)
            case m.Accept(hand_out):
                self._jobs[hand_out.job][0].accept(hand_out, payload, header)
            case m.Abort(hand_out):
                self._timeline.end(hand_out.attempt, SpanEnd.CANCELLED)
                member(hand_out.worker).attempts.pop(hand_out.attempt, None)
                member(hand_out.worker).converse(self._abort, hand_out.attempt)
            case m.Pause(hand_out):
                member(hand_out.worker).actor.pause.remote(hand_out.attempt)
            case m.Save(hand_out):
                member(hand_out.worker).converse(self._save, hand_out.attempt)
            case m.Keep(hand_out):
                self._jobs[hand_out.job][0].keep_cursor(hand_out, payload, header)
            case m.Supersede(hand_out, reason, from_seed):
                self._timeline.end(hand_out.attempt, SpanEnd.LOST)
                self._jobs[hand_out.job][0].supersede(hand_out, reason, from_seed)
            case m.Preview(hand_out, decoder):
                workers = member(hand_out.worker), member(decoder)
                self._tasks.spawn(self._preview(decision, *workers, *self._jobs[hand_out.job]))
            case m.Start(job):
                self._jobs[job][0].start()
            case m.End(job, m.Ending.SUCCEEDED | m.Ending.FAILED as ending):
                self._jobs.pop(job)[0].end(Status(ending), header.error)
            case m.End(job, ending, loss) if ending is not m.Ending.CANCELLED:
                self._jobs.pop(job)[0].end(Status.FAILED, refusals.given_up(loss))
            case m.Ping(worker):
                member(worker).converse(self._probe)
            case m.Suspect(worker):
                log.warning("%s missed a probe, and gets no work until it answers", worker)
            case m.Retire(loss, delay):
                self._timeline.lose(loss.worker)
                self.fleet.retire(loss, delay)
            case m.Serving(serving, model):
                self._on_serving(serving, model)

    def _wake(self, spec: Spec) -> None:
        if not self.scheduler.serving(spec.demand.model):
            self.fleet.wake(self.fleet.pools.models[spec.demand.model])

    def _hand_out(self, hand_out: m.HandOut) -> None:
        (job, spec), member = self._jobs[hand_out.job], self.fleet.pools.member(hand_out.worker)
        index = hand_out.samples[0]
        sample, seed = job.samples[index], spec.seed + index
        model = self.fleet.pools.models[spec.demand.model]
        assignment = Assignment(
            hand_out.attempt,
            model.id,
            member.load_spec(model),
            spec.arguments,
            spec.recipe,
            seed,
            spec.output_spec.with_seed(seed),
            sample.size,
            hand_out.pass_order,
            member.threads,
            hand_out.memory_kills,
            spec.demand.previews,
            not model.capabilities.why_not_interleave,
        )
        payload, header = member.actor.run.remote(assignment, [sample.payload, sample.cursor])
        job.hand_out(
            self._timeline.begin(hand_out, job.entry.request.get("request_id", job.id.name))
        )
        member.attempts[hand_out.attempt] = hand_out
        member.converse(self._collect, hand_out, payload, header)

    async def _collect(
        self, member: WorkerHandle, hand_out: m.HandOut, payload: Any, header_ref: Any
    ) -> None:
        attempt = hand_out.attempt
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
        member.moved_bytes += header.size * (header.paused or Stage.DECODER not in member.stages)
        self._timeline.end(attempt, _end_of(header))

        if header.tensors_lost:
            self._tell(m.TensorsLost(attempt))
        elif header.error and header.error.code == "out_of_memory":
            self._tell(m.OutOfMemory(attempt, header.shared), None, header)
        elif header.error:
            self._tell(m.Failed(attempt), None, header)
        elif header.paused:
            member.preemptions += self.scheduler.state(member.id) != "draining"
            self._tell(m.Paused(attempt), payload, header)
        else:
            member.completed += 1
            if going := self._jobs.get(hand_out.job):
                member.models.add(self.fleet.pools.models[going[1].demand.model].id)
            self._tell(m.Finished(attempt, header.tokens), payload, header)
        if going := self._jobs.get(hand_out.job):
            self._wake(going[1])

    async def _abort(self, member: WorkerHandle, attempt: int) -> None:
        """One operation cannot be interrupted. Waiting for it must not cost more than a restart."""
        patience = max(LEAST_ABORT_SECONDS, member.start_seconds / 2)
        if not await member.actor.abort.remote(attempt, patience):
            self._tell(m.WorkerLost(member.id, m.Cause.STUCK))

    async def _save(self, member: WorkerHandle, attempt: int) -> None:
        cursor, header_ref = member.actor.save.remote(attempt)
        try:
            header = await header_ref
        except RayTaskError as error:
            # The sample can do without. Its worker and its batch mates are not to pay for it.
            return log.warning("%s could not save a cursor: %s", member.id, one_line(error.cause))
        if header:
            member.moved_bytes += header.size
            self._tell(m.Saved(attempt, header.step, header.size), cursor, header)

    async def _preview(
        self,
        preview: m.Preview,
        denoiser: WorkerHandle,
        decoder: WorkerHandle,
        job: LiveJob,
        spec: Spec,
    ) -> None:
        if model := self.fleet.pools.models.get(spec.demand.model):
            await previews.draw(preview, denoiser, decoder, job, spec, model)
        self._tell(m.Previewed(preview.decoder))

    async def _probe(self, member: WorkerHandle) -> None:
        heartbeat, stats = await member.actor.probe.remote(member.id)
        member.stats = stats or member.stats
        member.batch_tokens = heartbeat.batch_tokens or member.batch_tokens
        self._tell(heartbeat)

    async def _keep_ticking(self) -> None:
        while True:
            await asyncio.sleep(PING_SECONDS)
            self._tell(m.Tick())

    def _note(self, member: WorkerHandle, news: Progress) -> None:
        if hand_out := member.attempts.get(news.attempt):
            self._jobs[hand_out.job][0].advance(hand_out.samples[0], news.step, news.steps)
            self._tell(m.Stepped(news.attempt, news.tokens, news.step, news.steps))

    def _share_cores(self, decisions: list[m.Decision], left: m.WorkerId | None) -> None:
        """`left` is a worker that may have become idle."""
        placement = self.fleet.placement
        threads: dict[m.WorkerId, int] = {}
        retired = [d.loss.worker for d in decisions if isinstance(d, m.Retire)]
        for worker in [*retired, left] if left else retired:
            if not self.scheduler.active(worker):
                threads |= self._cores.vacate(worker)
        given = {d.worker: None for d in decisions if isinstance(d, m.HandOut)}
        for worker in given:
            if self.fleet.pools.member(worker).device == "cpu":
                node = placement.nodes[placement.devices[worker].node]
                threads |= self._cores.occupy(worker, node.id, int(node.cores))
        for worker, count in threads.items():
            if worker in given:
                # It is told with its work, which saves a call.
                self.fleet.pools.member(worker).threads = count
            elif self.scheduler.active(worker):
                self.fleet.pools.member(worker).set_threads(count)


def _end_of(header: Header) -> SpanEnd:
    if header.tensors_lost:
        return SpanEnd.LOST
    return SpanEnd.FAILED if header.error else SpanEnd.PAUSED if header.paused else SpanEnd.FINISHED
