"""The server without HTTP."""

import asyncio
import itertools
import logging
import tempfile
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, Self

from engine import status
from engine.config import Config
from engine.errors import StartError
from engine.executors.ray.cluster import cluster_has_gpus, joined_ray, private_ray
from engine.job_service import refusals
from engine.job_service.local_runner import LocalLedger
from engine.jobs import Job
from engine.models.admin import Administration
from engine.models.catalog import LocalCatalog, ServedModel
from engine.models.commands import Command, LoraFile
from engine.models.lifecycle import ModelLifecycle, give_up
from engine.models.preflight import check_defaults, find_checkpoint
from engine.requests.catalog import State
from engine.requests.python_values import as_json
from engine.requests.request import Request
from engine.runtime.coordinator import Coordinator
from engine.runtime.supervisor import Supervisor
from engine.service import OnProgress, Service
from engine.store import JobStore
from engine.store.folder import StateFolder
from engine.telemetry.collector import open_traces
from engine.telemetry.timeline import Span, Timeline
from stages.checkpoint import Checkpoint

log = logging.getLogger(__name__)


class Engine(Service):
    """Starts the pools on entering a `with` block, and stops them on leaving it.

        with Engine("stabilityai/stable-diffusion-xl-base-1.0") as engine:
            engine.generate("a lighthouse", seed=7).outputs[0].image.save("out.png")

    `settings` are the fields of `Config`. Any thread and any event loop may call `generate`.
    """

    ledger: LocalLedger

    def __init__(self, model: Any = None, *, config: Config | None = None, **settings: Any) -> None:
        if config and (settings or model):
            raise TypeError("give either a config or settings, not both")
        self.config = config or Config(model=model, **settings)
        super().__init__()
        self._coordinator: Coordinator | None = None

    def __enter__(self) -> Self:
        """Return when every model serves or has failed. Raise `StartError` if none serves."""
        with ExitStack() as stack:
            stack.enter_context(self.opened())
            stack.enter_context(self.running())
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def generate(
        self, prompt: str | None = None, *, on_progress: OnProgress | None = None, **fields: Any
    ) -> Job:
        """Run a job with the fields of `POST /generate`, and raise `JobError` unless it succeeds.

        `on_progress(step, steps)` is called on the engine's thread, and must be quick.
        """
        request = self._parse({"prompt": prompt, **fields})
        return self.wait(self.run(request, on_progress=on_progress))

    async def generate_async(
        self, prompt: str | None = None, *, on_progress: OnProgress | None = None, **fields: Any
    ) -> Job:
        """Like `generate`. Cancelling the task cancels the job."""
        request = await asyncio.to_thread(self._parse, {"prompt": prompt, **fields})
        return await asyncio.wrap_future(self._schedule(self.run(request, on_progress=on_progress)))

    @property
    def healthy(self) -> bool:
        """Whether jobs are accepted, and some model has a worker or can wake one for each stage."""
        return any(map(self.serves, self.catalog))

    def serves(self, model: ServedModel) -> bool:
        coordinator, deployment = self._coordinator, model.deployment
        ready = self.ledger.admission.accepting and model.state is State.READY
        return bool(ready and coordinator and deployment and coordinator.can_serve(deployment))

    @property
    def fleet(self) -> Supervisor:
        """For code on the engine's loop. Raises `JobError` while it is starting or stopping."""
        if not self._coordinator or not self.ledger.admission.accepting:
            raise refusals.closed()
        return self._coordinator.fleet

    @property
    def hosting(self) -> ModelLifecycle:
        """Like `fleet`."""
        if not self.ledger.admission.accepting:
            raise refusals.closed()
        return self._hosting

    @property
    def catalog(self) -> LocalCatalog:
        return self.ledger.catalog

    def status(self) -> dict[str, Any]:
        # Workers come and go on the engine's thread, so no other may look at them.
        if self._loop and threading.current_thread() is not self._thread:
            return self.wait(self.report())
        return status.report(self.ledger, self._coordinator)

    async def report(self) -> dict[str, Any]:
        return status.report(self.ledger, self._coordinator)

    async def spans(self, seconds: float) -> list[tuple[str | None, Span]]:
        return [(None, span) for span in self.timeline.latest(seconds)]

    async def administer(self, command: Command, upload: LoraFile | None = None) -> dict[str, Any]:
        return await Administration(self).carry_out(command, upload)

    @contextmanager
    def opened(self) -> Iterator[None]:
        """The first half of starting: the store and the event loop. Stored jobs can be read."""
        config = self.config
        for model in config.served:
            check_defaults(model)
        with ExitStack() as stack:
            path = config.state_dir or Path(stack.enter_context(tempfile.TemporaryDirectory()))
            self.folder = stack.enter_context(closing(StateFolder(path)))
            store = stack.enter_context(self._open_store())
            self.timeline = stack.enter_context(closing(Timeline(config.timeline_file)))
            traces = stack.enter_context(open_traces(config.otlp_endpoint))
            stack.enter_context(self._event_loop())
            catalog = LocalCatalog(config, self.folder.path)
            self.ledger = LocalLedger(config, catalog, store, self._tasks, traces)
            self.wait(self.ledger.restore())
            yield

    @contextmanager
    def running(self) -> Iterator[None]:
        """The second half: Ray and the workers. Jobs are accepted."""
        address = self.config.ray_address
        # Before Ray is started, so that a mistake is told at once. A cluster is joined first,
        # because the best files to download depend on whether it has GPUs.
        checkpoints = None if address else self._find_checkpoints()
        log.info(f"joining Ray at {address}" if address else "starting Ray")
        with joined_ray(address) if address else private_ray():
            checkpoints = checkpoints or self._find_checkpoints(cluster_has_gpus())
            try:
                self.wait(self._start(checkpoints))
                yield
            finally:
                self.wait(self._stop())

    def _open_store(self) -> AbstractContextManager[JobStore]:
        return closing(JobStore(self.folder, *self.config.keep))

    def _parse(self, fields: dict[str, Any]) -> Request:
        if self._loop is None:
            raise refusals.closed()
        return self.catalog.parse(as_json(fields))

    def _find_checkpoints(self, gpus: bool | None = None) -> dict[ServedModel, Checkpoint]:
        found = {}
        for model in (model for model in self.catalog if model.state is State.LOADING):
            try:
                found[model] = find_checkpoint(model.config, gpus)
            except StartError as error:
                give_up(model, error, self.catalog)
        if not found:
            raise StartError(self.catalog.default.error)
        return found

    async def _start(self, checkpoints: dict[ServedModel, Checkpoint]) -> None:
        coordinator = Coordinator(self.config, self.ledger.set_serving, self._crash, self.timeline)
        self._coordinator = coordinator
        self._hosting = ModelLifecycle(self.catalog, self.ledger, coordinator, self._tasks)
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

    def _halt(self) -> None:
        if self._coordinator:
            self._coordinator.stop()
        self._tasks.spawn(self.ledger.drain(0, self._hurry))
