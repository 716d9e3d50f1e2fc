"""The server without HTTP."""

import asyncio
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any, Self

from dispatch.admission.admission import Tenant
from engine.config import Config
from engine.core import EngineCore
from engine.job_service.finalizer import Finalizer
from engine.job_service.service import JobService
from engine.jobs import Job, Status
from engine.models.lifecycle import ModelLifecycle
from engine.requests.python_values import as_json, large_inputs, with_uploads
from engine.runtime.supervisor import Supervisor
from engine.service import OnProgress
from engine.store import JobStore
from stages.media.files import LocalFile


class Engine(EngineCore):
    """Starts the pools on entering a `with` or `async with` block, and stops them on leaving it.

        with Engine("stabilityai/stable-diffusion-xl-base-1.0") as engine:
            engine.generate("a lighthouse", seed=7).outputs[0].image.save("out.png")

    `settings` are the fields of `Config`. Any thread and any event loop may call `generate`.
    """

    def __init__(self, model: Any = None, *, config: Config | None = None, **settings: Any) -> None:
        if config and (settings or model):
            raise TypeError("give either a config or settings, not both")
        super().__init__(config or Config(model=model, **settings))

    def __enter__(self) -> Self:
        """Return when every model serves or has failed. Raise `StartError` if none serves."""
        with ExitStack() as stack:
            stack.enter_context(self.opened())
            stack.enter_context(self.running())
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    async def __aenter__(self) -> Self:
        """Start on another thread. If this is cancelled, the engine stops once it has started."""
        starting = asyncio.ensure_future(asyncio.to_thread(self.__enter__))
        try:
            return await asyncio.shield(starting)
        except asyncio.CancelledError:
            await asyncio.wait([starting])
            if not starting.exception():
                await self.__aexit__()
            raise

    async def __aexit__(self, *_: object) -> None:
        await asyncio.shield(asyncio.to_thread(self.__exit__))

    def generate(
        self, prompt: str | None = None, *, on_progress: OnProgress | None = None, **fields: Any
    ) -> Job:
        """Run a job with the fields of `POST /generate`, and raise `JobError` unless it succeeds.

        `on_progress(step, steps)` is called on the engine's thread, and must be quick.
        """
        return self.wait(self._generate({"prompt": prompt, **fields}, on_progress))

    async def generate_async(
        self, prompt: str | None = None, *, on_progress: OnProgress | None = None, **fields: Any
    ) -> Job:
        """Like `generate`. Cancelling the task cancels the job."""
        job = self._generate({"prompt": prompt, **fields}, on_progress)
        return await asyncio.wrap_future(self._schedule(job))

    @property
    def fleet(self) -> Supervisor:
        """It is for code on the engine's loop, and raises `JobError` unless jobs are accepted."""
        self.live.require_accepting()
        return self.coordinator.supervisor

    @property
    def hosting(self) -> ModelLifecycle:
        """The same holds as for `fleet`."""
        self.live.require_accepting()
        return self._models

    @contextmanager
    def opened(self) -> Iterator[None]:
        """This also opens the store. Its jobs can be read and cancelled while their models load."""
        with super().opened():
            store = JobStore(self.folder, *self.config.keep)
            self._after_the_loop.enter_context(closing(store))
            finalizer = Finalizer(self.config, self.live, store, self._tasks)
            self.job_service = self.ledger = JobService(self.catalog, finalizer, self.runner)
            self.wait(self._restore(finalizer))
            yield

    async def _restore(self, finalizer: Finalizer) -> None:
        for row in await finalizer.store.unfinished():
            uploaded = await finalizer.store.uploads.files(row.entry.held_uploads)
            self.live.note_restored(job := self.live.enter(row.entry), row.serial, uploaded)
            if not row.entry.detached:
                self.live.end(job, Status.CANCELLED)
            self._tasks.spawn(finalizer.finalize(job))
        await finalizer.start()

    def _status(self) -> dict[str, Any]:
        return self.job_service.report() | super()._status()

    async def _generate(self, fields: dict[str, Any], on_progress: OnProgress | None) -> Job:
        """A large input goes through the store, as an upload does, and is never in memory."""
        uploads, named = self.job_service.store.uploads, dict[int, dict[str, str]]()
        try:
            for key, content in large_inputs(fields).items():
                if isinstance(content, LocalFile):
                    named[key] = {"upload": (await uploads.add(Tenant().name, content)).id}
            plain = await asyncio.to_thread(as_json, with_uploads(fields, named))
            return await self.run(self.catalog.parse(plain), on_progress=on_progress)
        finally:
            for upload in named.values():
                await uploads.delete(upload["upload"])
