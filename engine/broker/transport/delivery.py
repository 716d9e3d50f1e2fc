"""A message that has arrived. The broker hands it out again unless it is settled."""

import asyncio
import contextlib
import random
import re
from collections.abc import Awaitable, Callable, Collection
from pathlib import Path
from typing import Any

from aio_pika.abc import AbstractIncomingMessage

from engine.broker.transport.envelope import M, Malformed
from engine.broker.transport.messages import Attachment, WithFiles
from engine.broker.transport.queues import Queue
from engine.broker.transport.session import PART_BYTES, Away, Session, parcels_in
from stages.media.files import LocalFile
from stages.recipe import digest_of

TRIES = 3
"""Reading the parts is retried, because whoever has a copy of the message may be holding them."""
MAX_COUNT = 10_000


class Delivery:
    """One arrival of a message. It can be settled only in the session that it arrived in."""

    def __init__(self, session: Session, message: AbstractIncomingMessage) -> None:
        self.session = session
        self.ticket = message.message_id or ""
        self.redelivered = bool(message.redelivered)
        self.level = message.priority or 0
        self._message = message

    @property
    def pending(self) -> bool:
        """Whether the broker still waits for this delivery to be settled."""
        return not (self.session.ended.done() or self._message.processed)

    def count(self, header: str) -> int:
        """Read a number from a header. The result is bounded, because headers are not signed."""
        value = self._message.headers.get(header)
        return min(max(value, 0), MAX_COUNT) if isinstance(value, int) else 0

    async def open(self, *kinds: type[M]) -> M:
        """Check the signature and parse the message, or raise `Malformed`."""
        body, parts = self._message.body, dict[int, bytes]()

        async def keep(number: int, part: bytes) -> None:
            parts[number] = part

        if queue := self._parts:
            await self._gather(queue, self.count("parts"), keep)
            body = b"".join(parts.pop(number) for number in sorted(parts))
        return self.session.envelope.unpack(body, self._message.headers.get("signature"), kinds)

    async def fetch(self, message: WithFiles, folder: Path) -> dict[str, LocalFile]:
        """Copy the opened message's files into the folder, or raise `Malformed` or `OSError`."""

        async def fetch(attachment: Attachment) -> LocalFile:
            async def write(number: int, part: bytes) -> None:
                await asyncio.to_thread(file.write, number * PART_BYTES, part)

            file = LocalFile.temporary(folder)
            await self._gather(
                self.session.queues.parts(attachment.parcel), attachment.parts, write
            )
            if await asyncio.to_thread(digest_of, Path(file)) != attachment.sha256:
                raise Malformed("one of its files is not the one that was signed")
            return file

        return {name: await fetch(attachment) for name, attachment in message.files.items()}

    async def settle(self, keep_parts: bool = False) -> None:
        await self.session.do(self._message.ack())
        if not keep_parts:
            await self.discard_parts()

    async def settle_as_copy_of(self, other: "Delivery") -> None:
        """A job that was sent again has parcels of its own, and a moved one the same."""
        await self.settle(keep_parts=True)
        await self.discard_parts(other.parcels)

    @property
    def parcels(self) -> set[str]:
        return set(parcels_in(self._message.headers))

    async def discard_parts(self, kept: Collection[str] = ()) -> None:
        for parcel in self.parcels.difference(kept):
            await self.session.delete(self.session.queues.parts(parcel))

    async def move(self, queue: Queue, level: int = 0, **headers: Any) -> None:
        """Publish a copy to the queue, and settle this one.

        Unlike a requeue, this does not mark the message as redelivered.
        """
        # Other headers are dropped, since a foreign sender's might not be valid to send again.
        own = {"signature": str(self._message.headers.get("signature"))[:64]}
        if self._parts:
            headers |= {"parcel": self._message.headers["parcel"], "parts": self.count("parts")}
        if files := parcels_in({"files": self._message.headers.get("files")}):
            headers["files"] = " ".join(files)
        await self.session.put(queue, self._message.body, own | headers, self.ticket, level)
        await self.settle(keep_parts=True)

    async def requeue(self) -> None:
        if self.pending:
            with contextlib.suppress(Away):
                await self.session.do(self._message.nack())

    @property
    def _parts(self) -> Queue | None:
        parcel = str(self._message.headers.get("parcel"))
        return self.session.queues.parts(parcel) if re.fullmatch("[0-9a-f]{32}", parcel) else None

    async def _gather(
        self, queue: Queue, count: int, take: Callable[[int, bytes], Awaitable[None]]
    ) -> None:
        for attempt in range(TRIES):
            await asyncio.sleep(attempt * random.uniform(0.5, 2))
            if await self.session.peek(queue, count, take):
                return
        raise Malformed("some of its parts are missing")
