"""A front end takes requests and stores jobs. Engines behind the broker do the work."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from aio_pika.abc import AbstractIncomingMessage

from dispatch.admission.admission import Admission
from engine.broker.frontend.admin import AdminRelay
from engine.broker.frontend.registry import Registry, engines_status
from engine.broker.frontend.runner import BrokerRunner, FrontEndJobService
from engine.broker.transport import messages
from engine.broker.transport.connection import Connection, Handlers
from engine.broker.transport.delivery import Delivery
from engine.broker.transport.envelope import Malformed
from engine.broker.transport.queues import level_of
from engine.broker.transport.session import Away, NoSuchQueue, Refused, Session
from engine.config.front_end import FrontEndConfig
from engine.errors import StartError
from engine.job_service.finalizer import Finalizer
from engine.job_service.live_job import LiveJobs
from engine.models.commands import Command, LoraFile
from engine.requests.adapters import OwnLora
from engine.service import Service
from engine.store import JobStore, StoreError
from engine.store.folder import StateFolder
from engine.store.outputs import shared_outputs
from engine.telemetry.timeline import Span
from stages.media.files import LocalFile

log = logging.getLogger(__name__)

SYNC_SECONDS = 1.0
RESULTS_AT_ONCE = 16


class FrontEnd(Service):
    """Builds a job service whose runner is the broker, and keeps it in step with the store.

    It owns the store, the connection and the event loop. Its context managers and `wind_down` are
    for the main thread.
    """

    def __init__(self, config: FrontEndConfig) -> None:
        super().__init__()
        self.config = config
        self._draining: asyncio.Task[None] | None = None

    @property
    def healthy(self) -> bool:
        accepting = self._live.admission.accepting
        return bool(accepting and self.connection.session and self._registry.serving)

    async def report(self) -> dict[str, Any]:
        await self._registry.refresh()
        engines = engines_status(self._registry, connected=bool(self.connection.session))
        return self.job_service.report() | engines

    async def spans(self, seconds: float) -> list[tuple[str | None, Span]]:
        reports = await self._registry.refresh(seconds)
        since = time.time() - seconds
        # A report may also answer another caller who asked for a longer time.
        return [(r.engine, s) for r in reports for s in r.spans if (s.ended or since) >= since]

    async def administer(self, command: Command, upload: LoraFile | None = None) -> dict[str, Any]:
        return await self._admin.relay(command, upload) or await self.report()

    async def try_lora(self, tenant: str, lora: OwnLora, file: LocalFile) -> list[str]:
        return await self._admin.try_lora(tenant, lora)

    def forget_tenant(self, tenant: str) -> list[str]:
        self.connection.tell(messages.Forget(tenant=tenant))
        return ["the broker keeps a cancelled job until an engine takes it, or as a dead letter"]

    @contextmanager
    def opened(self, folder: StateFolder) -> Iterator[None]:
        config = self.config
        with closing(_open_store(config, folder)) as store, self._event_loop():
            self.connection = connection = Connection(config, self._tasks, RESULTS_AT_ONCE)
            admission = Admission(config.max_queue, config.max_wait, broker_level=level_of)
            self._live = LiveJobs(admission, config.max_upload_mb)
            self._registry = Registry(connection, store, self._live, config.default_model)
            finalizer = Finalizer(config, self._live, store, self._tasks)
            self._runner = BrokerRunner(self._registry, finalizer, connection)
            self.job_service = FrontEndJobService(self._registry, finalizer, self._runner)
            self._admin = AdminRelay(self._registry, self._runner, connection, config.max_upload_mb)
            try:
                self.wait(self._start(finalizer))
                yield
            finally:
                self.wait(connection.close())

    @contextmanager
    def running(self) -> Iterator[None]:
        """On leaving this context, give the grace period to the clients that are still waiting."""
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
            self._draining = asyncio.create_task(self._runner.drain(self.config.grace, self._hurry))

    async def _drained(self) -> None:
        assert self._draining
        await self._draining

    async def _start(self, finalizer: Finalizer) -> None:
        try:
            await self._registry.sync()
            await self._runner.sync()
            await finalizer.start()
        except StoreError as error:
            raise StartError(f"cannot read the job store: {error}") from None
        await self.connection.start(self._begin)
        self._live.admission.accepting = True
        self._tasks.spawn(self._keep_syncing())

    async def _begin(self, session: Session) -> None:
        def receive(message: AbstractIncomingMessage) -> None:
            self._tasks.spawn(self._receive(Delivery(session, message)))

        handlers: Handlers = {
            messages.EngineHeartbeat: self._runner.on_heartbeat,
            messages.Report: self._registry.on_report,
            messages.Answer: self._admin.on_answer,
            messages.PreviewMessage: self._runner.on_preview,
            messages.Notice: self._runner.on_notice,
        }
        await self.connection.listen(session, handlers)
        await session.consume(self._runner.outbox.results, "results", 0, receive)
        self._tasks.spawn(self._keep_sending(session))

    async def _receive(self, delivery: Delivery) -> None:
        with contextlib.suppress(Away):
            try:
                message: messages.Message = await delivery.open(messages.Result, messages.Wanted)
                if isinstance(message, messages.Wanted):
                    await self._supply(delivery.session, message)
                elif isinstance(message, messages.Result):
                    files = await delivery.fetch(message, self.job_service.store.folder.spool)
                    await self._runner.on_result(message, files)
            except Malformed as problem:
                log.error("dropped a result: %s", problem)
            except (StoreError, OSError, Refused):
                await asyncio.sleep(SYNC_SECONDS)
                return await delivery.requeue()
            await delivery.settle()

    async def _supply(self, session: Session, wanted: messages.Wanted) -> None:
        files = await self.job_service.store.uploads.files([wanted.upload])
        with contextlib.suppress(NoSuchQueue):  # The engine has gone.
            await session.send(wanted.reply_to, messages.Supplied(), wanted.upload, files=files)

    async def _keep_sending(self, session: Session) -> None:
        outbox, jobs = self._runner.outbox, self._runner.tickets.values()
        self.connection.tell(messages.Question(id=""))
        # The engines need time to reconnect too, before their jobs count as lost.
        for job in filter(lambda job: job.sent, jobs):
            outbox.note_seen(job)
        while not session.ended.done():
            with contextlib.suppress(Away, Refused, StoreError, OSError):
                await outbox.sweep(session, list(jobs))
            await asyncio.wait([session.ended], timeout=SYNC_SECONDS)
        self._registry.expire(everyone=True)

    async def _keep_syncing(self) -> None:
        while True:
            await asyncio.sleep(SYNC_SECONDS)
            self._registry.expire()
            with contextlib.suppress(StoreError):
                await self._registry.sync()
                await self._runner.sync()


def _open_store(config: FrontEndConfig, folder: StateFolder) -> JobStore:
    if not (config.database_url and config.output_url):
        return JobStore(folder, *config.keep)
    from engine.store.postgres import Postgres

    outputs = shared_outputs(config.output_url)
    database = Postgres(config.database_url.get_secret_value())
    return JobStore(folder, *config.keep, (database, outputs))
