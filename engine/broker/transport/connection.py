"""The connection to the broker, which opens a new session whenever one breaks."""

import asyncio
import contextlib
import logging
import ssl
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from aiormq import exceptions
from yarl import URL

from engine.broker.transport.delivery import Delivery
from engine.broker.transport.envelope import Envelope, Malformed
from engine.broker.transport.messages import Message
from engine.broker.transport.queues import Queues
from engine.broker.transport.session import Away, OtherSecret, Refused, Session
from engine.config.front_end import BrokerSettings
from engine.errors import StartError
from engine.tasks import Changes, Tasks

log = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 15
"""This is AMQP's own heartbeat. If about two are missed, the broker takes back the jobs."""
RETRY_SECONDS = 0.5

_PERMANENT_ERRORS = (
    OtherSecret,
    FileNotFoundError,
    ssl.SSLError,
    exceptions.AuthenticationError,
    exceptions.ProbableAuthenticationError,
    exceptions.AMQPChannelError,
    exceptions.ProtocolSyntaxError,
)
"""Waiting does not fix these errors, so they stop the start."""

Handlers = Mapping[type[Message], Callable[[Any], None]]


def _log_alarms(record: logging.LogRecord) -> bool:
    """Log the broker's resource alarms, which aiormq reports only in its log. Drop the rest."""
    if "was blocked" in str(record.msg) and isinstance(record.args, tuple):
        log.warning("the broker takes no messages while its alarm lasts: %r", record.args[-1])
    elif "was unblocked" in str(record.msg):
        log.info("the broker's alarm is over")
    return False


class Connection:
    """Owns the current session with the broker, and replaces it when it breaks.

    It runs on the event loop.
    """

    def __init__(self, settings: BrokerSettings, tasks: Tasks, prefetch: int) -> None:
        assert settings.broker
        # These libraries log every broken connection with a traceback. At lower levels they also
        # log each frame, including the login.
        for name in ("aio_pika", "aiormq"):
            logging.getLogger(name).setLevel(logging.CRITICAL)
        logging.getLogger("aiormq.connection").setLevel(logging.WARNING)
        logging.getLogger("aiormq.connection").addFilter(_log_alarms)
        url = URL(settings.broker.get_secret_value())
        heartbeat = url.query.get("heartbeat", "")
        self.heartbeat = (heartbeat.isdecimal() and int(heartbeat)) or HEARTBEAT_SECONDS
        self.where = str(url.origin())
        self.queues = Queues(settings.queue_name)
        self.changes = Changes()
        secret = settings.broker_secret and settings.broker_secret.get_secret_value()
        self._envelope = Envelope(secret or url.password or "guest", settings.queue_name)
        self._url = url.update_query(heartbeat=self.heartbeat)
        self._prefetch = prefetch
        self._session: Session | None = None
        self._tasks = Tasks(tasks.on_crash)

    @property
    def session(self) -> Session | None:
        return self._session if self._session and not self._session.ended.done() else None

    async def start(self, prepare: Callable[[Session], Awaitable[None]]) -> None:
        """Keep connecting in the background, and return after the first try.

        `prepare` runs for each new session. It is not an error if the broker is not up yet.
        """
        first: asyncio.Future[None] = asyncio.Future()
        self._tasks.spawn(self._keep_connected(prepare, first))
        await first

    async def close(self) -> None:
        self._tasks.cancel()
        if self._session:
            await self._session.close()

    async def connected(self) -> Session:
        return await self.changes.until(lambda: self.session)

    def tell(self, message: Message) -> None:
        """Broadcast the message in the background. It is dropped if there is no session now."""

        async def tell(session: Session) -> None:
            with contextlib.suppress(Away, Refused):
                await session.tell(message)

        if session := self.session:
            self._tasks.spawn(tell(session))

    async def listen(self, session: Session, handlers: Handlers, *topics: str) -> None:
        """Receive the broadcasts of each type in `handlers`, and those sent to the `topics`."""

        async def hear(delivery: Delivery) -> None:
            try:
                message = await delivery.open(*handlers)
                await delivery.discard_parts()
            except Malformed as problem:
                log.warning("ignored a message: %s", problem)
            except Away:
                pass
            else:
                handlers[type(message)](message)

        topics = (*(kind.type for kind in handlers), *topics)
        await session.listen(topics, lambda raw: self._tasks.spawn(hear(Delivery(session, raw))))

    async def _keep_connected(
        self, prepare: Callable[[Session], Awaitable[None]], first: asyncio.Future[None]
    ) -> None:
        told = None
        while True:
            session = Session(self.queues, self._envelope)
            try:
                await session.open(self._url, self._prefetch)
                await prepare(session)
            except Away as away:
                cause = away.__cause__
                # The broker also answers "not found" for a queue whose node is down.
                temporary = isinstance(cause, exceptions.ChannelNotFoundEntity)
                causes = (cause, cause and cause.__cause__)
                permanent = any(isinstance(error, _PERMANENT_ERRORS) for error in causes)
                if permanent and not (first.done() or temporary):
                    await session.close()
                    # When a vhost is refused, the library only names the frame that it expected.
                    vhost = "Connection.OpenOk" in str(away)
                    problem = "there is no such vhost for this user" if vhost else str(away)
                    return first.set_exception(StartError(f"--broker {self.where}: {problem}"))
            else:
                log.info("connected to the broker at %s", self.where)
                self._session, told = session, None
                self.changes.announce()
            if not first.done():
                first.set_result(None)
            if told != (problem := await asyncio.shield(session.ended)):
                log.warning("the broker at %s is away: %s", self.where, told := problem)
            self.changes.announce()
            await session.close()
            await asyncio.sleep(RETRY_SECONDS)
