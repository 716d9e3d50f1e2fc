"""An engine that takes its jobs from the broker."""

import asyncio
import contextlib
import tempfile
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from dispatch.cluster.prefetch import HeldJob, Prefetch
from engine.broker.consumer.announcer import Announcer
from engine.broker.consumer.consumer import Consumer
from engine.broker.transport.connection import Connection
from engine.broker.transport.messages import Instruction
from engine.broker.transport.session import PATIENCE_SECONDS, Session
from engine.config import ServerConfig
from engine.engine import Engine
from engine.store import JobStore
from engine.store.folder import StateFolder


class BrokerEngine(Engine):
    config: ServerConfig

    @contextmanager
    def opened(self) -> Iterator[None]:
        """The broker is tried before anything loads, and hears of models that are loading."""
        with super().opened():
            config, tasks = self.config, self._tasks
            self.connection = connection = Connection(config, tasks, prefetch=1)
            self._consumer = Consumer(self.ledger, connection, self._prefetch, tasks)
            self._announcer = Announcer(
                self, connection, self._consumer, self._serving, config.max_lora_mb, tasks
            )
            try:
                self.wait(connection.start(self._begin))
                yield
            finally:
                self.wait(self._leave())

    @contextmanager
    def _open_store(self) -> Iterator[JobStore]:
        """The one in the state folder is the front end's, and this one stays empty."""
        with (
            tempfile.TemporaryDirectory() as path,
            closing(StateFolder(Path(path))) as folder,
            closing(JobStore(folder, *self.config.keep)) as store,
        ):
            yield store

    async def _begin(self, session: Session) -> None:
        handlers = {**self._consumer.handlers, **self._announcer.handlers}
        await self.connection.listen(session, handlers, f"{Instruction.type}.{self._announcer.id}")
        await self._consumer.begin(session)
        self._announcer.begin(session)

    def _prefetch(self, name: str, held: Collection[HeldJob]) -> Prefetch:
        model = self.catalog.get(name)
        if self._coordinator and model and model.deployment and self.serves(model):
            return self._coordinator.prefetch(model.deployment, held)
        return Prefetch(0, 0)

    def _serving(self) -> list[str]:
        return [model.name for model in self.catalog if self.serves(model)]

    def _halt(self) -> None:
        # One of its jobs may be the cause, so they are not to go back as if nothing had happened.
        self._consumer.abandon()
        super()._halt()

    async def _leave(self) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(PATIENCE_SECONDS):
                if not self.crashed.is_set():
                    await self._consumer.finish()
                await self._announcer.leave()
        self._consumer.abandon()
        await self.connection.close()
