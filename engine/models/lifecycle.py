"""Bringing models into service, and taking them out."""

import asyncio
import logging
from typing import Any

from engine.config.model import ModelConfig
from engine.errors import JobError, StartError, invalid
from engine.job_service.local_runner import LocalRunner
from engine.models.catalog import LocalCatalog, ServedModel
from engine.models.preflight import (
    check_adapters_run,
    check_defaults,
    find_checkpoint,
    find_moderation,
)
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
                find_moderation(model.config)
                found[model] = find_checkpoint(model.config, gpus)
            except StartError as error:
                self._give_up(model, error)
        if not found:
            raise StartError(self.catalog.default.error)
        return found

    async def load(self, model: ServedModel, checkpoint: Checkpoint | None = None) -> None:
        """Load a model. Afterwards it is ready, or it has failed and holds the reason."""
        if await self._bring_up(model, checkpoint):
            await self.runner.resume(model)
            model.state = State.READY

    async def add(
        self, config: ModelConfig, settings: dict[str, Any], replace: bool = False
    ) -> None:
        """Return once the model serves. It goes on loading if the caller stops waiting."""
        before = self.catalog.get(config.name)
        old = before if before and before.state is not State.FAILED else None
        if old and (old.replacement or old.state is not State.READY):
            state = "being replaced" if old.replacement else old.state
            raise JobError("duplicate_request", f"name: a model with this name is {state}", "name")
        if old and not replace:
            if old.config == config:
                return
            problem = 'a model with this name serves; give "replace": true to take its place'
            raise JobError("duplicate_request", f"name: {problem}", "name")
        if old and old.config.moderator and not (config.moderator or "moderator" in settings):
            raise invalid("moderator", "the old model has one; give it again, or give null")
        try:
            check_defaults(config)
            model = self.catalog.prepare(config)
        except (StartError, OSError) as error:
            raise invalid(None, str(error)) from None
        if old:
            old.replacement = model
        else:
            self.catalog.put(model)
        kept = self.catalog.to_remember(model.name, settings) if replace else settings
        over = asyncio.Event()

        async def load() -> None:
            await (self._replace(old, model) if old else self.load(model))
            if model.state is State.READY:
                await self._remember(model.name, kept)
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
        if model.state is State.LOADING or model.replacement:
            raise JobError("duplicate_request", "name: this model is still loading", "name")
        if model.state is not State.REMOVING:
            model.state, model.error = State.REMOVING, None
            self._tasks.spawn(self._finish(model))
            await self._remember(model.name, None)

    async def _bring_up(
        self, model: ServedModel, checkpoint: Checkpoint | None, old: Deployment | None = None
    ) -> bool:
        try:
            gpus = any(node.gpus for node in self.coordinator.pools.placement.nodes.values())
            checkpoint = checkpoint or await asyncio.to_thread(find_checkpoint, model.config, gpus)
            await self._deploy(model, checkpoint, old)
        except StartError as error:
            self._undeploy(model)
            self._give_up(model, error)
            return False
        assert model.deployment
        self.runner.add(model, model.deployment)
        return True

    async def _replace(self, old: ServedModel, new: ServedModel) -> None:
        """The name passes to the new model once it serves. Jobs that were accepted stay put.

        Only if the old model must give up its last workers first do its new jobs wait meanwhile.
        """
        deployment = old.deployment
        assert deployment

        async def make_way() -> None:
            await self.coordinator.supervisor.until_in_the_way(deployment)
            log.warning("%s and its replacement do not both fit, so new jobs wait", old.name)
            await self.runner.hold(old)
            deployment.at_rest = True
            self.coordinator.supervisor.scale()

        watching = Tasks(self._tasks.on_crash)
        watching.spawn(make_way())
        try:
            serves = await self._bring_up(new, None, deployment)
        finally:
            watching.cancel()
            old.replacement = None
        if not serves:
            deployment.at_rest = False
            self.runner.release(old)
            return self.coordinator.supervisor.scale()
        new.loras.follow(old.loras)
        new.state = State.READY
        self.catalog.put(new)
        log.info("the model %s is now %s", new.name, new.config.source)
        return self._tasks.spawn(self._retire(old, new))

    async def _retire(self, old: ServedModel, new: ServedModel) -> None:
        await self.runner.finish(old)
        self._undeploy(old)
        if new.deployment:
            new.deployment.replaces = None
        self.coordinator.supervisor.scale()

    async def _finish(self, model: ServedModel) -> None:
        if not model.deployment:
            self.runner.fail_waiting(model.name)
        await self.runner.finish(model)
        self._undeploy(model)
        self.catalog.pop(model)
        log.info("the model %s is removed", model.name)

    async def _deploy(
        self, model: ServedModel, checkpoint: Checkpoint, old: Deployment | None
    ) -> None:
        config = model.config
        moderation = await asyncio.to_thread(find_moderation, config) if config.moderator else None
        try:
            if reason := checkpoint.why_not_split():
                raise CannotSplit(reason)
            shared = {ENCODER, DECODER} if len(config.pool_sizes) > 1 else set()
            found = await asyncio.to_thread(_keys_of, checkpoint, shared, self._keys)
            cut = Deployment(config, checkpoint, found, None, moderation, replaces=old)
            interface = await self._open(model, cut)
        except CannotSplit as reason:
            log.warning("%s cannot be cut, so each denoiser runs it whole: %s", model.name, reason)
            self._undeploy(model)
            whole = Deployment(config, checkpoint, {}, str(reason), moderation, replaces=old)
            interface = await self._open(model, whole)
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
        if any(other is not model for other in self.catalog):
            log.error("the model %s failed to load: %s", model.name, error)


def _keys_of(checkpoint: Checkpoint, stages: set[str], keys: ComponentKeys) -> dict[str, str]:
    try:
        return keys.of(checkpoint, stages)
    except (OSError, ValueError) as error:
        raise StartError(f"{checkpoint.folder} cannot be read: {error}") from None
