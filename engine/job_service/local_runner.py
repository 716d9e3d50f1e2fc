"""Running jobs on this engine's own coordinator."""

import asyncio
import logging
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from dispatch.messages import JobId, Serving
from engine.errors import JobError
from engine.job_service import refusals
from engine.job_service.chain import Chain
from engine.job_service.live_job import LiveJob, LiveJobs
from engine.job_service.signing import Signer
from engine.jobs import Output, Status
from engine.requests.adapters import OwnLora
from engine.requests.catalog import Catalog, ListedModel
from engine.requests.intake import prepare_plan
from engine.requests.phases import Plan
from engine.requests.reader import Uploaded
from engine.requests.request import Request, models_of
from engine.requests.spec import Spec
from engine.runtime.coordinator import Coordinator
from engine.runtime.deployment import Deployment
from engine.runtime.execution import Execution
from engine.store import Entry
from engine.tasks import Changes, Tasks
from stages.errors import one_line
from stages.media.provenance import SourceType

if TYPE_CHECKING:
    from engine.telemetry.traces import Traces

log = logging.getLogger(__name__)


class LocalRunner:
    """Submits live jobs to the coordinator and passes its updates on, on the event loop."""

    may_resend = False

    def __init__(
        self,
        catalog: Catalog[ListedModel],
        live: LiveJobs,
        coordinator: Coordinator,
        tasks: Tasks,
        traces: "Traces | None",
        signer: Signer | None,
    ) -> None:
        self.live, self._coordinator, self._tasks, self._traces = live, coordinator, tasks, traces
        self._catalog, self._signer = catalog, signer
        self._chains: dict[LiveJob, Chain] = {}
        self._jobs: dict[Execution, LiveJob] = {}
        self._loaded: set[str] = set()
        self._deployments: dict[ListedModel, Deployment] = {}
        self._holding: set[ListedModel] = set()
        self._changes = Changes()
        self._closing = False

    async def start(self, job: LiveJob, plan: Plan) -> None:
        if self._holding.isdisjoint(plan.models):
            self._begin(job, plan)
        else:
            self._tasks.spawn(self._begin_later(job, plan))
        self._tasks.spawn(self._stop_when_ended(job))

    async def keep_following(self) -> None:
        while True:
            update = await self._coordinator.updates.get()
            if isinstance(update, Serving):
                self.live.set_serving(update.serving, update.model)
            elif update in self._jobs:
                self._apply(self._jobs[update])
            del update  # It may hold the last job's files.

    def add(self, model: ListedModel, deployment: Deployment) -> None:
        """Jobs that were held for its sake look again, once the caller has given it the name."""
        self._deployments[model] = deployment
        self._changes.announce()

    async def resume(self, model: ListedModel) -> None:
        """Run the stored jobs that waited for this model to load, and then accept new ones."""
        self._loaded.add(model.name)
        restored = [job for job in self._unfinished(model.name) if job.entry.models <= self._loaded]
        for job in restored:
            await asyncio.sleep(0)  # There may be thousands, and requests are answered meanwhile.
            try:
                plan = await self._plan_again(job, job.uploaded)
            except JobError as error:
                self.live.end(job, Status.FAILED, error)
            if not self._closing and not job.outcome:
                self.live.admit(plan.demand, job.entry.request.get("lease_seconds"), plan)
                await self.start(job, plan.on_disk())
        if restored:
            log.info("resuming %d stored jobs", len(restored))
        self.live.admission.accepting = not self._closing

    async def finish(self, model: ListedModel) -> None:
        """Return once the coordinator has no job left of a model that takes no new ones."""
        if self._catalog.get(model.name) is model:
            self._loaded.discard(model.name)
            await _all_ended(self._unfinished(model.name))
        for job in list(self.live.values()):
            await job.changes.until(lambda: job.outcome or model not in job.models)  # noqa: B023
        deployment = self._deployments.pop(model, None)
        self._holding.discard(model)
        for execution in [e for e in self._jobs if e.model is deployment]:
            self._coordinator.withdraw(execution)

    async def hold(self, model: ListedModel) -> None:
        """Keep the model's new jobs waiting, and return once those that it has begun have ended.

        They wait until `release`, or until another model has its name, and then go to that one.
        """
        self._holding.add(model)
        await self._changes.until(lambda: not any(model in job.models for job in self._chains))

    def release(self, model: ListedModel) -> None:
        self._holding.discard(model)
        self._changes.announce()

    def is_holding(self, model: ListedModel) -> bool:
        return model in self._holding

    def _unfinished(self, model: str) -> list[LiveJob]:
        return [job for job in self.live.values() if model in job.entry.models and not job.outcome]

    def fail_waiting(self, model: str) -> None:
        for job in self._unfinished(model):
            self.live.end(job, Status.FAILED, refusals.model_gone(model))

    async def take(
        self,
        request: Request,
        job_id: JobId,
        model: ListedModel,
        warnings: Sequence[str],
        uploaded: Uploaded,
        on_disk: bool,
        own_loras: Sequence[OwnLora] = (),
    ) -> LiveJob:
        """Run a settled request that was admitted elsewhere, and is stored there."""

        async def release() -> None:
            await job.ended.wait()
            self.live.forget(job)
            self.live.publish(job)

        model.require_ready()
        fields = request.model_dump(exclude_defaults=True)
        plan = await prepare_plan(request, job_id, model, self._catalog, uploaded, None, own_loras)
        plan = plan.on_disk() if on_disk else plan
        self._catalog.require_together(models_of(fields, model.name))
        if not self.live.admission.accepting or job_id in self.live:
            raise refusals.closed()
        entry = Entry(job_id, model.name, fields, False, "", time.time(), tuple(own_loras))
        job = self.live.enter(entry, (*warnings, *plan.warnings))
        self.live.admit(plan.demand, None, plan)
        await self.start(job, plan)
        self._tasks.spawn(release())
        return job

    async def drain(self, grace: float, hurry: asyncio.Event) -> None:
        """Stop admitting, give running jobs time to finish, and keep the rest for later."""
        self.live.admission.accepting, self._closing = False, True
        for model in self._coordinator.pools.names:
            self.live.set_serving(False, model)
        self._set_aside([job for job in self.live.values() if job.status is Status.QUEUED])
        running = [job for job in self.live.values() if job.status is Status.RUNNING]
        if running and not hurry.is_set():
            log.info("waiting up to %g s for %d running jobs", grace, len(running))
            waits = [asyncio.create_task(_all_ended(running)), asyncio.create_task(hurry.wait())]
            await asyncio.wait(waits, timeout=grace, return_when=asyncio.FIRST_COMPLETED)
            for wait in waits:
                wait.cancel()
        self._set_aside(list(self.live.values()))
        await self.live.shelve()

    def _begin(self, job: LiveJob, plan: Plan) -> None:
        def submit(spec: Spec) -> Execution:
            name = job.entry.request.get("request_id", job.id.name)
            execution = self._coordinator.submit(spec, deployments[spec.demand.model], name)
            self._jobs[execution] = job
            return execution

        if not self._closing and not job.outcome:
            deployments = {model.name: self._deployments[model] for model in plan.models}
            self._chains[job] = Chain(plan, submit)

    async def _begin_later(self, job: LiveJob, plan: Plan) -> None:
        def held() -> set[ListedModel]:
            return self._holding.intersection(plan.models)

        def is_replaced() -> bool:
            return any(self._catalog.get(model.name) is not model for model in held())

        on_disk = plan.specs[-1].output_spec.on_disk
        while held() and not job.outcome:
            await self._changes.until(lambda: job.outcome or not held() or is_replaced())
            if is_replaced() and not job.outcome:
                try:
                    plan = await self._plan_again(job, plan.uploaded)
                except JobError as error:
                    return self.live.end(job, Status.FAILED, error)
                self.live.note_planned(job, plan := plan.on_disk() if on_disk else plan)
        return self._begin(job, plan)

    async def _plan_again(self, job: LiveJob, uploaded: Uploaded) -> Plan:
        request, first = Request.parse(job.entry.request, {}), self._catalog.find(job.entry.model)
        own = job.entry.own_loras
        return await prepare_plan(request, job.id, first, self._catalog, uploaded, None, own)

    def _apply(self, job: LiveJob) -> None:
        if job.outcome:
            return
        chain = self._chains[job]
        self.live.advance(job, progress := chain.progress())
        for preview in chain.previews(progress.steps):
            self.live.show(job, *preview)
        try:
            outputs = chain.go_on()
        except JobError as error:
            return self.live.end(job, Status.FAILED, error)
        if outputs and self._signer:
            self._withdraw(job)
            self._tasks.spawn(self._sign(job, outputs, self._signer, chain.last_spec))
        elif outputs:
            self.live.end(job, Status.SUCCEEDED, outputs=outputs)
        return None

    async def _sign(self, job: LiveJob, outputs: list[Output], signer: Signer, spec: Spec) -> None:
        how = spec.demand.model, spec.output_spec.source_type or SourceType.GENERATED
        try:
            signed = [await asyncio.to_thread(signer.sign, output, *how) for output in outputs]
        except Exception as error:
            problem = f"an output could not be signed: {one_line(error)}"
            self.live.end(job, Status.FAILED, JobError("generation_failed", problem))
        else:
            self.live.end(job, Status.SUCCEEDED, outputs=signed)

    async def _stop_when_ended(self, job: LiveJob) -> None:
        """It may end from outside too: it can be cancelled, or wait too long."""
        await job.ended.wait()
        self._withdraw(job)
        chain = self._chains.pop(job, None)
        self._changes.announce()
        if self._traces and job.outcome:
            self._traces.send(job.entry, job.outcome, chain.spans if chain else ())

    def _withdraw(self, job: LiveJob) -> None:
        for execution in self._chains[job].executions if job in self._chains else ():
            self._coordinator.withdraw(execution)
            self._jobs.pop(execution, None)

    def _set_aside(self, jobs: list[LiveJob]) -> None:
        # The newest go first, so that no slot that comes free is given to one of the others.
        for job in reversed(jobs):
            if not job.entry.detached:
                self.live.end(job, Status.FAILED, refusals.closed())
            self._withdraw(job)


async def _all_ended(jobs: list[LiveJob]) -> None:
    for job in jobs:
        await job.ended.wait()
