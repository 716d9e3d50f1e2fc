"""The one way in. Every route and every Python call submits, finds and cancels jobs here."""

import asyncio
import contextlib
import time
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, Protocol

from dispatch.admission.admission import Tenant
from dispatch.messages import JobId, Submitted
from engine.errors import JobError, invalid
from engine.job_service import refusals
from engine.job_service.earlier_outputs import with_earlier_outputs
from engine.job_service.finalizer import Finalizer
from engine.job_service.live_job import LiveJob
from engine.jobs import Job, Status
from engine.requests.adapters import OwnLora
from engine.requests.catalog import Catalog, ListedModel
from engine.requests.intake import check_model, may_name_loras, picture_bytes, prepare_plan
from engine.requests.phases import Plan
from engine.requests.reader import Uploaded
from engine.requests.request import JOB_ID, Request, inputs_in, models_of, uploads_in
from engine.store import Entry, Row, StoreError
from engine.store.uploads import StoredUpload
from engine.store.usage import Charge
from stages.media.files import LocalFile

REMEMBERED_DELETES = 10_000


class JobRunner(Protocol):
    """Gets stored jobs run, here or beyond a broker, and tells `LiveJobs` how they get on."""

    may_resend: bool
    """Whether even a job whose client waits for it may have to be read back from the store."""

    async def start(self, job: LiveJob, plan: Plan) -> None:
        """Raise `JobError` to refuse it after all. It must stop working on a job that has ended."""


