"""The routes that add and remove LoRAs. `Guard` lets only the admin key through to them."""

import asyncio
import json
import os
import shutil
from pathlib import Path

from fastapi import APIRouter, Request, Response

from engine.config import ServerConfig
from engine.engine import Engine
from engine.errors import JobError, invalid
from engine.http.exchange import Json
from engine.loras import Loras, check_name

MOST_JSON_BYTES = 8192

_BODY = {
    "application/octet-stream": {"schema": {"type": "string", "format": "binary"}},
    "application/json": {
        "schema": {"type": "object", "properties": {"path": {"type": "string"}}},
    },
}


def lora_routes(engine: Engine, config: ServerConfig) -> APIRouter:
    router, ledger = APIRouter(), engine.ledger
    limit = config.max_lora_mb * 2**20
    too_large = JobError("too_large", f"a LoRA can be {config.max_lora_mb} MB (--max-lora-mb)")

    async def receive(request: Request, file: Path) -> None:
        if int(request.headers.get("content-length", 0)) > limit:
            raise too_large
        with await asyncio.to_thread(file.open, "wb") as opened:
            async for chunk in request.stream():
                if opened.tell() + len(chunk) > limit:
                    raise too_large
                await asyncio.to_thread(opened.write, chunk)

    def add(loras: Loras, name: str, file: Path) -> str:
        if source := _named_file(file):
            if source.stat().st_size > limit:
                raise too_large
            shutil.copyfile(source, file)
        return loras.add(name, file)

    @router.get("/models/{model:path}/loras")
    async def list_loras(model: str) -> Response:
        """The names that a request's `lora` can have."""
        loras = engine.catalog.find(model).loras
        return Json({"data": [{"name": n} for n in sorted(await asyncio.to_thread(loras.files))]})

    @router.put(
        "/models/{model:path}/loras/{name}", openapi_extra={"requestBody": {"content": _BODY}}
    )
    async def put(request: Request, model: str, name: str) -> Response:
        """Add or replace a LoRA. The body is its safetensors file, or a `path` on the server."""
        loras = engine.catalog.find(model).loras
        check_name(name)
        try:
            file = await asyncio.to_thread(loras.new_file)
            try:
                await receive(request, file)
                digest = await asyncio.to_thread(add, loras, name, file)
            finally:
                file.unlink(missing_ok=True)
        except OSError as error:
            raise JobError("unavailable", f"cannot store the LoRA: {error.strerror}") from None
        await asyncio.to_thread(loras.sweep, ledger.loras_in_use)
        return Json({"name": name, "sha256": digest})

    @router.delete("/models/{model:path}/loras/{name}")
    async def delete(model: str, name: str) -> Response:
        """Remove a LoRA that was added here. Jobs that have it already keep it."""
        loras = engine.catalog.find(model).loras
        await asyncio.to_thread(loras.remove, name)
        await asyncio.to_thread(loras.sweep, ledger.loras_in_use)
        return Json({"name": name, "deleted": True})

    return router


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
