"""What stands behind the HTTP routes: an engine, or a front end. Each has an event loop."""

import asyncio
import logging
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Iterator, Sequence
from concurrent import futures
from concurrent.futures import Future
from contextlib import aclosing, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from dispatch.admission.admission import Tenant
from engine.errors import ExecutorLost, StartError, cancelled
from engine.job_service import refusals
from engine.job_service.events import follow
from engine.job_service.live_job import LiveJob
from engine.job_service.service import JobService
from engine.jobs import Job, Status
from engine.models.commands import Command, LoraFile
from engine.requests.adapters import OwnLora
from engine.requests.catalog import Catalog, ListedModel
from engine.requests.request import Request
from engine.tasks import Tasks
from engine.telemetry.timeline import Span
from stages.media.files import LocalFile

log = logging.getLogger(__name__)
T = TypeVar("T")
OnProgress = Callable[[int, int], None]

ALIVE_SECONDS = 5
SIGNAL_SECONDS = 1
"""A signal that the kernel gave to another thread is handled only once the main one wakes."""


class Service(ABC):
    """Owns an event loop and its thread, on which everything but the store and the models runs.

    `wait`, `hurry` and `show_life` are for other threads.
    """

    job_service: JobService
    """An engine that takes its jobs from a broker has none."""

    def __init__(self) -> None:
        self.crashed = threading.Event()
        self.failure: BaseException | None = None
        """Why it crashed."""
        self._loop: asyncio.AbstractEventLoop | None = None

    @property
    @abstractmethod
    def healthy(self) -> bool: ...

    @property
    def catalog(self) -> Catalog[ListedModel]:
        return self.job_service.catalog

    @abstractmethod
    async def report(self) -> dict[str, Any]:
        """The body of `/status`."""

    @abstractmethod
    async def spans(self, seconds: float) -> list[tuple[str | None, Span]]:
        """Give the spans of the last seconds, each with its engine's id if there is a broker."""

    @abstractmethod
    async def administer(self, command: Command, upload: LoraFile | None = None) -> dict[str, Any]:
        """Give the body of the route's answer."""

    @abstractmethod
    async def try_lora(self, tenant: str, lora: OwnLora, file: LocalFile) -> list[str]:
        """Give the warnings of a LoRA that is stored as an upload, or raise why it is unfit."""

    def forget_tenant(self, tenant: str) -> list[str]:
        """Drop what is kept of a tenant outside the store. Say where copies may remain."""
        return []

    @abstractmethod
    def _halt(self) -> None:
        """Stop all work, after a crash."""

    def hurry(self) -> None:
        """Do without the grace period when stopping. Safe in a signal handler."""
        if loop := self._loop:
            loop.call_soon_threadsafe(self._hurry.set)

    def show_life(self, file: Path | None) -> None:
        """Keep touching the file from the event loop, for health checks that have no HTTP."""

        async def keep_touching(file: Path) -> None:
            while not self.crashed.is_set():
                with suppress(OSError):
                    await asyncio.to_thread(file.touch)
                await asyncio.sleep(ALIVE_SECONDS)

        if file and self._loop:
            try:
                (file := file.expanduser()).touch()
            except OSError as error:
                raise StartError(f"--alive-file {file}: {error.strerror}") from None
            self._loop.call_soon_threadsafe(self._tasks.spawn, keep_touching(file))

    def wait(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Run a coroutine on the engine's loop, from another thread."""
        future = self._schedule(coroutine)
        try:
            while not future.done():
                futures.wait([future], SIGNAL_SECONDS)
            return future.result()
        finally:
            future.cancel()  # after a KeyboardInterrupt

    async def run(
        self,
        request: Request,
        tenant: Tenant | None = None,
        base_url: str = "",
        on_progress: OnProgress | None = None,
        warnings: Sequence[str] = (),
    ) -> Job:
        """Run a job to its end, as `Engine.generate` does, from code on the engine's loop."""
        live = await self.job_service.submit(request, tenant or Tenant(), base_url, False, warnings)
        try:
            if on_progress:
                await _report_steps(live, on_progress)
            await live.changes.until(lambda: live.status.final or live.shelved)
        finally:
            self.job_service.hang_up(live)
        job: Job = live.snapshot()
        if job.status is not Status.SUCCEEDED:
            raise job.error or cancelled()
        return job

    def _crash(self, error: BaseException) -> None:
        if self.crashed.is_set():
            return
        self.failure = error
        log.critical(
            "cannot go on: %s", error, exc_info=None if isinstance(error, ExecutorLost) else error
        )
        self._hurry.set()
        self._halt()
        self.crashed.set()

    @contextmanager
    def _event_loop(self) -> Iterator[None]:
        loop, finished = asyncio.new_event_loop(), asyncio.Event()

        def run() -> None:
            # On its way out, the runner cancels whatever is left and waits for it.
            with asyncio.Runner(loop_factory=lambda: loop) as runner:
                runner.run(finished.wait())

        thread = self._thread = threading.Thread(target=run, name="coordinator", daemon=True)
        self._loop, self._hurry, self._tasks = loop, asyncio.Event(), Tasks(self._crash)
        thread.start()
        try:
            yield
        finally:
            self._loop = None
            loop.call_soon_threadsafe(finished.set)
            thread.join()

    def _schedule(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        loop = self._loop
        if loop is None:
            coroutine.close()
            raise refusals.closed()
        return asyncio.run_coroutine_threadsafe(coroutine, loop)


async def _report_steps(live: LiveJob, on_progress: OnProgress) -> None:
    async with aclosing(follow(live)) as updates:
        async for update in updates:
            if isinstance(update, Job) and update.status is Status.RUNNING:
                on_progress(update.step, update.steps or update.step)
