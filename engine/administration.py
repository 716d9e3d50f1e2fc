"""Carrying out an admin's commands on one engine."""

import asyncio
import json
import os
import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Any

from engine.commands import Command, LoraFile, PoolSizes
from engine.errors import JobError, invalid
from engine.loras import Loras, check_name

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
            case "list_loras":
                names = await model.lora_names()
                return {"data": [{"name": name} for name in names]}
            case "add_lora":
                assert upload
                digest = await _add_lora(model.loras, name, upload)
                await asyncio.to_thread(model.loras.sweep, engine.ledger.loras_in_use)
                return {"name": name, "sha256": digest}
            case "remove_lora":
                await asyncio.to_thread(model.loras.remove, name)
                await asyncio.to_thread(model.loras.sweep, engine.ledger.loras_in_use)
                return {"name": name, "deleted": True}
        return await engine.report()


async def _add_lora(loras: Loras, name: str, upload: LoraFile) -> str:
    def add() -> str:
        if source := _named_file(file):
            upload.check(source.stat().st_size)
            shutil.copyfile(source, file)
        return loras.add(name, file)

    check_name(name)
    try:
        file = await asyncio.to_thread(loras.new_file)
        try:
            with await asyncio.to_thread(file.open, "wb") as opened:
                async for chunk in upload.chunks:
                    upload.check(opened.tell() + len(chunk))
                    await asyncio.to_thread(opened.write, chunk)
            return await asyncio.to_thread(add)
        finally:
            file.unlink(missing_ok=True)
    except OSError as error:
        raise JobError("unavailable", f"cannot store the LoRA: {error.strerror}") from None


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
