"""A front end: it takes requests and keeps jobs, and engines beyond the broker do the work."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from engine.broker.frontend.admin import Admin
from engine.broker.frontend.registry import Registry
from engine.broker.frontend.runner import FleetLedger
from engine.broker.frontend.status import fleet_status
from engine.broker.transport.connection import Connection
from engine.broker.transport.delivery import Delivery
from engine.broker.transport.envelope import Malformed
from engine.broker.transport.messages import (
    Answer,
    EngineHeartbeat,
    Notice,
    PreviewMessage,
    Question,
    Report,
    Result,
)
from engine.broker.transport.session import Away, Refused, Session
from engine.config.front_end import FrontEndConfig
from engine.errors import StartError
from engine.models.commands import Command, LoraFile
from engine.service import Service
from engine.store import JobStore, StoreError
from engine.store.folder import StateFolder
from engine.store.outputs import shared_outputs
from engine.telemetry.timeline import Span

log = logging.getLogger(__name__)

SYNC_SECONDS = 1.0
RESULTS_AT_ONCE = 16


class FrontEnd(Service):
    ledger: FleetLedger

    def __init__(self, config: FrontEndConfig) -> None:
        super().__init__()
        self.config = config
        self._draining: asyncio.Task[None] | None = None

    @property
    def healthy(self) -> bool:
        return bool(
            self.ledger.admission.accepting and self.connection.session and self._fleet.serving
        )

    async def report(self) -> dict[str, Any]:
        await self._fleet.refresh()
        return self.ledger.report() | fleet_status(self._fleet, bool(self.connection.session))

    async def spans(self, seconds: float) -> list[tuple[str | None, Span]]:
        reports = await self._fleet.refresh(seconds)
        since = time.time() - seconds
        # A report may also answer somebody who asked for more.
        return [(r.engine, s) for r in reports for s in r.spans if (s.ended or since) >= since]

    async def administer(self, command: Command, upload: LoraFile | None = None) -> dict[str, Any]:
        return await self._admin.relay(command, upload) or await self.report()

    @contextmanager
    def opened(self, folder: StateFolder) -> Iterator[None]:
        config = self.config
        with closing(_open_store(config, folder)) as store, self._event_loop():
            self.connection = connection = Connection(config, self._tasks, RESULTS_AT_ONCE)
            self._fleet = Registry(connection, store, config.default_model)
            self.ledger = FleetLedger(config, self._fleet, store, connection, self._tasks)
            self._fleet.on_serving = self.ledger.set_serving
            self._admin = Admin(self.ledger, connection, config.max_upload_mb)
            try:
                self.wait(self._start())
                yield
            finally:
                self.wait(connection.close())

    @contextmanager
    def running(self) -> Iterator[None]:
        """On leaving, clients that wait here get the grace period."""
        try:
            yield
        finally:
            self.wind_down()
            self.wait(self._drained())

    def wind_down(self) -> None:
        """Let the grace period begin."""
        assert self._loop
        self._loop.call_soon_threadsafe(self._halt)

    def _halt(self) -> None:
        if not self._draining:
            self._draining = asyncio.create_task(self.ledger.drain(self.config.grace, self._hurry))

    async def _drained(self) -> None:
        assert self._draining
        await self._draining

    async def _start(self) -> None:
        try:
            await self._fleet.sync()
            await self.ledger.sync()
            await self.ledger.restore()
        except StoreError as error:
            raise StartError(f"cannot read the job store: {error}") from None
        await self.connection.start(self._begin)
        self.ledger.admission.accepting = True
        self._tasks.spawn(self._keep_syncing())

    async def _begin(self, session: Session) -> None:
        ledger, fleet = self.ledger, self._fleet

        def on_heartbeat(heartbeat: EngineHeartbeat) -> None:
            fleet.on_heartbeat(heartbeat)
            ledger.on_heartbeat(heartbeat)

        handlers = {
            EngineHeartbeat: on_heartbeat,
            Report: fleet.hear_report,
            Answer: self._admin.hear,
        }
        news = {PreviewMessage: ledger.hear_preview, Notice: ledger.hear_notice}
        await self.connection.listen(session, {**handlers, **news})  # type: ignore[dict-item]
        await session.consume(
            ledger.outbox.results,
            "results",
            0,
            lambda message: self._tasks.spawn(self._receive(Delivery(session, message))),
        )
        self._tasks.spawn(self._keep_sending(session))

    async def _receive(self, delivery: Delivery) -> None:
        with contextlib.suppress(Away):
            try:
                await self.ledger.receive(await delivery.open(Result))
            except Malformed as problem:
                log.error("dropped a result: %s", problem)
            except StoreError:
                await asyncio.sleep(SYNC_SECONDS)
                return await delivery.requeue()
            await delivery.settle()

    async def _keep_sending(self, session: Session) -> None:
        outbox, jobs = self.ledger.outbox, self.ledger.tickets.values()
        self.connection.tell(Question(id=""))
        # Their engines need time to come back too.
        for job in filter(lambda job: job.sent, jobs):
            outbox.note_seen(job)
        while not session.ended.done():
            with contextlib.suppress(Away, Refused, StoreError):
                await outbox.sweep(session, list(jobs))
            await asyncio.wait([session.ended], timeout=SYNC_SECONDS)
        self._fleet.expire(everyone=True)

    async def _keep_syncing(self) -> None:
        while True:
            await asyncio.sleep(SYNC_SECONDS)
            self._fleet.expire()
            with contextlib.suppress(StoreError):
                await self._fleet.sync()
                await self.ledger.sync()


def _open_store(config: FrontEndConfig, folder: StateFolder) -> JobStore:
    if not (config.database_url and config.output_url):
        return JobStore(folder, *config.keep)
    from engine.store.postgres import Postgres

    outputs = shared_outputs(config.output_url)
    return JobStore(
        folder, *config.keep, (Postgres(config.database_url.get_secret_value()), outputs)
    )
