"""Getting a front end's jobs run by the engines behind the broker."""

import asyncio
import contextlib
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Literal

from dispatch.messages import JobId, Submitted
from engine.broker.frontend.outbox import Outbox, RemoteJob, serial_in
from engine.broker.frontend.registry import Registry
from engine.broker.transport import messages, results
from engine.broker.transport.connection import Connection
from engine.errors import JobError
from engine.job_service import refusals
from engine.job_service.finalizer import Finalizer
from engine.job_service.live_job import LiveJob
from engine.job_service.service import JobService
from engine.jobs import Status
from engine.requests.phases import Plan
from engine.requests.spec import rough_work
from engine.store import Entry, Row, StoreError
from stages.media.files import LocalFile
from stages.media.rendering import Media


class BrokerRunner:
    """Owns a ticket for every unfinished job of the store, whichever front end accepted it.

    The store is the source of truth. Notices between front ends only save time, and `sync` makes up
    for any that is lost. It runs on the front end's event loop.
    """

    may_resend = True

    def __init__(self, registry: Registry, finalizer: Finalizer, connection: Connection) -> None:
        self._registry, self._finalizer, self._connection = registry, finalizer, connection
        self._live, self._store, self._tasks = finalizer.live, finalizer.store, finalizer.tasks
        self.outbox = Outbox(connection, self._store)
        self.tickets: dict[str, RemoteJob] = {}
        self._doubted: set[str] = set()

    async def start(self, job: LiveJob, plan: Plan) -> None:
        async def offer() -> None:
            await self.outbox.offer(remote)

        assert job.serial
        remote = self._follow(job, job.serial, own=True)
        if job.entry.request.get("stream"):
            self._tasks.spawn(offer())  # Its first event must not wait for the broker.
        elif not (job.outcome or await self.outbox.offer(remote)):
            remote.send_at = float("inf")
            await self._store.delete(job.serial)
            retry_after = self._live.admission.retry_after
            raise JobError("queue_full", "the broker's queue is full", retry_after=retry_after)
        self.notify(job.id, "changed")

    async def sync(self) -> None:
        """Catch up with the store's new and finished jobs, and record which ones were sent."""
        outstanding = await self._store.outstanding()
        known = {r.job.serial: r for r in self.tickets.values() if r.job.serial}
        for serial in sorted(outstanding.keys() - known.keys()):
            if row := await self._store.at(serial):
                await self._take_in(row.entry.id, row, outstanding[serial])
        for serial, remote in known.items():
            if serial not in outstanding:
                await self.catch_up(remote.job.id)
            elif outstanding[serial] and not remote.sent:
                self.outbox.note_seen(remote)
        unmarked = {serial for serial, marked in outstanding.items() if not marked}
        if sent := [serial for serial in known if known[serial].sent and serial in unmarked]:
            await self._store.mark_sent(sent)

    async def catch_up(self, job_id: JobId) -> None:
        await self._take_in(job_id, await self._store.get(job_id))

    def notify(self, job: JobId, event: Literal["changed", "renewed", "cancelled_early"]) -> None:
        notice = messages.Notice(store=self._store.id, tenant=job.tenant, id=job.name, event=event)
        if self._store.shared:
            self._connection.tell(notice)

    def fail_waiting(self, model: str) -> None:
        """Fail the model's jobs that no engine holds."""
        held = {ticket for peer in self._registry.peers.values() for ticket in peer.heartbeat.jobs}
        for ticket, remote in self.tickets.items():
            if model in remote.job.entry.models and ticket not in held:
                self._live.end(remote.job, Status.FAILED, refusals.model_gone(model))

    async def drain(self, grace: float, hurry: asyncio.Event) -> None:
        """Stop admitting, and give time to the jobs that clients wait for here."""
        self._live.admission.accepting, deadline = False, time.monotonic() + grace
        others = {remote.job for remote in self.tickets.values() if not remote.own}
        for job in [j for j in self._live.values() if not (j.entry.detached or j in others)]:
            while not (job.outcome or hurry.is_set()) and time.monotonic() < deadline:
                if job.status is Status.QUEUED and job.entry.model not in self._registry.serving:
                    break
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(job.ended.wait(), 0.25)
            self._live.end(job, Status.FAILED, refusals.closed())
        await self._live.shelve()

    # Messages from engines and from other front ends

    async def on_result(self, result: messages.Result, files: Mapping[str, LocalFile]) -> None:
        """Return once the job's end is stored, whether from this result or from an earlier one."""
        if remote := await self._holder_of(result.ticket):
            if not remote.job.outcome:
                remote.ended_by_engine = True
                self._live.settle(remote.job, results.as_job(result, remote.job.entry, files))
            await remote.job.gone.wait()

    def on_heartbeat(self, heartbeat: messages.EngineHeartbeat) -> None:
        self._registry.on_heartbeat(heartbeat)
        for ticket, told in heartbeat.jobs.items():
            if remote := self.tickets.get(ticket):
                self.outbox.note_seen(remote)
                known = remote.job.progress
                since = known.denoising_since or time.monotonic()
                spent = max(known.device_seconds, told.device_seconds)
                now = replace(known, running=True, denoising_since=since, device_seconds=spent)
                if told.steps and told.step > known.step:
                    now = replace(now, step=told.step, steps=told.steps)
                if told.running and now != known:
                    self._live.advance(remote.job, now)
            elif serial_in(self._store.id, ticket) and ticket not in self._doubted:
                self._doubted.add(ticket)
                self._tasks.spawn(self._cancel_if_ended(ticket))

    def on_preview(self, preview: messages.PreviewMessage) -> None:
        remote = self.tickets.get(preview.ticket)
        if remote and preview.sample < len(remote.job.previews):
            media = Media(preview.data, preview.content_type, preview.width, preview.height)
            self._live.show(remote.job, preview.sample, preview.step, preview.steps, media)

    def on_notice(self, notice: messages.Notice) -> None:
        async def catch_up() -> None:
            with contextlib.suppress(StoreError):
                await self.catch_up(job_id)

        job_id, now = JobId(notice.tenant, notice.id), time.monotonic()
        match notice.event if notice.store == self._store.id else None:
            case "changed":
                self._tasks.spawn(catch_up())
            case "renewed":
                self._live.admission.renew(job_id, now)
            case "cancelled_early":
                self._live.admission.cancel_early(job_id, now)

    async def _cancel_if_ended(self, ticket: str) -> None:
        """Cancel a job that has ended here. Its engine missed the cancel, or runs a second copy."""
        with contextlib.suppress(StoreError):
            if not await self._holder_of(ticket):
                self._connection.tell(messages.Cancel(ticket=ticket))
        self._doubted.discard(ticket)

    # Following the store

    async def _holder_of(self, ticket: str) -> RemoteJob | None:
        """Find the unfinished job with this ticket, and look in the store if it is new here."""
        while ticket not in self.tickets:
            serial = serial_in(self._store.id, ticket)
            row = await self._store.at(serial) if serial else None
            if not row or row.ended_at or ticket != self._ticket(row.serial, row.entry):
                return None
            await self._take_in(row.entry.id, row)
        return self.tickets[ticket]

    async def _take_in(self, job_id: JobId, row: Row | None, sent: bool = False) -> None:
        """Make the live job agree with its row, by ending it or by starting to follow it.

        The store answers in order, so a row that has just been read is as new as any job here.
        """
        job, row = self._live.get(job_id), row if row and not row.ended_at else None
        if job and job.serial and not (row and row.serial == job.serial):
            if not job.outcome:
                self._live.settle(job, job.entry.as_job(Status.CANCELLED), elsewhere=True)
            await job.saving_tried.wait()
        if row and job_id not in self._live:
            job = self._live.enter(row.entry, age=max(time.time() - row.entry.created_at, 0))
            self._live.note_stored(job, row.serial)
            request, model = row.entry.request, row.entry.model
            work = rough_work(request, self._registry.get(model))
            priority = request.get("priority", 0)
            lease = request.get("lease_seconds") if row.entry.detached else None
            self._live.admit(Submitted(job_id, priority=priority, work=work, model=model), lease)
            remote = self._follow(job, row.serial, own=False)
            if sent:
                self.outbox.note_seen(remote)
            else:
                self.outbox.note_unsent(remote, elsewhere=self._store.shared)
            self._tasks.spawn(self._finalizer.finalize(job))

    def _ticket(self, serial: int, entry: Entry) -> str:
        """A ticket includes the time, because a restored database gives out its serials again."""
        return f"{self._store.id}.{serial}.{int(entry.created_at * 1000)}"

    def _follow(self, job: LiveJob, serial: int, own: bool) -> RemoteJob:
        async def tell_of_its_end() -> None:
            await job.gone.wait()
            if self.tickets.get(remote.ticket) is remote:
                del self.tickets[remote.ticket]
            if job.serial and not job.ended_elsewhere:
                if not remote.ended_by_engine:
                    self._connection.tell(messages.Cancel(ticket=remote.ticket))
                self.notify(job.id, "changed")

        remote = RemoteJob(job, self._ticket(serial, job.entry), own)
        self.tickets[remote.ticket] = remote
        self._tasks.spawn(tell_of_its_end())
        return remote


class FrontEndJobService(JobService):
    """The job service of a front end, whose store other front ends may be changing too."""

    _runner: BrokerRunner

    async def find(self, job_id: JobId) -> LiveJob | Row:
        if self.store.shared:
            await self._runner.catch_up(job_id)
        return await super().find(job_id)

    async def cancel(self, job_id: JobId) -> LiveJob | Row:
        try:
            found = await super().cancel(job_id)
        except JobError:
            self._runner.notify(job_id, "cancelled_early")
            raise
        if isinstance(found, LiveJob) and not found.status.final:
            raise StoreError("it will be cancelled once the store is back")
        return found

    def renew(self, job_id: JobId) -> None:
        super().renew(job_id)
        self._runner.notify(job_id, "renewed")
