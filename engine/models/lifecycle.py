"""Bringing models into service, and taking them out."""

import asyncio
import logging
from typing import Any

from engine.config.model import ModelConfig
from engine.errors import JobError, StartError, invalid
from engine.job_service.local_runner import LocalRunner
from engine.models.catalog import LocalCatalog, ServedModel
from engine.models.preflight import check_adapters_run, check_defaults, find_checkpoint
from engine.requests.catalog import State
from engine.runtime.coordinator import Coordinator
from engine.runtime.deployment import Deployment
from engine.runtime.fit_report import describe_fit
from engine.runtime.fitting import Refit
from engine.tasks import Tasks
from stages.checkpoint import DECODER, ENCODER, Checkpoint
from stages.checkpoint.digests import ComponentKeys
from stages.errors import CannotSplit
from stages.probe.results import Interface

log = logging.getLogger(__name__)

MOST_FITS = 4
"""A model may be fitted before its activations are known, and again once they are."""


class ModelLifecycle:
    """Owns the state of each model in the catalog. It runs on the event loop."""

    def __init__(
        self, catalog: LocalCatalog, runner: LocalRunner, coordinator: Coordinator, tasks: Tasks
    ) -> None:
        self.catalog, self.runner, self.coordinator = catalog, runner, coordinator
        self._tasks = tasks
        self._remembering = asyncio.Lock()
        self._keys = ComponentKeys()

    def find_checkpoints(self, gpus: bool | None = None) -> dict[ServedModel, Checkpoint]:
        """Find the checkpoint of each loading model, and raise `StartError` if none is found.

        This blocks, so the thread that starts the engine calls it.
        """
        found = {}
        for model in (model for model in self.catalog if model.state is State.LOADING):
            try:
                found[model] = find_checkpoint(model.config, gpus)
            except StartError as error:
                self._give_up(model, error)
        if not found:
            raise StartError(self.catalog.default.error)
        return found

    async def load(self, model: ServedModel, checkpoint: Checkpoint | None = None) -> None:
        """Load a model. Afterwards it is ready, or it has failed and holds the reason."""
        try:
            gpus = any(node.gpus for node in self.coordinator.pools.placement.nodes.values())
            checkpoint = checkpoint or await asyncio.to_thread(find_checkpoint, model.config, gpus)
            await self._deploy(model, checkpoint)
        except StartError as error:
            self._undeploy(model)
            self._give_up(model, error)
        else:
            await self.runner.resume(model)
            model.state = State.READY

    async def add(self, config: ModelConfig, settings: dict[str, Any]) -> None:
        """Return once the model serves. It goes on loading if the caller stops waiting."""
        before = self.catalog.get(config.name)
        if before and before.state is not State.FAILED:
            if before.state is State.READY and before.config == config:
                return
            problem = f"a model with this name is {before.state}; remove that one first"
            raise JobError("duplicate_request", f"name: {problem}", "name")
        try:
            check_defaults(config)
            model = self.catalog.prepare(config)
        except (StartError, OSError) as error:
            raise invalid(None, str(error)) from None
        self.catalog.put(model)
        over = asyncio.Event()

        async def load() -> None:
            await self.load(model)
            if model.state is State.READY:
                await self._remember(model.name, settings)
            elif not before:
                self.catalog.pop(model)
            over.set()

        self._tasks.spawn(load())
        await over.wait()
        if model.error:
            raise invalid("model", model.error)

    async def remove(self, model: ServedModel) -> None:
        """Refuse new jobs for the model, and unload it once its current jobs are done."""
        if model is self.catalog.default:
            raise invalid("name", "the default model cannot be removed")
        if model.state is State.LOADING:
            raise JobError("duplicate_request", "name: this model is still loading", "name")
        if model.state is not State.REMOVING:
            model.state, model.error = State.REMOVING, None
            self._tasks.spawn(self._finish(model))
            await self._remember(model.name, None)

    async def _finish(self, model: ServedModel) -> None:
        if not model.deployment:
            self.runner.fail_waiting(model.name)
        await self.runner.finish(model.name)
        self._undeploy(model)
        self.catalog.pop(model)
        log.info("the model %s is removed", model.name)

    async def _deploy(self, model: ServedModel, checkpoint: Checkpoint) -> None:
        config = model.config
        try:
            if reason := checkpoint.why_not_split():
                raise CannotSplit(reason)
            shared = {ENCODER, DECODER} if len(config.pool_sizes) > 1 else set()
            found = await asyncio.to_thread(_keys_of, checkpoint, shared, self._keys)
            interface = await self._open(model, Deployment(config, checkpoint, found))
        except CannotSplit as reason:
            log.warning("%s cannot be cut, so each denoiser runs it whole: %s", model.name, reason)
            self._undeploy(model)
            interface = await self._open(model, Deployment(config, checkpoint, {}, str(reason)))
        check_defaults(config, interface)
        check_adapters_run(config, interface)

    async def _open(self, model: ServedModel, deployment: Deployment) -> Interface:
        for _ in range(MOST_FITS):
            model.deployment = deployment
            try:
                await self.coordinator.add(deployment)
            except Refit as refit:
                self._undeploy(model)
                deployment = refit.deployment
                plan = describe_fit(deployment, self.coordinator.pools.placement)
                log.info("%s does not fit as it is, so: %s", model.name, " | ".join(plan))
            else:
                assert deployment.probe_results.interface
                return deployment.probe_results.interface
        raise StartError("the memory that is free on its devices keeps shrinking")

    def _undeploy(self, model: ServedModel) -> None:
        if deployment := model.deployment:
            model.deployment = None
            self.coordinator.remove(deployment)

    async def _remember(self, name: str, settings: dict[str, Any] | None) -> None:
        async with self._remembering:
            added = {n: s for n, s in (self.catalog.added | {name: settings}).items() if s}
            try:
                if added != self.catalog.added:
                    await asyncio.to_thread(self.catalog.remember, added)
            except OSError as error:
                log.error("a restart will undo the change to %s: %s", name, error.strerror)

    def _give_up(self, model: ServedModel, error: StartError) -> None:
        model.state, model.error = State.FAILED, str(error)
        if len(list(self.catalog)) > 1:
            log.error("the model %s failed to load: %s", model.name, error)


def _keys_of(checkpoint: Checkpoint, stages: set[str], keys: ComponentKeys) -> dict[str, str]:
    try:
        return keys.of(checkpoint, stages)
    except (OSError, ValueError) as error:
        raise StartError(f"{checkpoint.folder} cannot be read: {error}") from None
