"""Seeing to it that the broker has every unfinished job. A second copy does no harm."""

import asyncio
import logging
import time
from collections.abc import Collection

from engine.broker.frontend.remote_job import RemoteJob
from engine.broker.transport.connection import Connection
from engine.broker.transport.messages import Submission
from engine.broker.transport.queues import level_of
from engine.broker.transport.session import Away, Refused, Session
from engine.store import JobStore

log = logging.getLogger(__name__)

CONFIRM_SECONDS = 5
"""A client waits no longer for the broker, as its job is in the store by then."""
LOST_HEARTBEATS = 4
"""By then the broker has taken back the jobs of an engine that has fallen silent."""

_KEPT_HERE = {"webhook_url", "metadata", "lease_seconds", "stream"}
"""An engine has no use for these, and the first may have a secret in it."""


class Outbox:
    def __init__(self, connection: Connection, store: JobStore) -> None:
        self.results = connection.queues.results(store.id)
        self._connection, self._store = connection, store

    def note_seen(self, job: RemoteJob) -> None:
        job.sent, job.send_at = (
            True,
            time.monotonic() + LOST_HEARTBEATS * self._connection.heartbeat,
        )

    def note_unsent(self, job: RemoteJob, elsewhere: bool = False) -> None:
        """`elsewhere`, another front end may be sending it."""
        job.send_at = time.monotonic() + 2 * CONFIRM_SECONDS * elsewhere

    async def offer(self, job: RemoteJob) -> bool:
        """False if the broker refuses it. If the broker is away, it is sent later."""
        try:
            async with asyncio.timeout(CONFIRM_SECONDS):
                if session := self._connection.session:
                    await self._send(session, job)
        except Refused:
            self.note_unsent(job)
            return False
        except (Away, TimeoutError):
            pass
        if not job.sent:
            self.note_unsent(job)
        return True

    async def sweep(self, session: Session, jobs: Collection[RemoteJob]) -> None:
        """A job is lost if it has long been neither with an engine, nor possibly in a queue."""
        models = {job.entry.model for job in jobs}
        waiting = {model: await session.declare(session.queues.jobs(model)) for model in models}
        answers = await session.declare(self.results) if jobs else 0
        for job in jobs:
            if job.sent and (answers or waiting[job.entry.model]):
                self.note_seen(job)
            if job.send_at <= time.monotonic() and not job.outcome:
                if job.sent:
                    log.warning("the broker has lost job %s, so it is sent again", job.id.name)
                await self._send(session, job)

    async def _send(self, session: Session, job: RemoteJob) -> None:
        entry = job.entry
        if not job.own:
            if not (rows := await self._store.unfinished(job.serial)):
                return
            entry = rows[0].entry
        submission = Submission(
            ticket=job.ticket,
            reply_to=self.results.name,
            request={name: v for name, v in entry.request.items() if name not in _KEPT_HERE},
            defaults=False,
            tenant=job.id.tenant,
            warnings=list(job.snapshot().warnings),
        )
        level = level_of(entry.request.get("priority", 0))
        await session.send(session.queues.jobs(entry.model), submission, job.ticket, level)
        self.note_seen(job)
