"""Feeding events to the scheduler, and carrying out its decisions on the workers.

Work is never polled for, and no tensor is loaded here: it goes from worker to worker by reference.
"""

import asyncio
import contextlib
import functools
import logging
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from dispatch import messages as m
from dispatch.cluster.cores import LONGEST_WAIT, Cores
from dispatch.cluster.prefetch import HeldJob, Prefetch, prefetch
from dispatch.cluster.sizing import Size
from dispatch.messages import Stage
from dispatch.scheduling.previews import MOST_BESIDE_A_DENOISER
from dispatch.scheduling.scheduler import Scheduler
from engine.config import Config
from engine.errors import JobError
from engine.executors.executor import Executor, PayloadLost, WorkerError, WorkerRaised
from engine.requests.spec import Spec
from engine.runtime import transfers
from engine.runtime.deployment import Deployment
from engine.runtime.execution import Execution
from engine.runtime.supervisor import Supervisor
from engine.runtime.worker_handle import WorkerHandle, WorkerState
from engine.tasks import Changes, Tasks
from engine.telemetry.timeline import SpanEnd, Timeline
from engine.worker.protocol import Failure, Header, Receipt, Restart
from engine.worker.worker import Worker

log = logging.getLogger(__name__)

LEAST_ABORT_SECONDS = 3.0