class JobService:
    """Checks, admits and stores each request, and hands it to a runner. It runs on the event loop.

    A job is *detached* if it is to run whether or not its submitter stays connected.
    """

    def __init__(
        self, catalog: Catalog[ListedModel], finalizer: Finalizer, runner: JobRunner
    ) -> None:
        self.catalog, self._finalizer, self._runner = catalog, finalizer, runner
        self.live, self.store, self.metrics = finalizer.live, finalizer.store, finalizer.metrics
        self._storing: dict[JobId, asyncio.Event] = {}
        self._deleted: OrderedDict[JobId, int] = OrderedDict()
        """The serials of the last deleted jobs, which a client may still be paging from."""

    def report(self) -> dict[str, Any]:
        return self.live.report() | {"latency": self.metrics.latency()}

    async def submit(
        self,
        request: Request,
        tenant: Tenant,
        url: str,
        detached: bool,
        warnings: Sequence[str] = (),
    ) -> LiveJob:
        """Return once the job is stored, or raise why it is refused. `url` is the server's own."""
        try:
            request = request.settled()
            fields = request.model_dump(exclude_defaults=True)
            uploaded: Uploaded = {}
            if any(isinstance(file, dict) for *_, file in inputs_in(fields)):
                request, uploaded = await self._with_named_files(request, tenant.name, fields)
                fields = request.model_dump(exclude_defaults=True)
            own = await self.own_loras(tenant.name) if may_name_loras(fields) else []
            places = {lora.upload: self.store.uploads.place_of(lora.upload) for lora in own}
            uploaded = {**uploaded, **places}
            plan, own_warnings = await self._check(request, tenant, fields, uploaded, own)
            plan = plan.on_disk() if detached else plan
            demand = plan.demand
            entry = Entry(
                demand.job, demand.model, fields, detached, url, time.time(), plan.own_among(own)
            )
            job = self.live.enter(entry, (*warnings, *own_warnings))
            # Someone who waits for the answer in one piece has a connection, which is a lease too.
            lease = request.lease_seconds if detached or request.stream else None
            self.live.admit(demand, lease, plan)
            return await self._accept(job, plan, Charge(tenant.quota, plan.outputs, demand.work))
        except JobError as error:
            self.metrics.count_refusal(error)
            raise

    async def own_loras(self, tenant: str) -> list[OwnLora]:
        return [stored.lora for stored in await self.store.loras.of(tenant)]

    async def erase(self, tenant: str) -> dict[str, int]:
        """Cancel a tenant's jobs, and delete them with its uploads and LoRAs. Count each kind."""

        async def cancel(job_id: JobId) -> None:
            with contextlib.suppress(JobError):  # It has been deleted meanwhile.
                found = await self._cancel(await self.find(job_id))
                if isinstance(found, LiveJob) and not found.gone.is_set():
                    raise StoreError("the end of one of the tenant's jobs is not stored yet")

        stored = await self.store.unfinished_of(tenant)
        await asyncio.gather(*map(cancel, {*stored, *(j for j in self.live if j.tenant == tenant)}))
        jobs, loras = await self.store.delete_finished(tenant), await self.own_loras(tenant)
        for lora in loras:
            await self.store.loras.delete(lora)
        return {
            "jobs": jobs,
            "uploads": await self.store.uploads.erase(tenant),
            "loras": len(loras),
        }

    async def keep_upload(self, tenant: str, file: LocalFile) -> StoredUpload:
        upload = await self.store.uploads.add(tenant, file)
        self._finalizer.tasks.spawn(self._finalizer.make_room())
        return upload

    async def find(self, job_id: JobId) -> LiveJob | Row:
        if storing := self._storing.get(job_id):
            await storing.wait()
        if found := self.live.get(job_id) or await self.store.get(job_id):
            return found
        raise JobError("not_found", "there is no job with this id")

    async def page(
        self,
        tenant: str,
        after: str | None,
        status: Status | None,
        limit: int,
        output_format: str | None = None,
        oldest_first: bool = False,
    ) -> tuple[list[LiveJob | Row], bool]:
        """List a tenant's jobs that follow `after`, newest first, and say if there are more."""
        start = await self._serial_of(JobId(tenant, after)) if after else None
        started = map(self.live.__getitem__, self.live.admission.running)
        running = [job.serial for job in started if job.serial and job.status is Status.RUNNING]
        rows = await self.store.page(
            tenant, start, status, running, limit + 1, output_format, oldest_first
        )
        pairs = ((row, self.live.get(row.entry.id)) for row in rows[:limit])
        found = [job if job and job.serial == row.serial else row for row, job in pairs]
        return found, len(rows) > limit

    async def cancel(self, job_id: JobId) -> LiveJob | Row:
        if job_id not in self.live:
            # This comes before the look-up, during which the submit could arrive.
            self.live.admission.cancel_early(job_id, time.monotonic())
        found = await self.find(job_id)
        self.live.admission.forget_early_cancel(job_id)
        return await self._cancel(found)

    async def delete(self, job_id: JobId) -> None:
        found = await self._cancel(await self.find(job_id))
        assert found.serial
        await self.store.delete(found.serial)
        self._deleted[job_id] = found.serial
        if len(self._deleted) > REMEMBERED_DELETES:
            self._deleted.popitem(last=False)
        if isinstance(found, LiveJob):
            self.live.forget(found)

    def hang_up(self, job: LiveJob) -> None:
        """Nobody waits for this job any more."""
        if not job.entry.detached:
            self.live.end(job, Status.CANCELLED)

    def renew(self, job_id: JobId) -> None:
        self.live.admission.renew(job_id, time.monotonic())

    async def _present(self, job_id: JobId) -> Job:
        return present(await self.find(job_id))

    async def _with_named_files(
        self, request: Request, tenant: str, fields: dict[str, Any]
    ) -> tuple[Request, Uploaded]:
        own = await self.store.uploads.use(tenant, uploads_in(fields))
        asked = tenant, self._present, self.store, self.live.most_bytes
        request, copies = await with_earlier_outputs(request, *asked)
        return request, {**own, **copies}

    async def _check(
        self,
        request: Request,
        tenant: Tenant,
        fields: dict[str, Any],
        uploaded: Uploaded,
        own: Sequence[OwnLora],
    ) -> tuple[Plan, list[str]]:
        """`fields` are the request's own. Give the job as it will run, and its warnings."""
        self.live.require_accepting()
        model = self.catalog.find(request.model)
        job_id = JobId(tenant.name, str(request.request_id))
        check_model(model, tenant)
        model.require_ready()
        if request.webhook_url is not None:
            self._finalizer.webhooks.check(request.webhook_url)
        if (size := picture_bytes(fields)) or uploaded:
            # A full queue is to say so before any picture is decoded.
            self.live.require_room(
                Submitted(job_id, priority=request.priority, model=model.name), tenant
            )
        with self.live.holding_pictures(size):
            plan = await prepare_plan(request, job_id, model, self.catalog, uploaded, tenant, own)
        self.catalog.require_together(models_of(fields, model.name))
        self.live.require_room(plan.demand, tenant)
        warnings = list(plan.warnings)
        if request.previews and not model.has_previews:
            warnings.append("there are no previews, as the decoders have no pool of their own")
        return plan, warnings

    async def _accept(self, job: LiveJob, plan: Plan, charge: Charge) -> LiveJob:
        """The storing goes on in the background, even if the client hangs up meanwhile."""
        storing = self._storing[job.id] = asyncio.Event()
        self._finalizer.tasks.spawn(self._store_and_follow(job, plan, charge))
        try:
            await storing.wait()
        except asyncio.CancelledError:
            self.hang_up(job)
            raise
        if job.serial is None:
            assert job.outcome and job.outcome.error
            raise job.outcome.error
        return job

    async def _store_and_follow(self, job: LiveJob, plan: Plan, charge: Charge) -> None:
        refusal, keep_pictures = None, job.entry.detached or self._runner.may_resend
        try:
            self.live.note_stored(job, await self.store.add(job.entry, keep_pictures, charge))
            if job.serial is None:
                raise refusals.duplicate()
            await self._runner.start(job, plan)
        except StoreError as error:
            refusal = JobError("unavailable", f"the server cannot store new jobs: {error}")
        except JobError as error:
            refusal = error
        self._storing.pop(job.id).set()
        if refusal is None:
            return await self._finalizer.finalize(job, awaited=not job.entry.detached)
        self.live.note_stored(job, None)
        self.live.settle(job, job.entry.as_job(Status.FAILED, error=refusal))
        self.live.forget(job)
        self.live.publish(job)

    async def _cancel(self, found: LiveJob | Row) -> LiveJob | Row:
        if isinstance(found, LiveJob):
            self.live.end(found, Status.CANCELLED)
            await found.saving_tried.wait()
        return found

    async def _serial_of(self, job: JobId) -> int:
        row = await self.store.get(job) if JOB_ID.fullmatch(job.name) else None
        if serial := row.serial if row else self._deleted.get(job):
            return serial
        raise invalid("after", "there is no job with this id")


def present(found: LiveJob | Row) -> Job:
    """The store has every job, but only a live one knows how far it has come."""
    return found.snapshot() if isinstance(found, LiveJob) else found.job
