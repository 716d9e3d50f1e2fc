"""The routes that change pools and models. `Guard` lets only the admin key through to them."""

from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from dispatch.messages import Stage
from dispatch.sizing import Size
from engine.config import ServerConfig
from engine.engine import Engine
from engine.errors import invalid
from engine.http.exchange import Json, read_json
from engine.http.lora_routes import lora_routes
from engine.model_config import ModelSettings, PoolSize
from engine.request import describe, refuse_unknown


class PoolSizes(BaseModel):
    model_config = ConfigDict(strict=True)

    model: str | None = None
    encoders: PoolSize | None = Field(None, description='a number, or "MIN:MAX"')
    denoisers: PoolSize | None = None
    decoders: PoolSize | None = None


class NewModel(ModelSettings):
    model: str = Field(description="a folder or a single file on the server, or a hub id")


def admin_routes(engine: Engine, config: ServerConfig) -> APIRouter:
    router = APIRouter()
    router.include_router(lora_routes(engine, config))

    async def read_object(request: Request) -> dict[str, Any]:
        if not isinstance(fields := await read_json(request, config.max_body_mb), dict):
            raise invalid(None, "the body must be a JSON object")
        return fields

    @router.patch("/pools", openapi_extra=_takes(PoolSizes))
    async def resize(request: Request) -> Response:
        """Grow or shrink pools. The answer comes at once, and is that of `/status`."""
        asked = _parse(await read_object(request))
        model = engine.catalog.find(asked.model)
        given = {stage: getattr(asked, f"{stage}s") for stage in Stage}
        sizes = {stage: Size.parse(size) for stage, size in given.items() if size is not None}
        if not sizes:
            raise invalid(None, "give at least one of encoders, denoisers and decoders")
        for stage in (stage for stage, size in sizes.items() if not size.most):
            raise invalid(f"{stage}s", 'must be greater than or equal to 1, or like "0:1"')
        model.require_ready()
        assert model.deployment
        engine.fleet.pools.resize(model.deployment, sizes)
        engine.fleet.scale()
        return Json(engine.status())

    @router.put("/models/{name:path}", openapi_extra=_takes(NewModel))
    async def add_model(request: Request, name: str) -> Response:
        """Load a model, and answer as `/status` once it serves. It is back after a restart."""
        settings = await read_object(request)
        await engine.hosting.add(engine.config.added_model(name, settings), settings)
        return Json(engine.status())

    @router.delete("/models/{name:path}")
    async def remove_model(name: str) -> Response:
        """Take no new jobs for a model, and unload it once those that it has are done."""
        await engine.hosting.remove(engine.catalog.find(name))
        return Json(engine.status())

    @router.post("/workers/{id}/drain")
    async def drain(id: str) -> Response:
        """Move a worker's samples away at their next step, and replace it."""
        engine.fleet.drain(id)
        return Json(engine.status())

    return router


def _takes(body: type[BaseModel]) -> dict[str, Any]:
    return {"requestBody": {"content": {"application/json": {"schema": body.model_json_schema()}}}}


def _parse(fields: dict[str, Any]) -> PoolSizes:
    refuse_unknown(sorted(fields), PoolSizes)
    try:
        return PoolSizes.model_validate(fields)
    except ValidationError as error:
        raise invalid(*describe(error)) from None
