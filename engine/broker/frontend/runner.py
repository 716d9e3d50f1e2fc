"""A front end's ledger. It follows every unfinished job of its store, and the store has the say."""

import asyncio
import contextlib
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from dispatch.admission.admission import Admission
from dispatch.messages import JobId, Submitted
from engine.broker.frontend.outbox import Outbox
from engine.broker.frontend.registry import Registry
from engine.broker.frontend.remote_job import RemoteJob, serial_in, ticket_of
from engine.broker.transport import results
from engine.broker.transport.connection import Connection
from engine.broker.transport.messages import Cancel, EngineHeartbeat, Notice, PreviewMessage, Result
from engine.broker.transport.queues import level_of
from engine.config.front_end import JobSettings
from engine.errors import JobError
from engine.job_service import refusals
from engine.job_service.service import Ledger
from engine.jobs import Status
from engine.requests.spec import Spec, rough_work
from engine.store import Entry, JobStore, Row, StoreError
from engine.tasks import Tasks


class FleetLedger(Ledger[RemoteJob]):
    """News between front ends only saves time: `sync` makes up for any that is lost."""

    catalog: Registry

    def __init__(
        self,
        config: JobSettings,
        catalog: Registry,
        store: JobStore,
        connection: Connection,
        tasks: Tasks,
    ) -> None:
        admission = Admission(config.max_queue, config.max_wait, turns=False)
        super().__init__(config, admission, catalog, store, tasks)
        self.outbox = Outbox(connection, store)
        self.tickets: dict[str, RemoteJob] = {}
        self._connection = connection
        self._doubted: set[str] = set()

    async def sync(self) -> None:
        outstanding = await self.store.outstanding()
        known = {job.serial: job for job in self.tickets.values() if job.serial}
        for serial in sorted(outstanding.keys() - known.keys()):
            if row := await self.store.at(serial):
                await self._take_in(row.entry.id, row, outstanding[serial])
        for serial, job in known.items():
            if serial not in outstanding:
                await self._catch_up(job.id)
            elif outstanding[serial] and not job.sent:
                self.outbox.note_seen(job)
        if sent := [s for s, job in known.items() if job.sent and outstanding.get(s) is False]:
            await self.store.mark_sent(sent)

    async def find(self, job_id: JobId) -> RemoteJob | Row:
        if self.store.shared:
            await self._catch_up(job_id)
        return await super().find(job_id)

    async def cancel(self, job_id: JobId) -> RemoteJob | Row:
        try:
            found = await super().cancel(job_id)
        except JobError:
            self._notify(job_id, "cancelled_early")
            raise
        if isinstance(found, RemoteJob) and not found.status.final:
            raise StoreError("it will be cancelled once the store is back")
        return found

    def renew(self, job_id: JobId) -> None:
        super().renew(job_id)
        self._notify(job_id, "renewed")

    def fail_waiting(self, model: str) -> None:
        """Those of its jobs that no engine holds."""
        held = {ticket for peer in self.catalog.peers.values() for ticket in peer.heartbeat.jobs}
        for ticket, job in self.tickets.items():
            if job.entry.model == model and ticket not in held:
                job.end(Status.FAILED, refusals.model_gone(model))

    async def drain(self, grace: float, hurry: asyncio.Event) -> None:
        """Stop admitting, and give time to the jobs that clients wait for here."""
        self.admission.accepting = False
        deadline = time.monotonic() + grace
        for job in [job for job in self.live.values() if job.awaited]:
            while not (job.outcome or hurry.is_set()) and time.monotonic() < deadline:
                if job.status is Status.QUEUED and job.entry.model not in self.catalog.serving:
                    break
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(job.ended.wait(), 0.25)
            job.end(Status.FAILED, refusals.closed())
        await self._shelve()

    # What arrives

    async def receive(self, result: Result) -> None:
        """Return once the job's end is stored, be it this one or an earlier one."""
        if job := await self._holder_of(result.ticket):
            job.end_as(results.as_job(result, job.entry))
            await job.gone.wait()

    def on_heartbeat(self, heartbeat: EngineHeartbeat) -> None:
        for ticket, progress in heartbeat.jobs.items():
            if job := self.tickets.get(ticket):
                self.outbox.note_seen(job)
                job.hear(progress)
            elif serial_in(self.store.id, ticket) and ticket not in self._doubted:
                self._doubted.add(ticket)
                self._tasks.spawn(self._cancel_if_ended(ticket))

    def hear_preview(self, preview: PreviewMessage) -> None:
        if job := self.tickets.get(preview.ticket):
            job.see(preview)

    def hear_notice(self, notice: Notice) -> None:
        async def catch_up() -> None:
            with contextlib.suppress(StoreError):
                await self._catch_up(job_id)

        job_id, now = JobId(notice.tenant, notice.id), time.monotonic()
        match notice.event if notice.store == self.store.id else None:
            case "changed":
                self._tasks.spawn(catch_up())
            case "renewed":
                self.admission.renew(job_id, now)
            case "cancelled_early":
                self.admission.cancel_early(job_id, now)

    async def _cancel_if_ended(self, ticket: str) -> None:
        """Its engine has missed the cancel, or runs a second copy."""
        with contextlib.suppress(StoreError):
            if not await self._holder_of(ticket):
                self._connection.tell(Cancel(ticket=ticket))
        self._doubted.discard(ticket)

    # Following the store

    async def _holder_of(self, ticket: str) -> RemoteJob | None:
        while ticket not in self.tickets:
            serial = serial_in(self.store.id, ticket)
            row = await self.store.at(serial) if serial else None
            if not row or row.ended_at or ticket != ticket_of(self.store.id, row.serial, row.entry):
                return None
            await self._take_in(row.entry.id, row)
        return self.tickets[ticket]

    async def _catch_up(self, job_id: JobId) -> None:
        await self._take_in(job_id, await self.store.get(job_id))

    async def _take_in(self, job_id: JobId, row: Row | None, sent: bool = False) -> None:
        """The store answers in order, so a row that has just come is as new as any job here."""
        job, unfinished = self.live.get(job_id), row and not row.ended_at
        if job and job.serial and not (row and unfinished and row.serial == job.serial):
            job.end_as_stored()
            await job.saving_tried.wait()
        if row and unfinished and job_id not in self.live:
            job = self._enter(RemoteJob(row.entry, self.admission))
            self._file(job, row.serial)
            request, model = row.entry.request, row.entry.model
            lease = request.get("lease_seconds") if row.entry.detached else None
            work = rough_work(request, self.catalog.get(model))
            priority = request.get("priority", 0)
            self._admit(Submitted(job_id, priority=priority, work=work, model=model), lease)
            if sent:
                self.outbox.note_seen(job)
            else:
                self.outbox.note_unsent(job, elsewhere=self.store.shared)
            self._tasks.spawn(self._see_out(job))

    def _file(self, job: RemoteJob, serial: int) -> None:
        job.serial, job.ticket = serial, ticket_of(self.store.id, serial, job.entry)
        self.tickets[job.ticket] = job

    def _forget(self, job: RemoteJob) -> None:
        super()._forget(job)
        if self.tickets.get(job.ticket) is job:
            del self.tickets[job.ticket]
        job.gone.set()

    def _notify(self, job: JobId, event: Literal["changed", "renewed", "cancelled_early"]) -> None:
        if self.store.shared:
            self._connection.tell(
                Notice(store=self.store.id, tenant=job.tenant, id=job.name, event=event)
            )

    # A job's way in and out

    def _new_job(self, entry: Entry, warnings: Sequence[str], spec: Spec) -> RemoteJob:
        return RemoteJob(entry, self.admission, warnings, own=True)

    def _admit(self, demand: Submitted, lease: float | None) -> None:
        super()._admit(replace(demand, priority=level_of(demand.priority)), lease)

    async def _accept(self, job: RemoteJob, spec: Spec) -> None:
        async def offer() -> None:
            await self.outbox.offer(job)

        await self._store(job, keep_pictures=True)
        assert job.serial
        self._file(job, job.serial)
        if job.entry.request.get("stream"):
            # Its first event is not to wait for the broker.
            self._tasks.spawn(offer())
        elif not (job.outcome or await self.outbox.offer(job)):
            job.send_at = float("inf")
            await self.store.delete(job.serial)
            retry_after = self.admission.retry_after
            raise JobError("queue_full", "the broker's queue is full", retry_after=retry_after)
        self._notify(job.id, "changed")

    async def _record(self, job: RemoteJob) -> bool:
        if not job.in_store and await super()._record(job):
            if not job.by_engine:
                self._connection.tell(Cancel(ticket=job.ticket))
            self._notify(job.id, "changed")
            return True
        assert job.serial
        job.in_store, row = True, await self.store.at(job.serial)
        outcome = row and (await self.store.with_data(row.job) if job.awaited else row.job)
        job.outcome = outcome or job.entry.as_job(Status.CANCELLED)
        return False
