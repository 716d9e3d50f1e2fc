"""The routes that change pools, models and LoRAs. `Guard` lets only the admin key through."""

from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel, Field

from engine.config.front_end import FrontEndConfig
from engine.config.model import ModelSettings
from engine.errors import invalid
from engine.http.exchange import Json, read_json
from engine.models.commands import Command, LoraFile, PoolSizes
from engine.service import Service

Only = Annotated[str | None, Query(description="behind a broker, the id of the only one to ask")]

_LORA = {
    "application/octet-stream": {"schema": {"type": "string", "format": "binary"}},
    "application/json": {"schema": {"type": "object", "properties": {"path": {"type": "string"}}}},
}


class NewModel(ModelSettings):
    model: str = Field(description="a folder or a single file on the server, or a hub id")
    replace: bool = Field(False, description="take the place of the model that has this name")


def admin_routes(service: Service, config: FrontEndConfig) -> APIRouter:
    router = APIRouter()

    async def read_object(request: Request) -> dict[str, Any]:
        if not isinstance(fields := await read_json(request, config.max_body_mb), dict):
            raise invalid(None, "the body must be a JSON object")
        return fields

    async def ask(upload: LoraFile | None = None, **command: Any) -> Response:
        return Json(await service.administer(Command(**command), upload))

    # The LoRA routes come first, since a model's name can contain slashes.
    @router.get("/models/{model:path}/loras")
    async def list_loras(model: str, engine: Only = None) -> Response:
        """The names that a request's `lora` can have."""
        return await ask(action="list_loras", model=model, engine=engine)

    @router.put(
        "/models/{model:path}/loras/{name}", openapi_extra={"requestBody": {"content": _LORA}}
    )
    async def add_lora(request: Request, model: str, name: str, engine: Only = None) -> Response:
        """Add or replace a LoRA. The body is its safetensors file, or a `path` on the server."""
        upload = LoraFile(request.stream(), config.max_lora_mb)
        upload.check(int(request.headers.get("content-length", 0)))
        return await ask(upload, action="add_lora", model=model, name=name, engine=engine)

    @router.delete("/models/{model:path}/loras/{name}")
    async def remove_lora(model: str, name: str, engine: Only = None) -> Response:
        """Remove a LoRA that was added here. Jobs that have it already keep it."""
        return await ask(action="remove_lora", model=model, name=name, engine=engine)

    @router.patch("/pools", openapi_extra=_takes(PoolSizes))
    async def resize(request: Request, engine: Only = None) -> Response:
        """Grow or shrink pools. The answer comes at once, and is that of `/status`."""
        fields = await read_object(request)
        model = PoolSizes.parse(fields).model
        return await ask(action="resize", model=model, fields=fields, engine=engine)

    @router.put("/models/{name:path}", openapi_extra=_takes(NewModel))
    async def add_model(request: Request, name: str, engine: Only = None) -> Response:
        """Load a model, and answer as `/status` once it serves. It is back after a restart.

        With `replace`, the old one serves until then, and stays if the new one fails.
        """
        fields = await read_object(request)
        return await ask(action="add_model", name=name, fields=fields, engine=engine)

    @router.delete("/models/{name:path}")
    async def remove_model(name: str, engine: Only = None) -> Response:
        """Take no new jobs for a model, and unload it once those that it has are done."""
        return await ask(action="remove_model", model=name, engine=engine)

    @router.post("/workers/{id}/drain")
    async def drain(id: str, engine: Only = None) -> Response:
        """Move a worker's samples away at their next step, and replace it."""
        return await ask(action="drain", name=id, engine=engine)

    return router


def _takes(body: type[BaseModel]) -> dict[str, Any]:
    return {"requestBody": {"content": {"application/json": {"schema": body.model_json_schema()}}}}
