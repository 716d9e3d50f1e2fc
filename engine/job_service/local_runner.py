"""The ledger of an engine, whose jobs run on its own coordinator."""

import asyncio
import logging
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from dispatch.admission.admission import Admission
from dispatch.messages import JobId
from engine.config import Config
from engine.errors import JobError
from engine.job_service import refusals
from engine.job_service.live_job import LiveJob
from engine.job_service.service import Ledger
from engine.jobs import Status
from engine.models.catalog import LocalCatalog, ServedModel
from engine.requests.catalog import State
from engine.requests.request import Request
from engine.requests.spec import Spec
from engine.runtime.coordinator import Coordinator
from engine.store import Entry, JobStore
from engine.tasks import Tasks

if TYPE_CHECKING:
    from engine.telemetry.traces import Traces

log = logging.getLogger(__name__)


class LocalLedger(Ledger[LiveJob]):
    catalog: LocalCatalog

    def __init__(
        self,
        config: Config,
        catalog: LocalCatalog,
        store: JobStore,
        tasks: Tasks,
        traces: "Traces | None" = None,
    ) -> None:
        admission = Admission(config.max_queue, config.max_wait, config.order)
        super().__init__(config, admission, catalog, store, tasks)
        self._coordinator: Coordinator | None = None
        self._traces = traces
        self._closing = False

    async def restore(self) -> None:
        """Its jobs can be read and cancelled while their models load."""
        for row in await self.store.unfinished():
            job = self._enter(LiveJob(row.entry, self.admission))
            job.serial = row.serial
            if not row.entry.detached:
                job.end(Status.CANCELLED)
            self._tasks.spawn(self._see_out(job))
        await super().restore()

    @property
    def loras_in_use(self) -> set[str]:
        return {lora.digest for job in self.live.values() for lora in job.loras}

    def open(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        for job in self.live.values():
            if not self.catalog.get(job.entry.model):
                job.end(Status.FAILED, refusals.model_gone(job.entry.model))

    async def resume(self, model: ServedModel) -> None:
        """Take up the model's stored jobs, and then new ones."""
        restored = self._unfinished(model)
        for job in restored:
            # There may be thousands, and requests are being answered meanwhile.
            await asyncio.sleep(0)
            try:
                spec = await self._intake.specify(
                    Request.parse(job.entry.request, {}), job.id, model
                )
            except JobError as error:
                job.end(Status.FAILED, error)
            if self._coordinator and not self._closing and not job.outcome:
                job.loras = spec.recipe.loras
                self._admit(spec.demand, job.entry.request.get("lease_seconds"))
                self._coordinator.submit(job, spec)
        if restored:
            log.info("resuming %d stored jobs", len(restored))
        model.state, self.admission.accepting = State.READY, not self._closing

    async def finish(self, model: ServedModel) -> None:
        """Wait for the jobs of a model that takes no new ones."""
        for job in self._unfinished(model):
            if not model.deployment:
                job.end(Status.FAILED, refusals.model_gone(model.name))
            await job.ended.wait()

    def _unfinished(self, model: ServedModel) -> list[LiveJob]:
        return [j for j in self.live.values() if j.entry.model == model.name and not j.outcome]

    async def take(
        self, request: Request, job_id: JobId, model: ServedModel, warnings: Sequence[str]
    ) -> LiveJob:
        """Run a settled request that was admitted elsewhere, and is kept there."""
        model.require_ready()
        spec = await self._intake.specify(request, job_id, model)
        model.require_ready()
        if not (self._coordinator and self.admission.accepting) or job_id in self.live:
            raise refusals.closed()
        fields = request.model_dump(exclude_defaults=True)
        entry = Entry(job_id, model.name, fields, False, "", time.time())
        job = self._enter(self._new_job(entry, (*warnings, *spec.output_spec.warnings), spec))
        self._admit(spec.demand, None)
        self._coordinator.submit(job, spec)
        self._tasks.spawn(self._see_off(job))
        return job

    async def drain(self, grace: float, hurry: asyncio.Event) -> None:
        """Stop admitting, give running jobs time to finish, and keep the rest for later."""
        self.admission.accepting, self._closing = False, True
        for model in self.catalog:
            self.set_serving(False, model.name)
        self._set_aside([job for job in self.live.values() if job.status is Status.QUEUED])
        running = [job for job in self.live.values() if job.status is Status.RUNNING]
        if running and not hurry.is_set():
            log.info("waiting up to %g s for %d running jobs", grace, len(running))
            waits = [asyncio.create_task(_all_ended(running)), asyncio.create_task(hurry.wait())]
            await asyncio.wait(waits, timeout=grace, return_when=asyncio.FIRST_COMPLETED)
            for wait in waits:
                wait.cancel()
        self._set_aside(list(self.live.values()))
        self._coordinator = None
        await self._shelve()

    def _set_aside(self, jobs: list[LiveJob]) -> None:
        # The newest first, so that no slot that comes free is given to one of the others.
        for job in reversed(jobs):
            if not job.entry.detached:
                job.end(Status.FAILED, refusals.closed())
            if self._coordinator:
                self._coordinator.withdraw(job.id)

    def _new_job(self, entry: Entry, warnings: Sequence[str], spec: Spec) -> LiveJob:
        job = LiveJob(entry, self.admission, warnings)
        job.loras = spec.recipe.loras
        return job

    async def _accept(self, job: LiveJob, spec: Spec) -> None:
        # Only a detached job runs again after a restart.
        await self._store(job, keep_pictures=job.entry.detached)
        if self._coordinator and self.admission.accepting and not job.outcome:
            self._coordinator.submit(job, spec)

    async def _see_off(self, job: LiveJob) -> None:
        await job.ended.wait()
        self._trace(job)
        self._forget(job)
        job.publish()
        job.saving_tried.set()

    async def _see_out(self, job: LiveJob) -> None:
        await job.ended.wait()
        self._trace(job)
        await super()._see_out(job)

    def _trace(self, job: LiveJob) -> None:
        if self._traces and job.outcome:
            self._traces.send(job.entry, job.outcome, job.spans)

    def _stop(self, job: LiveJob, status: Status, error: JobError | None = None) -> None:
        if not job.outcome and self._coordinator:
            self._coordinator.withdraw(job.id)
        job.end(status, error)


async def _all_ended(jobs: list[LiveJob]) -> None:
    for job in jobs:
        await job.ended.wait()
