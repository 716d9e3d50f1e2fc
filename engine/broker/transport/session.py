"""One session with the broker. It ends as a whole when any connection or channel breaks."""

import asyncio
import contextlib
import re
import secrets
from collections.abc import Awaitable, Callable, Collection, Mapping
from pathlib import Path
from typing import Any, TypeVar

import aio_pika
from aio_pika.abc import AbstractChannel, AbstractConnection, AbstractIncomingMessage, AbstractQueue
from aio_pika.exceptions import ChannelPreconditionFailed, DeliveryError, PublishError
from yarl import URL

from engine.broker.transport.envelope import Envelope
from engine.broker.transport.messages import Attachment, Message
from engine.broker.transport.queues import Queue, Queues
from stages.errors import one_line
from stages.media.files import Content, LocalFile, opened
from stages.recipe import digest_of

T = TypeVar("T")
OnMessage = Callable[[AbstractIncomingMessage], None]

PART_BYTES = 4 * 2**20
"""A larger message is sent in parts of this size.

RabbitMQ 4 takes 16 MiB at most. On a slow network, smaller parts let broadcasts pass in between.
"""
TIMEOUT_SECONDS = 10


class Away(Exception):
    """The session has ended, so what was under way may or may not have happened."""


class Refused(Exception):
    """The broker did not take a message."""


class NoSuchQueue(Refused):
    pass


class OtherSecret(Exception):
    pass


