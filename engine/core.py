"""An engine's pools and models, wherever its jobs come from."""

import asyncio
import itertools
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from dispatch.admission.admission import Admission
from engine import status
from engine.config import Config
from engine.errors import StartError
from engine.executors.executor import Executor
from engine.job_service.live_job import LiveJobs
from engine.job_service.local_runner import LocalRunner
from engine.job_service.signing import Signer
from engine.models.admin import Administration
from engine.models.catalog import LocalCatalog, ServedModel
from engine.models.commands import Command, LoraFile
from engine.models.lifecycle import ModelLifecycle
from engine.models.preflight import check_defaults
from engine.requests.adapters import OwnLora
from engine.requests.catalog import State
from engine.runtime.coordinator import Coordinator
from engine.service import Service
from engine.store.folder import StateFolder
from engine.telemetry.collector import open_traces
from engine.telemetry.timeline import Span, Timeline
from stages.checkpoint import Checkpoint
from stages.media.files import LocalFile
from stages.recipe import Lora


class EngineCore(Service):
    """Builds the executor, the coordinator and the models, and starts and stops them in order.

    `Engine` adds a job store to it, and `BrokerEngine` adds a broker's queues.
    """

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config

    @property
    def healthy(self) -> bool:
        """Whether jobs are accepted, and some model has a worker or can wake one for each stage.

        One whose jobs wait for its replacement counts too, or a balancer would turn them away.
        """
        waiting = self.live.admission.accepting and any(map(self.runner.is_holding, self.catalog))
        return waiting or any(map(self.serves, self.catalog))

    @property
    def catalog(self) -> LocalCatalog:
        return self._catalog

    def serves(self, model: ServedModel) -> bool:
        ready = self.live.admission.accepting and model.state is State.READY
        ready = ready and not self.runner.is_holding(model)
        return bool(ready and model.deployment and self.coordinator.can_serve(model.deployment))

    def status(self) -> dict[str, Any]:
        # Workers come and go on the engine's thread, so no other may look at them.
        if self._loop and threading.current_thread() is not self._thread:
            return self.wait(self.report())
        return self._status()

    async def report(self) -> dict[str, Any]:
        return self._status()

    async def spans(self, seconds: float) -> list[tuple[str | None, Span]]:
        return [(None, span) for span in self.timeline.latest(seconds)]

    async def administer(self, command: Command, upload: LoraFile | None = None) -> dict[str, Any]:
        return await self._admin.carry_out(command, upload) or await self.report()

    async def try_lora(self, tenant: str, lora: OwnLora, file: LocalFile) -> list[str]:
        model = self.catalog.find(lora.model)
        return await self._admin.try_lora(model, Lora(lora.name, Path(file), lora.sha256))

    @contextmanager
    def opened(self) -> Iterator[None]:
        """The first half of starting takes the state folder, and starts the event loop."""
        config = self.config
        for model in config.served:
            check_defaults(model)
        with ExitStack() as stack:
            path = config.state_dir or Path(stack.enter_context(tempfile.TemporaryDirectory()))
            self.folder = stack.enter_context(closing(StateFolder(path)))
            self.timeline = stack.enter_context(closing(Timeline(config.timeline_file)))
            traces = stack.enter_context(open_traces(config.otlp_endpoint))
            self._after_the_loop = stack.enter_context(ExitStack())
            stack.enter_context(self._event_loop())
            self._catalog = LocalCatalog(config, self.folder.path)
            self._executor = _executor(config)
            admission = Admission(config.max_queue, config.max_wait, config.order)
            self.live = LiveJobs(admission, config.max_upload_mb)
            self.coordinator = Coordinator(
                config, self._executor, self.timeline, self.folder.spool, self._crash
            )
            signer = Signer(config, self.folder.spool) if config.c2pa_cert else None
            self.runner = LocalRunner(
                self._catalog, self.live, self.coordinator, self._tasks, traces, signer
            )
            self._models = ModelLifecycle(self._catalog, self.runner, self.coordinator, self._tasks)
            self._admin = Administration(config, self._models)
            yield

    @contextmanager
    def running(self) -> Iterator[None]:
        """The second half starts the workers. Jobs are accepted within it."""
        # Checkpoints are found before Ray starts, so that a mistake is told at once. But a cluster
        # is joined first, because the best files to download depend on whether it has GPUs.
        found = None if self.config.ray_address else self._models.find_checkpoints()
        with self._executor.connected():
            found = found or self._models.find_checkpoints(self._executor.has_gpus())
            try:
                self.wait(self._start(found))
                yield
            finally:
                self.wait(self._stop())

    def _status(self) -> dict[str, Any]:
        return self.live.report() | status.report(self.catalog, self.coordinator)

    async def _start(self, checkpoints: dict[ServedModel, Checkpoint]) -> None:
        self._tasks.spawn(self.runner.keep_following())
        await self.coordinator.start()
        for name in {name for job in self.live.values() for name in job.entry.models}:
            if not self.catalog.get(name):
                self.runner.fail_waiting(name)
        await asyncio.gather(*itertools.starmap(self._models.load, checkpoints.items()))
        if not any(model.state is State.READY for model in self.catalog):
            raise StartError(self.catalog.default.error)

    async def _stop(self) -> None:
        await self.runner.drain(self.config.grace, self._hurry)
        await self.coordinator.close()

    def _halt(self) -> None:
        self.coordinator.stop()
        self._tasks.spawn(self.runner.drain(0, self._hurry))


def _executor(config: Config) -> Executor:
    """Each is imported only if it is used, as one needs Ray and the other imports torch."""
    if config.executor == "local":
        from engine.executors.local import LocalExecutor

        return LocalExecutor()
    from engine.executors.ray.executor import RayExecutor

    return RayExecutor(config.ray_address, fork=not config.no_fork)
