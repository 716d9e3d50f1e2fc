"""The server without HTTP."""

import asyncio
import logging
import threading
from collections.abc import Callable, Coroutine, Mapping
from concurrent.futures import Future
from contextlib import ExitStack
from typing import Any, Self, TypeVar

from engine import status
from engine.cluster import private_ray
from engine.config import Config
from engine.coordinator import Coordinator
from engine.errors import JobError, StartError
from engine.fleet import Fleet
from engine.jobs import Job
from engine.request import Request
from engine.spec import specify
from stages.checkpoint import Checkpoint
from stages.errors import CheckpointError
from stages.options import parse_dtype

log = logging.getLogger(__name__)
T = TypeVar("T")
OnProgress = Callable[[int, int], None]


class Engine:
    """Starts the pools on entering a `with` block, and stops them on leaving it.

        with Engine("black-forest-labs/FLUX.1-schnell", denoisers=4) as engine:
            engine.generate("a lighthouse", seed=7).outputs[0].image.save("out.png")

    `settings` are the fields of `Config`. Any thread and any event loop may call the methods.
    """

    def __init__(self, model: Any = None, *, config: Config | None = None, **settings: Any) -> None:
        if config and (settings or model):
            raise TypeError("give either a config or settings, not both")
        self.config = config or Config(model=model, **settings)
        self.crashed = threading.Event()
        self._fleet: Fleet | None = None
        self._coordinator: Coordinator | None = None
        self._loop: asyncio.AbstractEventLoop | None = None
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> None:
        """Return when every worker is warm, or raise `StartError`."""
        checkpoint = self._check_settings()
        try:
            log.info("starting Ray")
            self._cleanup.enter_context(private_ray())
            self._start_loop()
            self._wait(self._start(checkpoint))
        except BaseException:
            self.stop()
            raise

    def stop(self) -> None:
        self._cleanup.close()

    @property
    def healthy(self) -> bool:
        """Whether every stage has a worker that is ready."""
        if not self._coordinator or not self._fleet or self.crashed.is_set():
            return False
        pools = self._fleet.pools.values()
        return all(any(member.state == "ready" for member in pool.members) for pool in pools)

    def status(self) -> dict[str, Any]:
        coordinator = self._coordinator
        return status.report(self.config, self._fleet, coordinator and coordinator.scheduler)

    def generate(self, prompt: str, *, on_progress: OnProgress | None = None, **fields: Any) -> Job:
        """Run a job with the fields of `POST /generate`, and raise `JobError` if it fails.

        `on_progress(step, steps)` is called on the engine's thread, and must be quick.
        """
        return self._wait(self._run({"prompt": prompt, **fields}, on_progress))

    async def generate_async(
        self, prompt: str, *, on_progress: OnProgress | None = None, **fields: Any
    ) -> Job:
        """Like `generate`. Cancelling the task cancels the job."""
        return await self.run({"prompt": prompt, **fields}, on_progress)

    async def run(self, fields: Mapping[str, Any], on_progress: OnProgress | None = None) -> Job:
        """Like `generate_async`, for fields that come from outside."""
        return await asyncio.wrap_future(self._submit(self._run(fields, on_progress)))

    def _check_settings(self) -> Checkpoint:
        """Everything that can be found wrong before Ray starts."""
        config = self.config
        try:
            _ = Request.parse({"prompt": "", **config.default}, {}).sides
        except JobError as error:
            raise StartError(f"--default {error}") from None
        try:
            checkpoint = Checkpoint.find(
                config.named_model[1], config.revision, config.trust_remote_code
            )
        except CheckpointError as error:
            raise StartError(str(error)) from error
        for name in parse_dtype(config.dtype).keys() - {"", *checkpoint.components}:
            raise StartError(f"--dtype: the model has no component {name!r}")
        return checkpoint

    def _start_loop(self) -> None:
        loop = self._loop = asyncio.new_event_loop()
        thread = threading.Thread(target=loop.run_forever, name="coordinator", daemon=True)
        thread.start()

        def stop() -> None:
            stopping = self._submit(self._stop())
            self._loop = None
            stopping.result()
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
            loop.close()

        self._cleanup.callback(stop)

    async def _start(self, checkpoint: Checkpoint) -> None:
        fleet = self._fleet = Fleet(self.config, checkpoint)
        await fleet.start()
        assert fleet.interface
        try:
            specify(
                Request.parse({"prompt": ""}, self.config.default), fleet.interface, self.config
            )
        except JobError as error:
            raise StartError(f"--default {error}") from None
        self._coordinator = Coordinator(self.config, fleet, lambda _: self.crashed.set())

    async def _stop(self) -> None:
        coordinator, fleet = self._coordinator, self._fleet
        self._coordinator = self._fleet = None
        if coordinator:
            coordinator.stop()
        # Callers who were waiting get their errors before the loop goes away.
        await asyncio.gather(
            *asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True
        )
        if fleet:
            fleet.close()

    async def _run(self, fields: Mapping[str, Any], on_progress: OnProgress | None) -> Job:
        request = Request.parse(fields, self.config.default)
        if not self._coordinator or not self._fleet or not self._fleet.interface:
            raise JobError("unavailable", "the server is starting or stopping")
        spec = specify(request, self._fleet.interface, self.config)
        job = await self._coordinator.run(spec, on_progress)
        if job.error:
            raise job.error
        return job

    def _submit(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        loop = self._loop
        if loop is None:
            coroutine.close()
            raise JobError("unavailable", "the engine is not running")
        return asyncio.run_coroutine_threadsafe(coroutine, loop)

    def _wait(self, coroutine: Coroutine[Any, Any, T]) -> T:
        future = self._submit(coroutine)
        try:
            return future.result()
        finally:
            future.cancel()  # after a KeyboardInterrupt