class Coordinator:
    """Owns the scheduler and every job's `Execution`. It runs on the engine's event loop.

    It calls nothing above itself. An execution that has changed, or a model that starts or stops
    being served, goes into `updates` for the job service to read.
    """

    def __init__(
        self,
        config: Config,
        executor: Executor,
        timeline: Timeline,
        spool: Path,
        on_crash: Callable[[BaseException], None],
    ) -> None:
        self.scheduler = Scheduler(config.order, config.stall_timeout, config.ping_interval)
        self.supervisor = Supervisor(config, executor, self.scheduler, on_crash)
        self.pools = self.supervisor.pools
        self.updates: asyncio.Queue[Execution | m.Serving] = asyncio.Queue()
        self.closed = self._stopped = False
        self.busy_seconds = 0.0
        """The time that all workers have computed, also those that have gone."""
        self._timeline, self._ping_seconds = timeline, config.ping_interval
        self._spool = spool
        self._tasks, self._cores = Tasks(self.supervisor.fail), Cores()
        self._core_changes = Changes()
        self._executions: dict[m.JobId, Execution] = {}

    async def start(self) -> None:
        self._tasks.spawn(self._keep_ticking())
        self._tasks.spawn(self._keep_listening())
        await self.supervisor.start()

    def stop(self) -> None:
        self._stopped = True
        self._tasks.cancel()
        self.supervisor.stop()

    async def close(self) -> None:
        self.stop()
        self.closed = True
        await self.supervisor.close()

    # Models and pools

    async def add(self, model: Deployment) -> None:
        """Return once it serves, or raise `StartError`, `CannotSplit` or `Refit`. It is added."""
        self.supervisor.add(model)
        self.scheduler.add_model(model.id, list(model.route.values()), model.new_dispatcher())
        await self.supervisor.open(model)

    def remove(self, model: Deployment) -> None:
        """The model must have no jobs left."""
        if model.id in self.pools.models:
            self._catch_up()
            self.scheduler.remove_model(model.id)
            self.supervisor.remove(model)
            self._catch_up()
            self._announce(model.name)

    def resize(self, model: Deployment, sizes: Mapping[Stage, Size]) -> None:
        self.pools.resize(model, sizes)
        self.supervisor.scale()
        self._catch_up()

    def drain(self, name: str) -> None:
        if not (worker := next((w for w in self.pools.workers if str(w.id) == name), None)):
            raise JobError("not_found", "there is no worker with this id; see /status")
        if self.scheduler.slots(worker.id):
            self._tell(m.Drain(worker.id))

    def can_serve(self, model: Deployment) -> bool:
        """A pool that sleeps or is waking counts, unless its workers fail to start."""
        return not self._stopped and all(
            self.scheduler.capacity(pool.id).open
            or not (self.pools.size_of(pool).least or any(w.restarts for w in pool.staying))
            for pool in self.pools.of(model)
        )

    def prefetch(self, model: Deployment, held: Collection[HeldJob]) -> Prefetch:
        pool = self.pools[model.route[Stage.DENOISER]]
        return prefetch(self.scheduler.capacity(pool.id), self.pools.size_of(pool), held)

    # Jobs

    def submit(self, spec: Spec, model: Deployment, name: str) -> Execution:
        if spec.demand.previews > MOST_BESIDE_A_DENOISER:
            decoders = model.route.get(Stage.DECODER)
            if decoders and self.pools.placement.is_beside_a_denoiser(decoders):
                spec = replace(spec, demand=replace(spec.demand, previews=MOST_BESIDE_A_DENOISER))
        execution = self._executions[spec.demand.job] = Execution(spec, model, name)
        self._tell(replace(spec.demand, model=model.id))
        self._wake(model)
        return execution

    def withdraw(self, execution: Execution) -> None:
        """Stop working on a job, and leave it to the caller to say how it ended."""
        if self._is_wanted(execution):
            del self._executions[execution.spec.demand.job]
            self._tell(m.Cancelled(execution.spec.demand.job))

    def _is_wanted(self, execution: Execution) -> bool:
        """A later job may have the same id."""
        return self._executions.get(execution.spec.demand.job) is execution

    def _wake(self, model: Deployment) -> None:
        if any(map(self.pools.scaler.asleep, model.route.values())):
            self.supervisor.scale()

    # Events and decisions

    async def _keep_ticking(self) -> None:
        while True:
            await asyncio.sleep(self._ping_seconds)
            self._tell(m.Tick())

    async def _keep_listening(self) -> None:
        while True:
            self._pass_on(*await self.supervisor.events.get())

    def _catch_up(self) -> None:
        while not self.supervisor.events.empty():
            self._pass_on(*self.supervisor.events.get_nowait())

    def _pass_on(self, worker: WorkerHandle, event: m.WorkerEvent) -> None:
        # An ended worker's id may be its replacement's by now.
        if worker.state is not WorkerState.ENDED:
            self._tell(event)
            if isinstance(event, m.WorkerReady):
                worker.spawn(self._follow_steps)
        self.supervisor.events.task_done()

    def _tell(self, event: m.Event, payload: Any = None, header: Header | None = None) -> None:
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
            self.supervisor.fail(error)

    def _carry_out(self, decision: m.Decision, payload: Any, header: Header | None) -> None:
        worker = self.pools.worker
        match decision, header:
            case m.HandOut() as hand_out, _:
                execution = self._executions[hand_out.job]
                execution.hand_out(self._timeline.begin(hand_out, execution.name))
                worker(hand_out.worker).spawn(self._run, hand_out, execution)
            case m.Accept(hand_out), Receipt() as receipt:
                self._changing(hand_out.job).accept(hand_out, payload, receipt)
            case m.Keep(hand_out), Receipt() as receipt:
                self._executions[hand_out.job].keep_cursor(hand_out, payload, receipt)
            case m.Supersede(hand_out, reason, from_seed), _:
                self._timeline.end(hand_out.attempt, SpanEnd.LOST)
                self._changing(hand_out.job).supersede(hand_out, reason, from_seed)
            case m.Abort(hand_out), _:
                self._timeline.end(hand_out.attempt, SpanEnd.CANCELLED)
                worker(hand_out.worker).spawn(self._abort, hand_out.attempt)
            case m.Pause(hand_out), _:
                worker(hand_out.worker).client.send(Worker.pause, hand_out.attempt)
            case m.Save(hand_out), _:
                worker(hand_out.worker).spawn(self._save, hand_out.attempt)
            case m.Preview(hand_out, decoder) as preview, _:
                workers = worker(hand_out.worker), worker(decoder)
                self._tasks.spawn(self._preview(preview, self._executions[hand_out.job], *workers))
            case m.Lend(name, peers) as lend, _:
                self._timeline.end_help(name, peers)
                addresses = [worker(peer).startup.address for peer in peers]
                worker(name).client.send(Worker.borrow, lend, addresses)
            case m.Start(job), _:
                self._changing(job).started = True
            case m.End(job, ending) as end, _ if ending is not m.Ending.CANCELLED:
                self.updates.put_nowait(execution := self._executions.pop(job))
                execution.end = end
                execution.error = header.error if isinstance(header, Failure) else None
            case m.Ping(name), _:
                worker(name).spawn(self._ping)
            case m.Suspect(name), _:
                log.warning("%s missed a heartbeat, and gets no work until it answers", name)
            case m.Retire(loss, delay), _:
                self._timeline.lose(loss.worker)
                self.supervisor.retire(loss, delay)
            case m.Serving(_, model), _:
                self._announce(self.pools.models[model].name)

    def _announce(self, name: str) -> None:
        """The scheduler knows a model by its id, and the job service by its name."""
        named = (model.id for model in self.pools.models.values() if model.name == name)
        self.updates.put_nowait(m.Serving(any(map(self.scheduler.serving, named)), name))

    def _changing(self, job: m.JobId) -> Execution:
        self.updates.put_nowait(execution := self._executions[job])
        return execution

    def _share_cores(self, decisions: list[m.Decision], left: m.WorkerId | None) -> None:
        """`left` is a worker that may have become idle."""
        placement, threads = self.pools.placement, dict[m.WorkerId, int]()
        retired = [d.loss.worker for d in decisions if isinstance(d, m.Retire)]
        for name in [*retired, left] if left else retired:
            if not self.scheduler.active(name):
                threads |= self._cores.vacate(name)
                self._core_changes.announce()
        given = {d.worker: None for d in decisions if isinstance(d, m.HandOut)}
        for name in (name for name in given if self.pools.worker(name).device == "cpu"):
            node = placement.nodes[placement.devices[name].node]
            threads |= self._cores.occupy(name, node.id, int(node.cores))
        for name, count in threads.items():
            if self.scheduler.active(name):
                self.pools.worker(name).set_threads(count, with_its_work=name in given)

    # Calls to workers

    async def _run(self, worker: WorkerHandle, hand_out: m.HandOut, execution: Execution) -> None:
        if self._cores.is_waiting(worker.id):
            is_urgent = hand_out.pass_order or execution.spec.demand.priority > 0
            await self._wait_for_a_core(worker.id, 0 if is_urgent else LONGEST_WAIT)
        attempt, sample = hand_out.attempt, execution.samples[hand_out.samples[0]]
        plain = execution.assignment(attempt, hand_out.samples[0], worker)
        order, kills = hand_out.pass_order, hand_out.memory_kills
        assignment = replace(plain, pass_order=order, memory_kills=kills)
        last_stage, payload = Stage.DECODER in execution.model.stages[worker.id.stage], None
        try:
            source = [sample.payload, sample.cursor]
            payload, header = await transfers.run(worker.client, assignment, source)
            is_file = isinstance(header, Receipt) and last_stage and not header.paused
            if is_file:
                wanted = functools.partial(self._is_wanted, execution)
                payload = await transfers.collect(
                    worker.client, attempt, payload, self._spool, wanted
                )
        except WorkerRaised as raised:
            header = Failure(JobError("generation_failed", f"{worker.id}: {raised.detail}"))
        except PayloadLost:
            header = Restart.TENSORS_LOST
        self._charge(worker, header, execution)
        outcome, end = _outcome(attempt, header)
        self._timeline.end(attempt, end)
        counters = worker.counters
        counters.moved_bytes += header.size if isinstance(header, Receipt) and not is_file else 0
        counters.preemptions += (
            end is SpanEnd.PAUSED and self.scheduler.state(worker.id) != "draining"
        )
        counters.completed += end is SpanEnd.FINISHED
        if end is SpanEnd.FINISHED and self._is_wanted(execution):
            worker.note_loaded(execution.model)
        self._tell(outcome, payload, header)
        if self._is_wanted(execution):
            self._wake(execution.model)

    def _charge(self, worker: WorkerHandle, header: Header, execution: Execution) -> None:
        if not isinstance(header, Restart) and header.metered:
            self._note_busy(worker, header.metered.busy_seconds)
            for attempt, seconds in header.metered.spent:
                execution.charge(attempt, seconds)

    def _note_busy(self, worker: WorkerHandle, seconds: float) -> None:
        if (more := seconds - worker.counters.busy_seconds) > 0:
            worker.counters.busy_seconds = seconds
            self.busy_seconds += more

    async def _wait_for_a_core(self, worker: m.WorkerId, seconds: float) -> None:
        try:
            async with asyncio.timeout(seconds):
                await self._core_changes.until(lambda: not self._cores.is_waiting(worker))
        except TimeoutError:
            self._cores.stop_waiting(worker)
            self._core_changes.announce()

    async def _follow_steps(self, worker: WorkerHandle) -> None:
        async for reports in worker.client.progress():
            for report in reports:
                if isinstance(report, m.Metered):
                    self._note_busy(worker, report.busy_seconds)
                    for attempt, seconds in report.spent:
                        if hand_out := self.scheduler.wanted(attempt):
                            self._executions[hand_out.job].charge(attempt, seconds)
                elif not isinstance(report, m.Stepped):
                    self._hear_of_team(report)
                elif hand_out := self.scheduler.wanted(report.attempt):
                    [sample] = hand_out.samples
                    self._changing(hand_out.job).advance(sample, report.step, report.steps)
                    self._tell(report)

    def _hear_of_team(self, report: m.Shared | m.TeamFailed) -> None:
        if isinstance(report, m.Shared):
            self._timeline.help(report.worker, report.helpers, report.elapsed)
        else:
            self._timeline.end_help(report.worker)
            log.warning("%s goes on without its peers: %s", report.worker, report.reason)
        self._tell(report)

    async def _abort(self, worker: WorkerHandle, attempt: int) -> None:
        """One operation cannot be interrupted. Waiting for it must not cost more than a restart."""
        patience = max(LEAST_ABORT_SECONDS, worker.startup.seconds / 2)
        if not await worker.client.call(Worker.abort, attempt, patience):
            self._tell(m.WorkerLost(worker.id, m.Cause.STUCK))

    async def _save(self, worker: WorkerHandle, attempt: int) -> None:
        try:
            cursor, receipt = await worker.client.request(Worker.save, attempt)
        except WorkerRaised as raised:
            # The sample can do without. Its worker and its batch mates are not to pay for it.
            return log.warning("%s could not save a cursor: %s", worker.id, raised.detail)
        if receipt:
            worker.counters.moved_bytes += receipt.size
            self._tell(m.Saved(attempt, receipt.step, receipt.size), cursor, receipt)

    async def _ping(self, worker: WorkerHandle) -> None:
        before, (heartbeat, stats) = (
            worker.counters.stats,
            await worker.client.call(Worker.ping, worker.id),
        )
        worker.counters.stats = stats
        self._note_busy(worker, stats.busy_seconds if stats else 0)
        self._tell(heartbeat)
        learned, model = stats and stats.batch_size, worker.startup.first_model
        if (
            learned
            and learned != (before and before.batch_size)
            and model
            and worker.startup.identity
        ):
            self._tasks.spawn(self.pools.batch_sizes.keep(model, worker.startup.identity, learned))

    async def _preview(
        self,
        preview: m.Preview,
        execution: Execution,
        denoiser: WorkerHandle,
        decoder: WorkerHandle,
    ) -> None:
        """Whatever goes wrong, it costs only the preview. Lost workers are noticed elsewhere."""
        [index] = preview.hand_out.samples
        with contextlib.suppress(WorkerError):
            work, taken = await denoiser.client.request(Worker.estimate, preview.hand_out.attempt)
            if taken and self._is_wanted(execution):
                plain = execution.assignment(preview.attempt, index, decoder)
                assignment = plain.as_preview(taken.size)
                media, header = await transfers.run(decoder.client, assignment, [work, None])
                self._charge(decoder, header, execution)
                if isinstance(header, Receipt):
                    execution.show(index, taken, (await decoder.client.fetch(media)).outputs[0])
                    self.updates.put_nowait(execution)
        self._tell(m.Previewed(preview.decoder))


def _outcome(attempt: int, header: Header) -> tuple[m.Outcome, SpanEnd]:
    match header:
        case Restart():
            return m.TensorsLost(attempt), SpanEnd.LOST
        case Failure(error, shared) if error.code == "out_of_memory":
            return m.OutOfMemory(attempt, shared), SpanEnd.FAILED
        case Failure():
            return m.Failed(attempt), SpanEnd.FAILED
        case Receipt(paused=True):
            return m.Paused(attempt), SpanEnd.PAUSED
    return m.Finished(attempt, header.tokens), SpanEnd.FINISHED
