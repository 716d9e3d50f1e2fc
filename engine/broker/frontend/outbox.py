"""Seeing to it that the broker has every unfinished job. A second copy does no harm."""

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
"""A client waits no longer for the broker, as its job is in the store by then."""
LOST_HEARTBEATS = 4
"""By then the broker has taken back the jobs of an engine that has fallen silent."""

_KEPT_HERE = {"webhook_url", "metadata", "lease_seconds", "stream"}
"""An engine has no use for these, and the first may have a secret in it."""


def serial_in(store: str, ticket: str) -> int | None:
    """None unless the job is this store's."""
    owner, serial, *_ = *ticket.split("."), ""
    return int(serial) if owner == store and serial.isdecimal() and len(serial) < 19 else None


@dataclass(eq=False)
class RemoteJob:
    """What a front end must remember about a live job, to see that the broker has it."""

    job: LiveJob
    ticket: str
    own: bool
    """This process accepted it, and has its pictures."""
    sent: bool = False
    send_at: float = math.inf
    ended_by_engine: bool = False


class Outbox:
    def __init__(self, connection: Connection, store: JobStore) -> None:
        self.results = connection.queues.results(store.id)
        self._connection, self._store = connection, store

    def note_seen(self, remote: RemoteJob) -> None:
        remote.sent = True
        remote.send_at = time.monotonic() + LOST_HEARTBEATS * self._connection.heartbeat

    def note_unsent(self, remote: RemoteJob, elsewhere: bool = False) -> None:
        """`elsewhere`, another front end may be sending it."""
        remote.send_at = time.monotonic() + (2 * CONFIRM_SECONDS if elsewhere else 0)

    async def offer(self, remote: RemoteJob) -> bool:
        """False if the broker refuses it. If the broker is away, it is sent later."""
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
        """A job is lost if it has long been neither with an engine, nor possibly in a queue."""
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
        )
        level = level_of(entry.request.get("priority", 0))
        await session.send(session.queues.jobs(entry.model), submission, remote.ticket, level)
        self.note_seen(remote)
