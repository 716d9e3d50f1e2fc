"""The server without HTTP."""

import asyncio
import logging
import tempfile
import threading
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, aclosing, closing, contextmanager
from pathlib import Path
from typing import Any, Self, TypeVar

from dispatch.admission import Tenant
from engine import refusals, status
from engine.cluster import private_ray
from engine.config import Config
from engine.coordinator import Coordinator
from engine.errors import JobError
from engine.events import follow
from engine.fleet import Fleet
from engine.jobs import Job, Status
from engine.ledger import Ledger
from engine.preflight import check_defaults, find_checkpoint
from engine.request import Request
from engine.store import JobStore
from engine.store.folder import StateFolder
from engine.tasks import Tasks

log = logging.getLogger(__name__)
T = TypeVar("T")
OnProgress = Callable[[int, int], None]


class Engine:
    """Starts the pools on entering a `with` block, and stops them on leaving it.

        with Engine("black-forest-labs/FLUX.1-schnell", denoisers=4) as engine:
            engine.generate("a lighthouse", seed=7).outputs[0].image.save("out.png")

    `settings` are the fields of `Config`. Any thread and any event loop may call `generate`.
    """

    ledger: Ledger
    """For code that runs on the engine's own event loop, as the HTTP routes do."""

    def __init__(self, model: Any = None, *, config: Config | None = None, **settings: Any) -> None:
        if config and (settings or model):
            raise TypeError("give either a config or settings, not both")
        self.config = config or Config(model=model, **settings)
        self.crashed = threading.Event()
        self._fleet: Fleet | None = None
        self._coordinator: Coordinator | None = None
        self._loop: asyncio.AbstractEventLoop | None = None

    def __enter__(self) -> Self:
        """Return when every worker is warm, or raise `StartError`."""
        with ExitStack() as stack:
            stack.enter_context(self.opened())
            stack.enter_context(self.running())
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def generate(self, prompt: str, *, on_progress: OnProgress | None = None, **fields: Any) -> Job:
        """Run a job with the fields of `POST /generate`, and raise `JobError` unless it succeeds.

        `on_progress(step, steps)` is called on the engine's thread, and must be quick.
        """
        request = Request.parse({"prompt": prompt, **fields}, self.config.default)
        return self.wait(self.run(request, on_progress=on_progress))

    async def generate_async(
        self, prompt: str, *, on_progress: OnProgress | None = None, **fields: Any
    ) -> Job:
        """Like `generate`. Cancelling the task cancels the job."""
        request = Request.parse({"prompt": prompt, **fields}, self.config.default)
        return await asyncio.wrap_future(self._schedule(self.run(request, on_progress=on_progress)))

    @property
    def healthy(self) -> bool:
        """Whether jobs are accepted, and every stage has a worker that is ready."""
        return bool(
            self._coordinator and self._coordinator.serving and self.ledger.admission.accepting
        )

    def status(self) -> dict[str, Any]:
        scheduler = self._coordinator.scheduler if self._coordinator else None
        return status.report(self.config, self.ledger.admission, self._fleet, scheduler)

    def hurry(self) -> None:
        """Do without the grace period when stopping. Safe in a signal handler."""
        if loop := self._loop:
            loop.call_soon_threadsafe(self._hurry.set)

    @contextmanager
    def opened(self) -> Iterator[None]:
        """The first half of starting: the store and the event loop. Stored jobs can be read."""
        config = self.config
        check_defaults(config)
        with ExitStack() as stack:
            path = config.state_dir or Path(stack.enter_context(tempfile.TemporaryDirectory()))
            folder = stack.enter_context(closing(StateFolder(path)))
            store = JobStore(folder, config.keep_hours * 3600, config.keep_gb * 1e9)
            stack.callback(store.close)
            self._hurry, self._tasks = asyncio.Event(), Tasks(self._crash)
            stack.enter_context(self._event_loop())
            self.ledger = Ledger(config, store, self._tasks)
            self.wait(self.ledger.restore())
            yield

    @contextmanager
    def running(self) -> Iterator[None]:
        """The second half: Ray and the workers. Jobs are accepted."""
        fleet = Fleet(self.config, find_checkpoint(self.config))
        log.info("starting Ray")
        with private_ray():
            try:
                self.wait(self._start(fleet))
                yield
            finally:
                self.wait(self._stop(fleet))

    def wait(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Run a coroutine on the engine's loop, from another thread."""
        future = self._schedule(coroutine)
        try:
            return future.result()
        finally:
            future.cancel()  # after a KeyboardInterrupt

    async def run(
        self,
        request: Request,
        tenant: Tenant | None = None,
        base_url: str = "",
        on_progress: OnProgress | None = None,
    ) -> Job:
        """`generate`, for code on the engine's loop."""
        live = await self.ledger.submit(request, tenant or Tenant(), base_url, detached=False)
        try:
            async with aclosing(follow(live)) as updates:
                async for update in updates:
                    if on_progress and update and update.status is Status.RUNNING and update.steps:
                        on_progress(update.step, update.steps)
        finally:
            self.ledger.hang_up(live)
        job = live.snapshot()
        if job.status is not Status.SUCCEEDED:
            raise job.error or JobError("cancelled", "the job was cancelled")
        return job

    async def _start(self, fleet: Fleet) -> None:
        self._fleet = fleet
        await fleet.start()
        assert fleet.interface
        check_defaults(self.config, fleet.interface)
        self._coordinator = Coordinator(self.config, fleet, self.ledger.set_serving, self._crash)
        self.ledger.open(self._coordinator, fleet.interface)

    async def _stop(self, fleet: Fleet) -> None:
        await self.ledger.drain(self.config.grace, self._hurry)
        if self._coordinator:
            self._coordinator.stop()
        self._coordinator = self._fleet = None
        fleet.close()

    def _crash(self, error: BaseException) -> None:
        if self.crashed.is_set():
            return
        log.critical("the coordinator failed", exc_info=error)
        if self._coordinator:
            self._coordinator.stop()
        self._hurry.set()
        self._tasks.spawn(self.ledger.drain(0, self._hurry))
        self.crashed.set()

    @contextmanager
    def _event_loop(self) -> Iterator[None]:
        loop, finished = asyncio.new_event_loop(), asyncio.Event()

        def run() -> None:
            # On its way out, the runner cancels whatever is left and waits for it.
            with asyncio.Runner(loop_factory=lambda: loop) as runner:
                runner.run(finished.wait())

        thread = threading.Thread(target=run, name="coordinator", daemon=True)
        self._loop = loop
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
