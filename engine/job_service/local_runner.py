"""Running jobs on this engine's own coordinator."""

import asyncio
import logging
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from dispatch.messages import Ending, JobId, Serving
from engine.errors import JobError
from engine.job_service import refusals
from engine.job_service.live_job import LiveJob, LiveJobs
from engine.jobs import Status
from engine.requests.catalog import ListedModel
from engine.requests.intake import prepare_spec
from engine.requests.request import Request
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
        self, live: LiveJobs, coordinator: Coordinator, tasks: Tasks, traces: "Traces | None"
    ) -> None:
        self.live, self._coordinator, self._tasks, self._traces = live, coordinator, tasks, traces
        self._executions: dict[JobId, Execution] = {}
        self._closing = False

    async def start(self, job: LiveJob, spec: Spec) -> None:
        if not self._closing and not job.outcome:
            name = job.entry.request.get("request_id", job.id.name)
            self._executions[job.id] = self._coordinator.submit(spec, name)
        self._tasks.spawn(self._stop_when_ended(job))

    async def keep_following(self) -> None:
        while True:
            update = await self._coordinator.updates.get()
            if isinstance(update, Serving):
                self.live.set_serving(update.serving, update.model)
            elif (
                self._executions.get(job_id := update.spec.demand.job) is update
                and job_id in self.live
            ):
                self._apply(self.live[job_id], update)
            del update  # It may hold the last job's files.

    async def resume(self, model: ListedModel) -> None:
        """Run the stored jobs of a model that has loaded, and then accept new ones."""
        restored = self._unfinished(model.name)
        for job in restored:
            await asyncio.sleep(0)  # There may be thousands, and requests are answered meanwhile.
            try:
                spec = await prepare_spec(Request.parse(job.entry.request, {}), job.id, model)
            except JobError as error:
                self.live.end(job, Status.FAILED, error)
            if not self._closing and not job.outcome:
                self.live.admit(
                    spec.demand, job.entry.request.get("lease_seconds"), spec.recipe.loras
                )
                await self.start(job, spec)
        if restored:
            log.info("resuming %d stored jobs", len(restored))
        self.live.admission.accepting = not self._closing

    async def finish(self, model: str) -> None:
        """Return once the coordinator has no job left of a model that takes no new ones."""
        await _all_ended(self._unfinished(model))
        for execution in [e for e in self._executions.values() if e.model.name == model]:
            self._coordinator.withdraw(execution)

    def _unfinished(self, model: str) -> list[LiveJob]:
        return [job for job in self.live.values() if job.entry.model == model and not job.outcome]

    def fail_waiting(self, model: str) -> None:
        for job in self._unfinished(model):
            self.live.end(job, Status.FAILED, refusals.model_gone(model))

    async def take(
        self, request: Request, job_id: JobId, model: ListedModel, warnings: Sequence[str]
    ) -> LiveJob:
        """Run a settled request that was admitted elsewhere, and is stored there."""

        async def release() -> None:
            await job.ended.wait()
            self.live.forget(job)
            self.live.publish(job)

        model.require_ready()
        spec = await prepare_spec(request, job_id, model)
        model.require_ready()
        if not self.live.admission.accepting or job_id in self.live:
            raise refusals.closed()
        fields = request.model_dump(exclude_defaults=True)
        entry = Entry(job_id, model.name, fields, False, "", time.time())
        job = self.live.enter(entry, (*warnings, *spec.output_spec.warnings))
        self.live.admit(spec.demand, None, spec.recipe.loras)
        await self.start(job, spec)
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

    def _apply(self, job: LiveJob, execution: Execution) -> None:
        self.live.advance(job, execution.progress())
        for sample, preview in execution.previews.items():
            self.live.show(job, sample, *preview)
        if execution.end and execution.end.ending is Ending.SUCCEEDED:
            outputs = map(execution.output, range(len(execution.samples)))
            self.live.end(job, Status.SUCCEEDED, outputs=outputs)
        elif execution.end:
            self.live.end(
                job, Status.FAILED, execution.error or refusals.given_up(execution.end.loss)
            )

    async def _stop_when_ended(self, job: LiveJob) -> None:
        """It may end from outside too: it can be cancelled, or wait too long."""
        await job.ended.wait()
        if execution := self._executions.pop(job.id, None):
            self._coordinator.withdraw(execution)
        if self._traces and job.outcome:
            self._traces.send(job.entry, job.outcome, execution.spans if execution else ())

    def _set_aside(self, jobs: list[LiveJob]) -> None:
        # The newest go first, so that no slot that comes free is given to one of the others.
        for job in reversed(jobs):
            if not job.entry.detached:
                self.live.end(job, Status.FAILED, refusals.closed())
            if execution := self._executions.get(job.id):
                self._coordinator.withdraw(execution)


async def _all_ended(jobs: list[LiveJob]) -> None:
    for job in jobs:
        await job.ended.wait()
