"""The one way in: every job is admitted, stored, run and recorded here."""

import asyncio
import contextlib
import logging
import math
import time
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Generic, TypeVar

from dispatch.admission.admission import Admission, Tenant
from dispatch.messages import JobId, Submitted
from engine.config.front_end import JobSettings
from engine.errors import JobError
from engine.job_service import refusals
from engine.job_service.live_job import LiveJob
from engine.job_service.webhooks import TAKEOVER_SECONDS, Webhooks
from engine.jobs import Status
from engine.requests.catalog import Catalog, ListedModel
from engine.requests.intake import Intake, check_adapters, check_model, picture_bytes
from engine.requests.request import Request
from engine.requests.spec import Spec
from engine.store import Entry, JobStore, Row, StoreError
from engine.tasks import Tasks
from engine.telemetry.job_log import log_job
from engine.telemetry.metrics import Metrics

log = logging.getLogger(__name__)

PRUNE_SECONDS = 60
REMEMBERED_DELETES = 10_000


J = TypeVar("J", bound=LiveJob)


class Ledger(ABC, Generic[J]):
    """A job is *detached* if it is to run whether or not its submitter stays connected."""

    def __init__(
        self,
        config: JobSettings,
        admission: Admission,
        catalog: Catalog[ListedModel],
        store: JobStore,
        tasks: Tasks,
    ) -> None:
        self.admission = admission
        self.catalog = catalog
        self.store = store
        self.live: dict[JobId, J] = {}
        self.deleted: OrderedDict[JobId, int] = OrderedDict()
        """The serials of the last ones, which a client may still be paging from."""
        self.metrics = Metrics()
        self._intake = Intake()
        self._config = config
        self._tasks = tasks
        secret = config.webhook_secret and config.webhook_secret.get_secret_value()
        self._webhooks = Webhooks(config.webhook_host, secret or None, store.folder.path)
        self._storing: dict[JobId, asyncio.Event] = {}
        self._calling: set[int] = set()
        self._picture_bytes = 0
        """Of the live jobs, and of the requests that are being checked."""
        self._timer: asyncio.TimerHandle | None = None

    async def restore(self) -> None:
        """Take up what the last server left."""
        await self._take_up_webhooks(ended_before=math.inf)
        self._tasks.spawn(self._keep_pruning())

    def report(self) -> dict[str, Any]:
        """Its part of `/status`."""
        queue = {"waiting": self.admission.waiting, "capacity": self.admission.max_queue}
        running = len(self.admission.forecast.running)
        return {"queue": queue, "running": running, "latency": self.metrics.latency()}

    @abstractmethod
    def _new_job(self, entry: Entry, warnings: Sequence[str], spec: Spec) -> J: ...

    @abstractmethod
    async def _accept(self, job: J, spec: Spec) -> None:
        """Store the job and have it run, or raise why it is refused."""

    async def submit(
        self,
        request: Request,
        tenant: Tenant,
        base_url: str,
        detached: bool,
        warnings: Sequence[str] = (),
    ) -> J:
        """Return once the job is stored, or raise why it is refused."""
        try:
            return await self._submit(request.settled(), tenant, base_url, detached, warnings)
        except JobError as error:
            self.metrics.count_refusal(error)
            raise

    async def _submit(
        self,
        request: Request,
        tenant: Tenant,
        base_url: str,
        detached: bool,
        warnings: Sequence[str],
    ) -> J:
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
        warnings = *warnings, *spec.output_spec.warnings
        if request.previews and not model.has_previews:
            warnings = *warnings, "there are no previews, as the decoders have no pool of their own"

        # Someone who waits for the answer in one piece has a connection, which serves as a lease.
        self._admit(spec.demand, request.lease_seconds if detached or request.stream else None)
        entry = Entry(job_id, model.name, stored, detached, base_url, time.time())
        job = self._enter(self._new_job(entry, warnings, spec))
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

    async def find(self, job_id: JobId) -> J | Row:
        if storing := self._storing.get(job_id):
            await storing.wait()
        if found := self.live.get(job_id) or await self.store.get(job_id):
            return found
        raise JobError("not_found", "there is no job with this id")

    async def cancel(self, job_id: JobId) -> J | Row:
        if job_id not in self.live:
            # Before the look-up, during which the submit could arrive.
            self.admission.cancel_early(job_id, time.monotonic())
        found = await self.find(job_id)
        self.admission.forget_early_cancel(job_id)
        return await self._cancel(found)

    async def _cancel(self, found: J | Row) -> J | Row:
        if not isinstance(found, Row):
            self._stop(found, Status.CANCELLED)
            await found.saving_tried.wait()
        return found

    async def delete(self, job_id: JobId) -> None:
        found = await self._cancel(await self.find(job_id))
        assert found.serial
        await self.store.delete(found.serial)
        self.deleted[job_id] = found.serial
        if len(self.deleted) > REMEMBERED_DELETES:
            self.deleted.popitem(last=False)
        if not isinstance(found, Row):
            self._forget(found)

    def hang_up(self, job: J) -> None:
        """Nobody waits for this job any more."""
        if not job.entry.detached:
            self._stop(job, Status.CANCELLED)

    def renew(self, job_id: JobId) -> None:
        self.admission.renew(job_id, time.monotonic())

    def set_serving(self, serving: bool, model: str) -> None:
        self.admission.set_serving(serving, time.monotonic(), model)
        self._set_timer()

    async def _shelve(self) -> None:
        """The last of a drain: ends get their chance to be stored, and listeners are let go."""
        for job in list(self.live.values()):
            if job.outcome:
                await job.saving_tried.wait()
            job.shelve()

    def _refuse(self, demand: Submitted, tenant: Tenant) -> None:
        if refusal := self.admission.refusal(demand, tenant, time.monotonic()):
            raise refusals.explain(refusal, tenant, self.admission)

    @contextlib.contextmanager
    def _holding(self, size: int) -> Iterator[None]:
        """Count pictures that are being checked together with those of the live jobs."""
        held = self._picture_bytes
        if size and held and held + size > self._config.max_upload_mb * 2**20:
            problem = f"unfinished jobs hold {held >> 20} MB of pictures (--max-upload-mb)"
            raise JobError("queue_full", problem, retry_after=self.admission.retry_after)
        self._picture_bytes += size
        try:
            yield
        finally:
            self._picture_bytes -= size

    def _admit(self, demand: Submitted, lease: float | None) -> None:
        self.admission.admit(demand, lease, time.monotonic())
        self._set_timer()

    def _stop(self, job: J, status: Status, error: JobError | None = None) -> None:
        job.end(status, error)

    async def _store(self, job: J, keep_pictures: bool) -> None:
        job.serial = await self.store.add(job.entry, keep_pictures)
        if job.serial is None:
            raise refusals.duplicate()

    async def _see_in(self, job: J, spec: Spec) -> None:
        refusal = None
        try:
            await self._accept(job, spec)
        except StoreError as error:
            refusal = JobError("unavailable", f"the server cannot store new jobs: {error}")
        except JobError as error:
            refusal = error
        self._storing.pop(job.id).set()
        if refusal is None:
            return await self._see_out(job)
        job.serial, job.outcome = None, job.entry.as_job(Status.FAILED, error=refusal)
        job.ended.set()
        job.saving_tried.set()
        self._forget(job)

    async def _see_out(self, job: J) -> None:
        """Store the job's end, for as long as that takes, and only then let it be seen."""
        await job.ended.wait()
        while self.live.get(job.id) is job:
            try:
                await self._record(job)
            except StoreError as error:
                if not job.saving_tried.is_set():
                    log.error("cannot store job %s, and will keep trying: %s", job.id.name, error)
                    self._show_unstored(job, error)
                job.saving_tried.set()
                await asyncio.sleep(1)
            else:
                self._forget(job)
        job.publish()
        job.saving_tried.set()
        if not self.store.shared:
            await self._prune()

    def _show_unstored(self, job: J, error: StoreError) -> None:
        """Whoever is waiting can have the pictures anyway. A link to them would not work."""
        if not (self.store.shared or (job.entry.detached and job.outcome and job.outcome.outputs)):
            job.publish(f"the job could not be stored yet: {error}")

    async def _record(self, job: J) -> bool:
        """False if the store has another end for it, or has it no longer."""
        outcome = job.outcome
        assert job.serial and outcome
        first = await self.store.finish(job.serial, job.entry, outcome)
        if first:
            self.metrics.count(outcome)
            log_job(outcome, job.id.tenant, self._config.log_prompts)
        if first and "webhook_url" in job.entry.request:
            outputs = tuple(replace(output, data=b"") for output in outcome.outputs)
            row = Row(job.serial, job.entry.without_pictures(), replace(outcome, outputs=outputs))
            self._tasks.spawn(self._call_back(row))
        return first

    def _enter(self, job: J) -> J:
        self.live[job.id] = job
        self._picture_bytes += picture_bytes(job.entry.request)
        return job

    def _forget(self, job: J) -> None:
        if self.live.get(job.id) is job:
            del self.live[job.id]
            self._picture_bytes -= picture_bytes(job.entry.request)
            self.admission.release(job.id)

    async def _take_up_webhooks(self, ended_before: float) -> None:
        for row in await self.store.webhooks_due(ended_before):
            self._tasks.spawn(self._call_back(row))

    async def _call_back(self, row: Row) -> None:
        if row.serial in self._calling:
            return
        self._calling.add(row.serial)
        with contextlib.suppress(JobError):  # the host may have been allowed only before a restart
            self._webhooks.check(row.entry.request["webhook_url"])
            await self._webhooks.deliver(row, self._is_settled)
        with contextlib.suppress(StoreError):  # at worst it is delivered once more
            await self.store.settle_webhook(row.serial)
        self._calling.discard(row.serial)

    async def _is_settled(self, row: Row) -> bool:
        """By another front end."""
        with contextlib.suppress(StoreError):
            return self.store.shared and await self.store.webhook_is_settled(row.serial)
        return False

    async def _keep_pruning(self) -> None:
        while True:
            await self._prune()
            await asyncio.sleep(PRUNE_SECONDS)
            if self.store.shared and self._config.webhook_host:
                # Those of a front end that has not come back.
                with contextlib.suppress(StoreError):
                    await self._take_up_webhooks(time.time() - TAKEOVER_SECONDS)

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