class Session:
    """Owns the connections and channels of one session. It runs on the event loop.

    There are two connections, because a broker that is short of memory stops reading from those
    that publish. Acknowledgements free that memory, so they must still get through.
    """

    def __init__(self, queues: Queues, envelope: Envelope) -> None:
        self.id = secrets.token_hex(4)
        self.queues, self.envelope = queues, envelope
        self.ended: asyncio.Future[str] = asyncio.Future()
        self._connections: list[AbstractConnection] = []
        self._declared: dict[Queue, AbstractQueue] = {}
        self._calls: set[asyncio.Future[Any]] = set()

    async def open(self, url: URL, prefetch: int) -> None:
        """Connect. `prefetch` is how many unsettled messages each AMQP consumer may have."""
        await self.do(self._open(url, prefetch))

    async def close(self) -> None:
        self.end("it was closed")
        for connection in self._connections:
            with contextlib.suppress(Exception):
                await asyncio.wait_for(connection.close(), 2)
        for call in self._calls:
            call.cancel()

    def end(self, reason: object) -> None:
        if not self.ended.done():
            self.ended.set_result(str(reason))

    async def do(self, call: Awaitable[T]) -> T:
        """Await a call of the library. Raise `Refused`, or `Away` if the session ends.

        The call goes on if the caller is cancelled, because cancelling it would close its channel.
        """
        self._calls.add(task := asyncio.ensure_future(call))
        task.add_done_callback(self._forget)
        either: list[asyncio.Future[Any]] = [task, self.ended]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        error = task.exception() if task.done() and not task.cancelled() else None
        if isinstance(error, DeliveryError):
            raise NoSuchQueue if isinstance(error, PublishError) else Refused
        if error or not task.done() or task.cancelled():
            self.end(one_line(error) if error else "the connection broke")
            raise Away(self.ended.result()) from error
        return task.result()

    # Queues

    async def declare(self, queue: Queue) -> int:
        """Create the queue if it is missing, and give the number of messages that wait in it."""
        declared = self._declared[queue] = await self.do(_declare(self._inbound, queue))
        return declared.declaration_result.message_count or 0

    async def delete(self, queue: Queue) -> None:
        self._declared.pop(queue, None)
        await self.do(self._inbound.queue_delete(queue.name))

    async def consume(self, queue: Queue, tag: str, rank: int, on_message: OnMessage) -> None:
        """Subscribe. A message comes only when no subscriber of a higher `rank` has room."""
        if queue not in self._declared:
            await self.declare(queue)
        consume, callback = self._declared[queue].consume, _awaitable(on_message)
        await self.do(consume(callback, consumer_tag=tag, arguments={"x-priority": rank}))

    async def open_inbox(self, on_message: OnMessage) -> str:
        """Subscribe to a new queue that lasts as long as this session, and give its name."""

        async def subscribe() -> None:
            queue = await self._inbound.declare_queue(name, exclusive=True)
            await queue.consume(_awaitable(on_message))

        name = f"{self.queues.prefix}.inbox.{secrets.token_hex(8)}"
        await self.do(subscribe())
        return name

    async def cancel(self, queue: Queue, tag: str) -> None:
        await self.do(self._declared[queue].cancel(tag))

    async def send(
        self,
        queue: Queue | str,
        message: Message,
        ticket: str,
        level: int = 0,
        files: Mapping[str, LocalFile] = {},
    ) -> None:
        """Return once the message is on the broker's disk. A queue name is not declared first."""
        attached = {name: await self._attach(file) for name, file in files.items()}
        body, headers = await self._wrap(
            message.model_copy(update={"files": attached}) if files else message
        )
        # Whoever settles the message deletes these, and may not have been able to open it.
        headers |= {"files": " ".join(file.parcel for file in attached.values())} if files else {}
        try:
            await self.put(queue, body, headers, ticket, level)
        except Refused:
            for parcel in parcels_in(headers):
                await self.delete(self.queues.parts(parcel))
            raise

    async def put(
        self, queue: Queue | str, body: bytes, headers: Mapping[str, Any], name: str, level: int = 0
    ) -> None:
        if isinstance(queue, Queue) and queue not in self._declared:
            await self.declare(queue)
        message = aio_pika.Message(
            body, headers=dict(headers), message_id=name, priority=level, delivery_mode=2
        )
        key = queue.name if isinstance(queue, Queue) else queue
        await self.do(self._confirmed.default_exchange.publish(message, key))

    async def peek(
        self, queue: Queue, count: int, take: Callable[[int, bytes], Awaitable[None]]
    ) -> bool:
        """Read a parcel's parts, and leave them in their queue. Say whether all were there."""

        async def peek() -> set[int] | OSError:
            found: set[int] = set()
            async with self._connections[0].channel(publisher_confirms=False) as channel:
                declared = await _declare(channel, queue)
                while len(found) < count and (got := await declared.get(fail=False, timeout=None)):
                    number = (got.message_id or "").rpartition(".")[2]
                    if number.isdecimal() and int(number) < count:
                        try:
                            await take(int(number), got.body)
                        except OSError as error:  # This is no fault of the session's.
                            return error
                        found.add(int(number))
            return found

        if isinstance(found := await self.do(peek()), OSError):
            raise found
        return len(found) == count

    # Broadcasts, which reach only those who are connected at that moment

    async def listen(self, topics: Collection[str], on_message: OnMessage) -> None:
        async def listen() -> None:
            name = f"{self.queues.prefix}.listener.{secrets.token_hex(8)}"
            queue = await self._inbound.declare_queue(name, exclusive=True)
            for topic in topics:
                await queue.bind(self._news.name, topic)
            await queue.consume(_awaitable(on_message), no_ack=True)

        await self.do(listen())

    async def tell(self, message: Message, topic: str | None = None) -> None:
        """Broadcast a message. One that is larger than `PART_BYTES` must have only one listener."""
        body, headers = await self._wrap(message)
        news = aio_pika.Message(body, headers=headers)
        await self.do(self._news.publish(news, topic or message.type, mandatory=False))

    async def _wrap(self, message: Message) -> tuple[bytes, dict[str, Any]]:
        """Pack and sign a message, and give its body and headers.

        A large body is put in parts into a queue of its own, and one empty message refers to it.
        """
        body = self.envelope.pack(message)
        headers: dict[str, Any] = {"signature": self.envelope.sign(body)}
        if len(body) <= PART_BYTES:
            return body, headers
        parcel, parts = await self._put_parts(body)
        return b"", headers | {"parcel": parcel, "parts": parts}

    async def _attach(self, file: LocalFile) -> Attachment:
        digest = await asyncio.to_thread(digest_of, Path(file))
        parcel, parts = await self._put_parts(file)
        return Attachment(parcel=parcel, parts=parts, sha256=digest)

    async def _put_parts(self, content: Content) -> tuple[str, int]:
        queue, count = self.queues.parts(parcel := secrets.token_hex(16)), 0
        with opened(content) as file:
            while part := await asyncio.to_thread(file.read, PART_BYTES):
                await self.put(queue, part, {}, f"{parcel}.{count:06}")
                count += 1
        self._declared.pop(queue, None)
        return parcel, count

    async def _open(self, url: URL, prefetch: int) -> None:
        for _ in range(2):
            self._connections.append(await aio_pika.connect(url, timeout=TIMEOUT_SECONDS))
        inbound, outbound = self._connections
        self._inbound = await inbound.channel(publisher_confirms=False)
        self._confirmed = await outbound.channel(on_return_raises=True)
        unconfirmed = await outbound.channel(publisher_confirms=False)
        await self._check_secret()
        for channel in (self._inbound, self._confirmed, unconfirmed):
            channel.close_callbacks.add(self._on_close)
        underlay: Any = await self._inbound.get_underlay_channel()
        underlay.on_consumer_cancel_callbacks.add(lambda *_: self.end("a queue was deleted"))
        await self._inbound.set_qos(prefetch)
        self._news = await unconfirmed.declare_exchange(f"{self.queues.prefix}.news", durable=True)

    async def _check_secret(self) -> None:
        """Raise `OtherSecret` if the others on these queues sign with a different secret.

        An engine with the wrong secret would treat every job as forged. The check works because
        RabbitMQ compares an exchange's arguments with those that it was first declared with.
        """
        name = f"{self.queues.prefix}.secret"
        mark = {"alternate-exchange": f"{name}.{self.envelope.sign(b'')[:8]}"}
        try:
            await self._confirmed.declare_exchange(name, durable=True, arguments=dict(mark))
        except ChannelPreconditionFailed:
            raise OtherSecret(
                "the others on this --queue-name sign with another secret; give all the same"
                f" --broker-secret, or to change it, delete the exchange {name}"
            ) from None

    def _on_close(self, _: object, error: BaseException | None) -> None:
        self.end(one_line(error) if isinstance(error, Exception) else "the connection broke")

    def _forget(self, call: asyncio.Future[Any]) -> None:
        self._calls.discard(call)
        if not call.cancelled():
            call.exception()


def parcels_in(headers: Mapping[str, Any]) -> list[str]:
    """Name the parcels of a message's body and of its files."""
    return re.findall(r"\b[0-9a-f]{32}\b", f"{headers.get('parcel')} {headers.get('files')}")


def _declare(channel: AbstractChannel, queue: Queue) -> Awaitable[AbstractQueue]:
    return channel.declare_queue(queue.name, durable=True, arguments=queue.arguments)


def _awaitable(on_message: OnMessage) -> Callable[[AbstractIncomingMessage], Awaitable[None]]:
    async def call(message: AbstractIncomingMessage) -> None:
        on_message(message)

    return call
