"""The routes that change the pools. `Guard` lets only the admin key through to them."""

from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from engine.config import MAX_WORKERS, ServerConfig
from engine.engine import Engine
from engine.errors import invalid
from engine.http.exchange import Json, read_json
from engine.http.lora_routes import lora_routes
from engine.request import describe, refuse_unknown
from engine.spec import served_name


class PoolSizes(BaseModel):
    model_config = ConfigDict(strict=True)

    model: str | None = None
    encoders: int | None = Field(None, ge=1, le=MAX_WORKERS)
    denoisers: int | None = Field(None, ge=1, le=MAX_WORKERS)
    decoders: int | None = Field(None, ge=1, le=MAX_WORKERS)


def admin_routes(engine: Engine, config: ServerConfig) -> APIRouter:
    router = APIRouter()
    body = {"content": {"application/json": {"schema": PoolSizes.model_json_schema()}}}

    @router.patch("/pools", openapi_extra={"requestBody": body})
    async def resize(request: Request) -> Response:
        """Grow or shrink pools. The answer comes at once, and is that of `/status`."""
        asked = _parse(await read_json(request, config.max_body_mb))
        served_name(asked.model, config)
        sizes = asked.model_dump(exclude={"model"}, exclude_none=True)
        if not sizes:
            raise invalid(None, "give at least one of encoders, denoisers and decoders")
        engine.fleet.resize(sizes)
        return Json(engine.status())

    @router.post("/workers/{id}/drain")
    async def drain(id: str) -> Response:
        """Move a worker's samples away at their next step, and replace it."""
        engine.fleet.drain(id)
        return Json(engine.status())

    router.include_router(lora_routes(engine, config))
    return router


def _parse(fields: Any) -> PoolSizes:
    if not isinstance(fields, dict):
        raise invalid(None, "the body must be a JSON object")
    refuse_unknown(sorted(fields), PoolSizes)
    try:
        return PoolSizes.model_validate(fields)
    except ValidationError as error:
        raise invalid(*describe(error)) from None
