"""Carrying out an admin's commands on one engine."""

import asyncio
import contextlib
import json
import os
import shutil
from pathlib import Path
from typing import Any

from dispatch.messages import Stage
from engine.config import Config
from engine.errors import JobError, invalid
from engine.executors.executor import WorkerError
from engine.models.catalog import ServedModel
from engine.models.commands import Command, LoraFile, PoolSizes
from engine.models.lifecycle import ModelLifecycle
from engine.models.loras import check_name
from engine.requests.catalog import State
from engine.runtime import transfers
from stages.recipe import Lora

MOST_JSON_BYTES = 8192


class Administration:
    """Carries out commands on the event loop, and leaves all work on files to other threads."""

    def __init__(self, config: Config, models: ModelLifecycle) -> None:
        self._config, self._models = config, models
        self._live, self._coordinator = models.runner.live, models.coordinator

    async def carry_out(self, command: Command, upload: LoraFile | None) -> dict[str, Any] | None:
        """Give the body of the answer, or None if the caller is to answer with `/status`."""
        name, model = command.name, self._models.catalog.find(command.model)
        if "lora" not in command.action:
            self._live.require_accepting()
        match command.action:
            case "resize":
                sizes = PoolSizes.parse(command.fields).by_stage()
                model.require_ready()
                assert model.deployment
                self._coordinator.resize(model.deployment, sizes)
            case "add_model":
                settings = dict(command.fields)
                if not isinstance(replace := settings.pop("replace", False), bool):
                    raise invalid("replace", "must be true or false")
                await self._models.add(self._config.added_model(name, settings), settings, replace)
            case "remove_model":
                await self._models.remove(model)
            case "drain":
                self._coordinator.drain(name)
            case "list_loras" if name:
                return {"data": [{"name": name, "sha256": (await model.find_lora(name)).digest}]}
            case "list_loras":
                return {"data": [{"name": name} for name in await model.lora_names()]}
            case "add_lora":
                assert upload
                digest, warnings = await self._add_lora(model, name, upload)
                await asyncio.to_thread(model.loras.sweep, self._live.loras_in_use)
                return {"name": name, "sha256": digest, "warnings": warnings}
            case "remove_lora":
                await asyncio.to_thread(model.loras.remove, name)
                await asyncio.to_thread(model.loras.sweep, self._live.loras_in_use)
                return {"name": name, "deleted": True}
        return None

    async def _add_lora(
        self, model: ServedModel, name: str, upload: LoraFile
    ) -> tuple[str, list[str]]:
        check_name(name)
        if model.interface and not model.interface.lora_targets:
            raise invalid(None, f"{model.interface.pipeline} takes no LoRA")
        try:
            file = await asyncio.to_thread(model.loras.new_file)
            try:
                await _receive(upload, file)
                lora = await asyncio.to_thread(model.loras.examine, name, file)
                warnings = await self.try_lora(model, lora)
                return await asyncio.to_thread(model.loras.add, name, file), warnings
            finally:
                file.unlink(missing_ok=True)
        except OSError as error:
            raise JobError("unavailable", f"cannot store the LoRA: {error.strerror}") from None

    async def try_lora(self, model: ServedModel, lora: Lora) -> list[str]:
        """Try the LoRA on an encoder and on a denoiser, since each has only its own weights."""
        untried = "it has not been tried on the model, as no {} is ready"
        if model.state is not State.READY or not (deployment := model.deployment):
            return [untried.format("worker")]
        warnings = []
        for pool in self._coordinator.pools.of(deployment):
            if pool.id.stage is Stage.DECODER:
                continue
            able = (w for w in pool.staying if w.ready and deployment.id in w.models)
            answer: list[str] | JobError = [untried.format(pool.id.stage)]
            if worker := next(able, None):
                with contextlib.suppress(WorkerError):
                    answer = await transfers.try_lora(worker.client, deployment.id, lora)
            if isinstance(answer, JobError):
                raise answer
            warnings += answer
        return list(dict.fromkeys(warnings))


async def _receive(upload: LoraFile, file: Path) -> None:
    def follow_path() -> None:
        if source := _named_file(file):
            upload.check(source.stat().st_size)
            shutil.copyfile(source, file)

    with await asyncio.to_thread(file.open, "wb") as opened:
        async for chunk in upload.chunks:
            upload.check(opened.tell() + len(chunk))
            await asyncio.to_thread(opened.write, chunk)
    await asyncio.to_thread(follow_path)


def _named_file(body: Path) -> Path | None:
    """Give the path that a JSON body names, or None if the body is the LoRA itself.

    A safetensors file begins with a binary length, so it is never valid JSON.
    """
    try:
        fields = json.loads(body.read_bytes()) if body.stat().st_size <= MOST_JSON_BYTES else None
    except (ValueError, RecursionError):
        return None
    if fields is None:
        return None
    path = fields.get("path") if isinstance(fields, dict) else None
    if not (isinstance(path, str) and path.lower().endswith(".safetensors")):
        raise invalid("path", "must name a .safetensors file on the server")
    if not os.path.isfile(path):
        raise invalid("path", "the server has no such file")
    return Path(path)
