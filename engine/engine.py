"""The server without HTTP."""

import asyncio
import itertools
import logging
import tempfile
import threading
from collections.abc import Callable, Coroutine, Iterator, Sequence
from concurrent import futures
from concurrent.futures import Future
from contextlib import ExitStack, aclosing, closing, contextmanager
from pathlib import Path
from typing import Any, Self, TypeVar

from dispatch.admission import Tenant
from engine import refusals, status
from engine.catalog import Catalog, Served, State
from engine.cluster import joined_ray, private_ray
from engine.config import Config
from engine.coordinator import Coordinator
from engine.errors import JobError, RayLost, StartError
from engine.events import follow
from engine.fleet import Fleet
from engine.hosting import Hosting, give_up
from engine.jobs import Job, Status
from engine.ledger import Ledger
from engine.preflight import check_defaults, find_checkpoint
from engine.request import Request
from engine.store import JobStore
from engine.store.folder import StateFolder
from engine.tasks import Tasks
from engine.trace import Trace
from stages.checkpoint import Checkpoint

log = logging.getLogger(__name__)
T = TypeVar("T")
OnProgress = Callable[[int, int], None]

SIGNAL_SECONDS = 1
"""A signal that the kernel gave to another thread is handled only once the main one wakes."""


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
        self.failure: BaseException | None = None
        """Why it crashed."""
        self._coordinator: Coordinator | None = None
        self._trace: Trace | None = None
        self._loop: asyncio.AbstractEventLoop | None = None

    def __enter__(self) -> Self:
        """Return when every model serves or has failed. Raise `StartError` if none serves."""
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
        request = self._parse({"prompt": prompt, **fields})
        return self.wait(self.run(request, on_progress=on_progress))

    async def generate_async(
        self, prompt: str, *, on_progress: OnProgress | None = None, **fields: Any
    ) -> Job:
        """Like `generate`. Cancelling the task cancels the job."""
        request = self._parse({"prompt": prompt, **fields})
        return await asyncio.wrap_future(self._schedule(self.run(request, on_progress=on_progress)))

    @property
    def healthy(self) -> bool:
        """Whether jobs are accepted, and some model has a worker or can wake one for each stage."""
        coordinator = self._coordinator
        ready = (model.deployment for model in self.catalog if model.state is State.READY)
        return bool(coordinator and self.ledger.admission.accepting) and any(
            coordinator and model and coordinator.can_serve(model) for model in ready
        )

    @property
    def catalog(self) -> Catalog:
        return self.ledger.catalog

    @property
    def fleet(self) -> Fleet:
        """For code on the engine's loop. Raises `JobError` while it is starting or stopping."""
        if not self._coordinator or not self.ledger.admission.accepting:
            raise refusals.closed()
        return self._coordinator.fleet

    @property
    def hosting(self) -> Hosting:
        """Like `fleet`."""
        if not self.ledger.admission.accepting:
            raise refusals.closed()
        return self._hosting

    def status(self) -> dict[str, Any]:
        def report() -> dict[str, Any]:
            return status.report(self.catalog, self.ledger.admission, self._coordinator)

        async def report_there() -> dict[str, Any]:
            return report()

        # Workers come and go on the engine's thread, so no other may look at them.
        elsewhere = self._loop and threading.current_thread() is not self._thread
        return self.wait(report_there()) if elsewhere else report()

    def hurry(self) -> None:
        """Do without the grace period when stopping. Safe in a signal handler."""
        if loop := self._loop:
            loop.call_soon_threadsafe(self._hurry.set)

    @contextmanager
    def opened(self) -> Iterator[None]:
        """The first half of starting: the store and the event loop. Stored jobs can be read."""
        config = self.config
        for model in config.served:
            check_defaults(model)
        with ExitStack() as stack:
            path = config.state_dir or Path(stack.enter_context(tempfile.TemporaryDirectory()))
            folder = stack.enter_context(closing(StateFolder(path)))
            store = JobStore(folder, config.keep_hours * 3600, config.keep_gb * 1e9)
            stack.callback(store.close)
            if config.trace_file:
                self._trace = stack.enter_context(closing(Trace(config.trace_file)))
            self._hurry, self._tasks = asyncio.Event(), Tasks(self._crash)
            stack.enter_context(self._event_loop())
            self.ledger = Ledger(config, store, self._tasks)
            self.wait(self.ledger.restore())
            yield

    @contextmanager
    def running(self) -> Iterator[None]:
        """The second half: Ray and the workers. Jobs are accepted."""
        checkpoints, address = self._find_checkpoints(), self.config.ray_address
        log.info(f"joining Ray at {address}" if address else "starting Ray")
        with joined_ray(address) if address else private_ray():
            try:
                self.wait(self._start(checkpoints))
                yield
            finally:
                self.wait(self._stop())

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
        """`generate`, for code on the engine's loop."""
        live = await self.ledger.submit(request, tenant or Tenant(), base_url, False, warnings)
        try:
            async with aclosing(follow(live)) as updates:
                async for update in updates:
                    stepped = update if isinstance(update, Job) else None
                    if on_progress and stepped and stepped.status is Status.RUNNING:
                        on_progress(stepped.step, stepped.steps or stepped.step)
        finally:
            self.ledger.hang_up(live)
        job = live.snapshot()
        if job.status is not Status.SUCCEEDED:
            raise job.error or JobError("cancelled", "the job was cancelled")
        return job

    def _parse(self, fields: dict[str, Any]) -> Request:
        if self._loop is None:
            raise refusals.closed()
        return self.catalog.parse(fields)

    def _find_checkpoints(self) -> dict[Served, Checkpoint]:
        """Before Ray is started, so that a mistake is told at once."""
        found = {}
        for model in (model for model in self.catalog if model.state is State.LOADING):
            try:
                found[model] = find_checkpoint(model.config)
            except StartError as error:
                give_up(model, error, self.catalog)
        if not found:
            raise StartError(self.catalog.default.error)
        return found

    async def _start(self, checkpoints: dict[Served, Checkpoint]) -> None:
        coordinator = Coordinator(self.config, self.ledger.set_serving, self._crash, self._trace)
        self._coordinator = coordinator
        self._hosting = Hosting(self.catalog, self.ledger, coordinator, self._tasks)
        await coordinator.start()
        self.ledger.open(coordinator)
        await asyncio.gather(*itertools.starmap(self._hosting.load, checkpoints.items()))
        if not any(model.state is State.READY for model in self.catalog):
            raise StartError(self.catalog.default.error)

    async def _stop(self) -> None:
        await self.ledger.drain(self.config.grace, self._hurry)
        coordinator, self._coordinator = self._coordinator, None
        if coordinator:
            await coordinator.close()

    def _crash(self, error: BaseException) -> None:
        if self.crashed.is_set():
            return
        self.failure = error
        log.critical(
            "cannot go on: %s", error, exc_info=None if isinstance(error, RayLost) else error
        )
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

        thread = self._thread = threading.Thread(target=run, name="coordinator", daemon=True)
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
