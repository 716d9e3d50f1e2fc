"""Carrying out an admin's commands on one engine."""

import asyncio
import contextlib
import json
import os
import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ray.exceptions import RayError

from dispatch.messages import Stage
from engine.errors import JobError, invalid
from engine.models.catalog import ServedModel
from engine.models.commands import Command, LoraFile, PoolSizes
from engine.models.loras import check_name
from engine.requests.catalog import State
from stages.recipe import Lora

if TYPE_CHECKING:
    from engine.engine import Engine

MOST_JSON_BYTES = 8192


class Administration:
    def __init__(self, engine: "Engine") -> None:
        self._engine = engine

    async def carry_out(self, command: Command, upload: LoraFile | None) -> dict[str, Any]:
        engine, name = self._engine, command.name
        model = engine.catalog.find(command.model)
        match command.action:
            case "resize":
                sizes = PoolSizes.parse(command.fields).by_stage()
                model.require_ready()
                assert model.deployment
                engine.fleet.pools.resize(model.deployment, sizes)
                engine.fleet.scale()
            case "add_model":
                settings = command.fields
                await engine.hosting.add(engine.config.added_model(name, settings), settings)
            case "remove_model":
                await engine.hosting.remove(model)
            case "drain":
                engine.fleet.drain(name)
            case "list_loras" if name:
                return {"data": [{"name": name, "sha256": (await model.find_lora(name)).digest}]}
            case "list_loras":
                names = await model.lora_names()
                return {"data": [{"name": name} for name in names]}
            case "add_lora":
                assert upload
                digest, warnings = await self._add_lora(model, name, upload)
                await asyncio.to_thread(model.loras.sweep, engine.ledger.loras_in_use)
                return {"name": name, "sha256": digest, "warnings": warnings}
            case "remove_lora":
                await asyncio.to_thread(model.loras.remove, name)
                await asyncio.to_thread(model.loras.sweep, engine.ledger.loras_in_use)
                return {"name": name, "deleted": True}
        return await engine.report()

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
                warnings = await self._try_lora(model, lora)
                return await asyncio.to_thread(model.loras.add, name, file), warnings
            finally:
                file.unlink(missing_ok=True)
        except OSError as error:
            raise JobError("unavailable", f"cannot store the LoRA: {error.strerror}") from None

    async def _try_lora(self, model: ServedModel, lora: Lora) -> list[str]:
        """On an encoder and a denoiser, since each has only its own weights to try it on."""
        untried = "it has not been tried on the model, as no {} is ready"
        if model.state is not State.READY or not (deployment := model.deployment):
            return [untried.format("worker")]
        warnings = []
        for pool in self._engine.fleet.pools.of(deployment):
            if pool.id.stage is Stage.DECODER:
                continue
            able = (w for w in pool.staying if w.ready and deployment.id in w.models)
            answer: list[str] | JobError = [untried.format(pool.id.stage)]
            if member := next(able, None):
                with contextlib.suppress(RayError):
                    answer = await member.actor.try_lora.remote(deployment.id, lora)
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
    """A safetensors file begins with a binary length, so it is never valid JSON."""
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
