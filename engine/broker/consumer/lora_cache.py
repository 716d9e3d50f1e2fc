"""An engine's copies of tenants' own LoRAs, which it asks a front end for when it lacks one."""

import asyncio
import contextlib
import logging
import time
from collections import OrderedDict
from dataclasses import dataclass, field
from pathlib import Path

from aio_pika.abc import AbstractIncomingMessage

from engine.broker.transport.connection import Connection, Handlers
from engine.broker.transport.delivery import Delivery
from engine.broker.transport.envelope import Malformed
from engine.broker.transport.messages import Forget, Supplied, Wanted
from engine.broker.transport.session import Away, Refused, Session
from engine.errors import JobError, invalid
from engine.requests.adapters import OwnLora
from engine.tasks import Tasks
from stages.media.files import LocalFile

log = logging.getLogger(__name__)

MOST_BYTES = 20 * 2**30
IDLE_SECONDS = 3600


@dataclass
class _Copy:
    tenant: str
    used_at: float = 0.0
    file: LocalFile | None = None
    bytes: int = 0
    error: JobError | None = None
    settled: asyncio.Event = field(default_factory=asyncio.Event)


class LoraCache:
    """Owns the copies, by upload. It runs on the event loop.

    A copy that leaves the cache is deleted once no job holds it.
    """

    def __init__(self, connection: Connection, spool: Path, tasks: Tasks) -> None:
        self.handlers: Handlers = {Forget: self._forget}
        self._connection, self._spool, self._tasks = connection, spool, tasks
        self._copies: OrderedDict[str, _Copy] = OrderedDict()
        self._inbox = ""

    async def begin(self, session: Session) -> None:
        def receive(message: AbstractIncomingMessage) -> None:
            self._tasks.spawn(self._receive(Delivery(session, message)))

        self._inbox = await session.open_inbox(receive)
        self._tasks.spawn(self._keep_trimming(session))

    async def get(self, tenant: str, lora: OwnLora, front_ends: str, patience: float) -> LocalFile:
        """`front_ends` is the queue of those that have it. It goes on arriving after a timeout."""
        if not (copy := self._copies.get(lora.upload)):
            copy = self._copies[lora.upload] = _Copy(tenant)
            self._tasks.spawn(self._ask(lora.upload, front_ends))
        copy.used_at = time.monotonic()
        self._copies.move_to_end(lora.upload)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(copy.settled.wait(), patience)
        if not copy.file:
            raise copy.error or JobError("unavailable", "the LoRA has not reached the engine")
        return copy.file

    async def _ask(self, upload: str, front_ends: str) -> None:
        try:
            session = await self._connection.connected()
            await session.send(front_ends, Wanted(upload=upload, reply_to=self._inbox), upload)
        except Refused:
            self._give_up(upload, invalid("lora", "there is no front end that has it"))
        except Away:
            self._give_up(upload)

    async def _receive(self, delivery: Delivery) -> None:
        upload = delivery.ticket
        with contextlib.suppress(Away):
            try:
                supplied = await delivery.open(Supplied)
                file = (await delivery.fetch(supplied, self._spool)).get(upload)
            except (Malformed, OSError) as problem:
                log.error("cannot keep a tenant's LoRA: %s", problem)
                await asyncio.sleep(1)
                self._give_up(upload)
            else:
                if not file:
                    self._give_up(upload, invalid("lora", "it has been deleted"))
                elif copy := self._copies.get(upload):
                    copy.file, copy.bytes = file, file.size
                    copy.settled.set()
            await delivery.settle()

    def _give_up(self, upload: str, error: JobError | None = None) -> None:
        if copy := self._copies.pop(upload, None):
            copy.error = error
            copy.settled.set()

    def _forget(self, news: Forget) -> None:
        for upload in [u for u, copy in self._copies.items() if copy.tenant == news.tenant]:
            self._give_up(upload)

    async def _keep_trimming(self, session: Session) -> None:
        """An erasure may go unheard between sessions, so no copy outlasts its own."""
        while not session.ended.done():
            size = sum(copy.bytes for copy in self._copies.values())
            for upload in list(self._copies):
                if (
                    size > MOST_BYTES
                    or time.monotonic() - self._copies[upload].used_at > IDLE_SECONDS
                ):
                    size -= self._copies[upload].bytes
                    self._give_up(upload)
            await asyncio.wait([session.ended], timeout=5)
        for upload in list(self._copies):
            self._give_up(upload)
