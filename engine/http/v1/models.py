"""What is served."""

import time
from typing import Literal

from fastapi import APIRouter, Request
from pydantic import BaseModel, Field

from engine.front_config import FrontEndConfig
from engine.intake import check_model
from engine.listing import Listed, State
from engine.service import Service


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


def model_routes(service: Service, config: FrontEndConfig) -> APIRouter:
    router, started = APIRouter(), int(time.time())

    def usable(request: Request, asked: str | None) -> Listed:
        check_model(model := service.catalog.find(asked), request.state.tenant)
        return model

    @router.get("/models")
    async def list_models(request: Request) -> Models:
        """Those that this key may use, the default first."""
        names = (m.name for m in service.catalog if m.state in (State.LOADING, State.READY))
        usable = filter(request.state.tenant.may_use, names)
        return Models(data=[Model(id=name, created=started) for name in usable])

    @router.get("/models/{model:path}")
    async def read_model(request: Request, model: str) -> Model:
        """By any name that a request could give it."""
        return Model(id=usable(request, model).name, created=started)

    @router.get("/model_info")
    async def model_info(request: Request) -> ModelInfo:
        """The default model, as SGLang's tools ask for it."""
        model = usable(request, None)
        interface = model.require_ready()
        return ModelInfo(
            model_path=model.config.source,
            served_model_name=model.name,
            architectures=[interface.pipeline],
            is_image_gen=not interface.video,
            tasks=list(interface.tasks),
        )

    return router
