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
from engine.jobs import Status
from engine.requests.catalog import Catalog, ListedModel
from engine.requests.intake import prepare_plan
from engine.requests.phases import Plan
from engine.requests.reader import Uploaded
from engine.requests.request import Request, models_of
from engine.requests.spec import Spec
from engine.runtime.coordinator import Coordinator
from engine.runtime.execution import Execution
from engine.store import Entry
from engine.tasks import Tasks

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
    ) -> None:
        self.live, self._coordinator, self._tasks, self._traces = live, coordinator, tasks, traces
        self._catalog = catalog
        self._chains: dict[LiveJob, Chain] = {}
        self._jobs: dict[Execution, LiveJob] = {}
        self._loaded: set[str] = set()
        self._closing = False

    async def start(self, job: LiveJob, plan: Plan) -> None:
        def submit(spec: Spec) -> Execution:
            execution = self._coordinator.submit(
                spec, job.entry.request.get("request_id", job.id.name)
            )
            self._jobs[execution] = job
            return execution

        if not self._closing and not job.outcome:
            self._chains[job] = Chain(plan, submit)
        self._tasks.spawn(self._stop_when_ended(job))

    async def keep_following(self) -> None:
        while True:
            update = await self._coordinator.updates.get()
            if isinstance(update, Serving):
                self.live.set_serving(update.serving, update.model)
            elif update in self._jobs:
                self._apply(self._jobs[update])
            del update  # It may hold the last job's files.

    async def resume(self, model: ListedModel) -> None:
        """Run the stored jobs that waited for this model to load, and then accept new ones."""
        self._loaded.add(model.name)
        restored = [job for job in self._unfinished(model.name) if job.entry.models <= self._loaded]
        for job in restored:
            await asyncio.sleep(0)  # There may be thousands, and requests are answered meanwhile.
            try:
                request, first = (
                    Request.parse(job.entry.request, {}),
                    self._catalog.find(job.entry.model),
                )
                plan = await prepare_plan(request, job.id, first, self._catalog, job.uploaded)
            except JobError as error:
                self.live.end(job, Status.FAILED, error)
            if not self._closing and not job.outcome:
                self.live.admit(plan.demand, job.entry.request.get("lease_seconds"), plan.loras)
                await self.start(job, plan.on_disk())
        if restored:
            log.info("resuming %d stored jobs", len(restored))
        self.live.admission.accepting = not self._closing

    async def finish(self, model: str) -> None:
        """Return once the coordinator has no job left of a model that takes no new ones."""
        self._loaded.discard(model)
        await _all_ended(self._unfinished(model))
        for execution in [e for e in self._jobs if e.model.name == model]:
            self._coordinator.withdraw(execution)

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
    ) -> LiveJob:
        """Run a settled request that was admitted elsewhere, and is stored there."""

        async def release() -> None:
            await job.ended.wait()
            self.live.forget(job)
            self.live.publish(job)

        model.require_ready()
        fields = request.model_dump(exclude_defaults=True)
        plan = await prepare_plan(request, job_id, model, self._catalog, uploaded)
        plan = plan.on_disk() if on_disk else plan
        self._catalog.require_together(models_of(fields, model.name))
        if not self.live.admission.accepting or job_id in self.live:
            raise refusals.closed()
        entry = Entry(job_id, model.name, fields, False, "", time.time())
        job = self.live.enter(entry, (*warnings, *plan.warnings))
        self.live.admit(plan.demand, None, plan.loras)
        await self.start(job, plan)
        self._tasks.spawn(release())
        return job

    async def drain(self, grace: float, hurry: asyncio.Event) -> None:
        """Stop admitting, give running jobs time to finish, and keep the rest for later."""
        self.live.admission.accepting, self._closing = False, True
        for model in self._coordinator.pools.models:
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

    def _apply(self, job: LiveJob) -> None:
        if job.outcome:
            return
        chain = self._chains[job]
        self.live.advance(job, progress := chain.progress())
        for preview in chain.previews(progress.steps):
            self.live.show(job, *preview)
        try:
            if outputs := chain.go_on():
                self.live.end(job, Status.SUCCEEDED, outputs=outputs)
        except JobError as error:
            self.live.end(job, Status.FAILED, error)

    async def _stop_when_ended(self, job: LiveJob) -> None:
        """It may end from outside too: it can be cancelled, or wait too long."""
        await job.ended.wait()
        self._withdraw(job)
        chain = self._chains.pop(job, None)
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
