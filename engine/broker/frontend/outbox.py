"""Making sure that the broker has every unfinished job. Sending one twice does no harm."""

import asyncio
import logging
import math
import time
from collections.abc import Collection
from dataclasses import dataclass

from engine.broker.transport.connection import Connection
from engine.broker.transport.messages import Submission
from engine.broker.transport.queues import level_of
from engine.broker.transport.session import Away, Refused, Session
from engine.job_service.live_job import LiveJob
from engine.store import JobStore

log = logging.getLogger(__name__)

CONFIRM_SECONDS = 5
"""A client waits at most this long for the broker, since its job is already in the store."""
LOST_HEARTBEATS = 4
"""After this many AMQP heartbeats, the broker has taken back the jobs of a silent engine."""

_KEPT_HERE = {"webhook_url", "metadata", "lease_seconds", "stream"}
"""An engine has no use for these fields, and `webhook_url` may contain a secret."""


def serial_in(store: str, ticket: str) -> int | None:
    """Give the serial in a ticket, or None if the ticket is not from this store."""
    owner, serial, *_ = *ticket.split("."), ""
    return int(serial) if owner == store and serial.isdecimal() and len(serial) < 19 else None


@dataclass(eq=False)
class RemoteJob:
    """What a front end remembers about a live job, to make sure that the broker has it."""

    job: LiveJob
    ticket: str
    own: bool
    """Whether this process accepted the job, and so has its inputs in memory."""
    sent: bool = False
    send_at: float = math.inf
    """The job is sent at this time, unless an engine or a queue is seen to have it before then."""
    ended_by_engine: bool = False


class Outbox:
    """Sends jobs to the broker, and decides when each is sent again. It runs on the event loop."""

    def __init__(self, connection: Connection, store: JobStore) -> None:
        self.results = connection.queues.results(store.id)
        self._connection, self._store = connection, store

    def note_seen(self, remote: RemoteJob) -> None:
        remote.sent = True
        remote.send_at = time.monotonic() + LOST_HEARTBEATS * self._connection.heartbeat

    def note_unsent(self, remote: RemoteJob, elsewhere: bool = False) -> None:
        """Have the job sent soon. With `elsewhere`, first wait for another front end to send it."""
        remote.send_at = time.monotonic() + (2 * CONFIRM_SECONDS if elsewhere else 0)

    async def offer(self, remote: RemoteJob) -> bool:
        """Send a job. Give False if the broker refuses it. If the broker is away, it goes later."""
        if remote.job.entry.uploads:
            # Its files may take longer than a client should wait, so it goes with the next sweep.
            self.note_unsent(remote)
            return True
        try:
            async with asyncio.timeout(CONFIRM_SECONDS):
                if session := self._connection.session:
                    await self._send(session, remote)
        except Refused:
            self.note_unsent(remote)
            return False
        except (Away, TimeoutError):
            pass
        if not remote.sent:
            self.note_unsent(remote)
        return True

    async def sweep(self, session: Session, remotes: Collection[RemoteJob]) -> None:
        """Send the jobs that are unsent or lost.

        A job is lost if, for a long time, no engine has held it and no queue can have had it.
        """
        models = {remote.job.entry.model for remote in remotes}
        waiting = {model: await session.declare(session.queues.jobs(model)) for model in models}
        answers = await session.declare(self.results) if remotes else 0
        for remote in remotes:
            job = remote.job
            if remote.sent and (answers or waiting[job.entry.model]):
                self.note_seen(remote)
            if remote.send_at <= time.monotonic() and not job.outcome:
                if remote.sent:
                    log.warning("the broker has lost job %s, so it is sent again", job.id.name)
                await self._send(session, remote)

    async def _send(self, session: Session, remote: RemoteJob) -> None:
        entry = remote.job.entry
        if not remote.own:
            if not (rows := await self._store.unfinished(remote.job.serial)):
                return
            entry = rows[0].entry
        submission = Submission(
            ticket=remote.ticket,
            reply_to=self.results.name,
            request={name: v for name, v in entry.request.items() if name not in _KEPT_HERE},
            defaults=False,
            tenant=remote.job.id.tenant,
            warnings=list(remote.job.snapshot().warnings),
            takes_files=entry.detached,
            own_loras=list(entry.own_loras),
        )
        level = level_of(entry.request.get("priority", 0))
        queue, files = (
            session.queues.jobs(entry.model),
            await self._store.uploads.files(entry.uploads),
        )
        await session.send(queue, submission, remote.ticket, level, files)
        self.note_seen(remote)
