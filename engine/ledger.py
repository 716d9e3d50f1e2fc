"""The one way in: every job is admitted, stored, run and recorded here."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

from dispatch.admission import Admission, Tenant
from dispatch.messages import JobId, Stage, Submitted
from engine import refusals
from engine.catalog import Catalog, Served, State
from engine.config import Config
from engine.coordinator import Coordinator
from engine.errors import JobError
from engine.intake import Intake, check_adapters, check_model, picture_bytes
from engine.jobs import Status
from engine.live_job import LiveJob
from engine.request import Request
from engine.spec import Spec
from engine.store import Entry, JobStore, Row, StoreError
from engine.tasks import Tasks
from engine.webhooks import Webhooks

log = logging.getLogger(__name__)

PRUNE_SECONDS = 60


class Ledger:
    """A job is *detached* if it is to run whether or not its submitter stays connected."""

    def __init__(self, config: Config, store: JobStore, tasks: Tasks) -> None:
        self.admission = Admission(config.max_queue, config.max_wait, config.order)
        self.store = store
        self.live: dict[JobId, LiveJob] = {}
        self.catalog = Catalog(config, store.folder.path)
        self._intake = Intake()
        self._config = config
        self._tasks = tasks
        secret = config.webhook_secret and config.webhook_secret.get_secret_value()
        self._webhooks = Webhooks(config.webhook_host, secret or None, store.folder.path)
        self._storing: dict[JobId, asyncio.Event] = {}
        self._coordinator: Coordinator | None = None
        self._closing = False
        self._checking = 0
        self._timer: asyncio.TimerHandle | None = None

    async def restore(self) -> None:
        """Take up what the last server left. It can be read and cancelled while the model loads."""
        for row in await self.store.webhooks_due():
            self._tasks.spawn(self._call_back(row))
        for row in await self.store.unfinished():
            job = self.live[row.entry.id] = LiveJob(row.entry, self.admission)
            job.serial = row.serial
            if not row.entry.detached:
                job.end(Status.CANCELLED)
            self._tasks.spawn(self._see_out(job))
        self._tasks.spawn(self._keep_pruning())

    @property
    def loras_in_use(self) -> set[str]:
        return {lora.digest for job in self.live.values() for lora in job.loras}

    def open(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        for job in self.live.values():
            if not self.catalog.get(job.entry.model):
                job.end(Status.FAILED, refusals.model_gone(job.entry.model))

    async def resume(self, model: Served) -> None:
        """Take up the model's stored jobs, and then new ones."""
        restored = self._unfinished(model)
        for job in restored:
            try:
                spec = await self._intake.specify(
                    Request.parse(job.entry.request, {}), job.id, model
                )
            except JobError as error:
                job.end(Status.FAILED, error)
            if self._coordinator and not self._closing and not job.outcome:
                job.loras = spec.recipe.loras
                self._admit(spec, job.entry.request.get("lease_seconds"))
                self._coordinator.submit(job, spec)
        if restored:
            log.info("resuming %d stored jobs", len(restored))
        model.state, self.admission.accepting = State.READY, not self._closing

    async def finish(self, model: Served) -> None:
        """Wait for the jobs of a model that takes no new ones."""
        for job in self._unfinished(model):
            if not model.deployment:
                job.end(Status.FAILED, refusals.model_gone(model.name))
            await job.ended.wait()

    def _unfinished(self, model: Served) -> list[LiveJob]:
        return [j for j in self.live.values() if j.entry.model == model.name and not j.outcome]

    async def submit(
        self,
        request: Request,
        tenant: Tenant,
        base_url: str,
        detached: bool,
        warnings: Sequence[str] = (),
    ) -> LiveJob:
        """Return once the job is stored, or raise why it is refused."""
        request = request.settled()
        if not self.admission.accepting:
            raise refusals.closed()
        model = self.catalog.find(request.model)
        check_model(model, tenant)
        model.require_ready()
        if request.webhook_url is not None:
            self._webhooks.check(request.webhook_url)
        job_id = JobId(tenant.name, str(request.request_id))
        stored = request.model_dump(exclude_defaults=True)
        check_adapters(request, tenant)
        if size := picture_bytes(stored):
            # A full queue is to say so before any picture is decoded.
            self._refuse(Submitted(job_id, priority=request.priority, model=model.name), tenant)
        with self._holding(size):
            spec = await self._intake.specify(request, job_id, model)
        model.require_ready()
        self._refuse(spec.demand, tenant)
        warnings = *warnings, *spec.rendition.warnings
        if request.previews and model.deployment and Stage.DECODER not in model.deployment.route:
            warnings = *warnings, "there are no previews, as the decoders have no pool of their own"

        # Someone who waits for the answer in one piece has a connection, which serves as a lease.
        self._admit(spec, request.lease_seconds if detached or request.stream else None)
        entry = Entry(job_id, model.name, stored, detached, base_url, time.time())
        job = self.live[job_id] = LiveJob(entry, self.admission, warnings)
        job.loras = spec.recipe.loras
        storing = self._storing[job_id] = asyncio.Event()
        self._tasks.spawn(self._see_in(job, spec))
        try:
            await storing.wait()
        except asyncio.CancelledError:
            self.hang_up(job)
            raise
        if job.serial is None:
            assert job.outcome and job.outcome.error
            raise job.outcome.error
        return job

    async def find(self, job_id: JobId) -> LiveJob | Row:
        if storing := self._storing.get(job_id):
            await storing.wait()
        if found := self.live.get(job_id) or await self.store.get(job_id):
            return found
        raise JobError("not_found", "there is no job with this id")

    async def cancel(self, job_id: JobId) -> LiveJob | Row:
        if job_id not in self.live:
            # Before the look-up, during which the submit could arrive.
            self.admission.cancel_early(job_id, time.monotonic())
        found = await self.find(job_id)
        self.admission.forget_early_cancel(job_id)
        return await self._cancel(found)

    async def _cancel(self, found: LiveJob | Row) -> LiveJob | Row:
        if isinstance(found, LiveJob):
            self._stop(found, Status.CANCELLED)
            await found.saving_tried.wait()
        return found

    async def delete(self, job_id: JobId) -> None:
        found = await self._cancel(await self.find(job_id))
        assert found.serial
        await self.store.delete(found.serial)
        if isinstance(found, LiveJob):
            self._forget(found)

    def hang_up(self, job: LiveJob) -> None:
        """Nobody waits for this job any more."""
        if not job.entry.detached:
            self._stop(job, Status.CANCELLED)

    def renew(self, job_id: JobId) -> None:
        self.admission.renew(job_id, time.monotonic())

    def set_serving(self, serving: bool, model: str) -> None:
        self.admission.set_serving(serving, time.monotonic(), model)
        self._set_timer()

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
        for job in list(self.live.values()):
            if job.outcome:
                await job.saving_tried.wait()
            job.shelve()

    def _set_aside(self, jobs: list[LiveJob]) -> None:
        # The newest first, so that no slot that comes free is given to one of the others.
        for job in reversed(jobs):
            if not job.entry.detached:
                job.end(Status.FAILED, refusals.closed())
            if self._coordinator:
                self._coordinator.withdraw(job.id)

    def _refuse(self, demand: Submitted, tenant: Tenant) -> None:
        if refusal := self.admission.refusal(demand, tenant, time.monotonic()):
            raise refusals.explain(refusal, tenant, self.admission)

    @contextlib.contextmanager
    def _holding(self, size: int) -> Iterator[None]:
        """Count pictures that are being checked together with those of the live jobs."""
        jobs = self.live.values() if size else ()
        held = self._checking + sum(picture_bytes(job.entry.request) for job in jobs)
        if size and held and held + size > self._config.max_upload_mb * 2**20:
            problem = f"unfinished jobs hold {held >> 20} MB of pictures (--max-upload-mb)"
            raise JobError("queue_full", problem, retry_after=self.admission.retry_after)
        self._checking += size
        try:
            yield
        finally:
            self._checking -= size

    def _admit(self, spec: Spec, lease: float | None) -> None:
        self.admission.admit(spec.demand, lease, time.monotonic())
        self._set_timer()

    def _stop(self, job: LiveJob, status: Status, error: JobError | None = None) -> None:
        if not job.outcome:
            job.end(status, error)
            if self._coordinator:
                self._coordinator.withdraw(job.id)

    async def _see_in(self, job: LiveJob, spec: Spec) -> None:
        refusal = refusals.duplicate()
        try:
            job.serial = await self.store.add(job.entry)
        except StoreError as error:
            refusal = JobError("unavailable", f"the server cannot store new jobs: {error}")
        self._storing.pop(job.id).set()
        if job.serial is None:
            job.outcome = job.entry.as_job(Status.FAILED, error=refusal)
            job.ended.set()
            job.saving_tried.set()
            self._forget(job)
            return
        if self._coordinator and self.admission.accepting and not job.outcome:
            self._coordinator.submit(job, spec)
        await self._see_out(job)

    async def _see_out(self, job: LiveJob) -> None:
        """Store the job's end, for as long as that takes, and only then let it be seen."""
        await job.ended.wait()
        assert job.serial and job.outcome
        outcome = job.outcome
        while self.live.get(job.id) is job:
            try:
                await self.store.finish(job.serial, job.entry, outcome)
            except StoreError as error:
                if not job.saving_tried.is_set():
                    log.error("cannot store job %s, and will keep trying: %s", job.id.name, error)
                # Whoever is waiting can have the pictures anyway. A link to them would not work.
                if not (job.entry.detached and outcome.outputs):
                    job.publish(f"the job could not be stored yet: {error}")
                job.saving_tried.set()
                await asyncio.sleep(1)
            else:
                self._forget(job)
                if "webhook_url" in job.entry.request:
                    outputs = tuple(replace(output, data=b"") for output in outcome.outputs)
                    entry = job.entry.without_pictures()
                    row = Row(job.serial, entry, replace(outcome, outputs=outputs))
                    self._tasks.spawn(self._call_back(row))
        job.publish()
        job.saving_tried.set()
        await self._prune()

    def _forget(self, job: LiveJob) -> None:
        if self.live.get(job.id) is job:
            del self.live[job.id]
            self.admission.release(job.id)

    async def _call_back(self, row: Row) -> None:
        with contextlib.suppress(JobError):  # the host may have been allowed only before a restart
            self._webhooks.check(row.entry.request["webhook_url"])
            await self._webhooks.deliver(row)
        with contextlib.suppress(StoreError):  # at worst it is delivered once more
            await self.store.settle_webhook(row.serial)

    async def _keep_pruning(self) -> None:
        while True:
            await self._prune()
            await asyncio.sleep(PRUNE_SECONDS)

    async def _prune(self) -> None:
        try:
            await self.store.prune()
        except StoreError as error:
            log.error("cannot prune the history: %s", error)

    def _set_timer(self) -> None:
        when = self.admission.next_expiry
        if when < (self._timer.when() if self._timer else math.inf):
            if self._timer:
                self._timer.cancel()
            self._timer = asyncio.get_running_loop().call_at(when, self._expire)

    def _expire(self) -> None:
        self._timer = None
        for job_id, expiry in self.admission.expire(time.monotonic()):
            self._stop(self.live[job_id], Status.FAILED, refusals.expired(expiry))
        self._set_timer()


async def _all_ended(jobs: list[LiveJob]) -> None:
    for job in jobs:
        await job.ended.wait()
