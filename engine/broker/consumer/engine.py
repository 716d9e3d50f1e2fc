"""An engine that takes its jobs from the broker."""

import asyncio
import contextlib
from collections.abc import Iterator
from contextlib import contextmanager

from engine.broker.consumer.announcer import Announcer
from engine.broker.consumer.consumer import Consumer
from engine.broker.consumer.lora_cache import LoraCache
from engine.broker.transport.connection import Connection
from engine.broker.transport.messages import Instruction
from engine.broker.transport.session import TIMEOUT_SECONDS, Session
from engine.config import ServerConfig
from engine.core import EngineCore


class BrokerEngine(EngineCore):
    """Adds a connection, a consumer and an announcer to the core, all on its event loop.

    It has no job store. Any store in its state folder belongs to the front end beside it.
    """

    config: ServerConfig

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Connect before any model loads, so that front ends also learn of loading models."""
        with super().opened():
            self.connection = connection = Connection(self.config, self._tasks, prefetch=1)
            self._loras = LoraCache(connection, self.folder.spool, self._tasks)
            self._consumer = Consumer(self, connection, self._loras, self._tasks)
            most_mb = self.config.max_lora_mb
            self._announcer = Announcer(self, connection, self._consumer, most_mb, self._tasks)
            try:
                self.wait(connection.start(self._begin))
                yield
            finally:
                self.wait(self._leave())

    async def _begin(self, session: Session) -> None:
        handlers = {**self._consumer.handlers, **self._announcer.handlers, **self._loras.handlers}
        await self._loras.begin(session)
        await self.connection.listen(session, handlers, f"{Instruction.type}.{self._announcer.id}")
        await self._consumer.begin(session)
        self._announcer.begin(session)

    def _halt(self) -> None:
        # One of the jobs may have caused the crash, so they must go back as lost, and get a strike.
        self._consumer.abandon()
        super()._halt()

    async def _leave(self) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(TIMEOUT_SECONDS):
                if not self.crashed.is_set():
                    await self._consumer.finish()
                await self._announcer.leave()
        self._consumer.abandon()
        await self.connection.close()
