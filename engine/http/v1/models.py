"""What is served."""

import time
from typing import Literal

from fastapi import APIRouter, Request
from pydantic import BaseModel, Field

from engine import refusals
from engine.config import ServerConfig
from engine.engine import Engine
from engine.errors import JobError
from engine.spec import served_name


class Model(BaseModel):
    id: str
    object: Literal["model"] = "model"
    created: int = Field(description="when the server started")
    owned_by: str = "triptych"


class Models(BaseModel):
    object: Literal["list"] = "list"
    data: list[Model]


class ModelInfo(BaseModel):
    model_path: str = Field(description="the folder or hub id, which is accepted as `model` too")
    served_model_name: str
    model_type: Literal["diffusion"] = "diffusion"
    architectures: list[str]
    is_image_gen: bool
    tasks: list[str]


def model_routes(engine: Engine, config: ServerConfig) -> APIRouter:
    router, started = APIRouter(), int(time.time())

    def may_use(request: Request, name: str) -> bool:
        allowed = request.state.tenant.models
        return allowed is None or name in allowed

    def usable(request: Request, asked: str | None) -> str:
        name = served_name(asked, config)
        if not may_use(request, name):
            raise JobError("forbidden", "model: this key may not use this model", "model")
        return name

    @router.get("/models")
    async def list_models(request: Request) -> Models:
        """Those that this key may use."""
        name = served_name(None, config)
        return Models(data=[Model(id=name, created=started)] if may_use(request, name) else [])

    @router.get("/models/{model:path}")
    async def read_model(request: Request, model: str) -> Model:
        """By any name that a request could give it."""
        return Model(id=usable(request, model), created=started)

    @router.get("/model_info")
    async def model_info(request: Request) -> ModelInfo:
        """The default model, as SGLang's tools ask for it."""
        name, interface = usable(request, None), engine.ledger.interface
        if interface is None:
            raise refusals.closed()
        return ModelInfo(
            model_path=config.named_model[1],
            served_model_name=name,
            architectures=[interface.pipeline],
            is_image_gen=not interface.video,
            tasks=list(interface.tasks),
        )

    return router
