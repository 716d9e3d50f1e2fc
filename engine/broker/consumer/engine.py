"""An engine that takes its jobs from the broker."""

import asyncio
import contextlib
import tempfile
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from dispatch.cluster.prefetch import Appetite, Holding
from engine.broker.consumer.announcer import Voice
from engine.broker.consumer.consumer import Taker
from engine.broker.transport.connection import Link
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
            self.link = link = Link(config, tasks, prefetch=1)
            self._taker = Taker(self.ledger, link, self._appetite, tasks)
            self._voice = Voice(self, link, self._taker, self._serving, config.max_lora_mb, tasks)
            try:
                self.wait(link.start(self._begin))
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
        handlers = {**self._taker.handlers, **self._voice.handlers}
        await self.link.listen(session, handlers, f"{Instruction.type}.{self._voice.id}")
        await self._taker.begin(session)
        self._voice.begin(session)

    def _appetite(self, name: str, held: Collection[Holding]) -> Appetite:
        model = self.catalog.get(name)
        if self._coordinator and model and model.deployment and self.serves(model):
            return self._coordinator.appetite(model.deployment, held)
        return Appetite(0, 0)

    def _serving(self) -> list[str]:
        return [model.name for model in self.catalog if self.serves(model)]

    def _halt(self) -> None:
        # One of its jobs may be the cause, so they are not to go back as if nothing had happened.
        self._taker.abandon()
        super()._halt()

    async def _leave(self) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(PATIENCE_SECONDS):
                if not self.crashed.is_set():
                    await self._taker.finish()
                await self._voice.leave()
        self._taker.abandon()
        await self.link.close()
