"""The routes that describe the served models."""

import time
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request
from pydantic import BaseModel, Field

from dispatch.admission.admission import Tenant
from engine.config.front_end import FrontEndConfig
from engine.models.commands import Command
from engine.requests.catalog import ListedModel, State
from engine.requests.intake import check_adapters, check_model
from engine.requests.request import Request as JobRequest
from engine.requests.spec import PASSED_ON
from engine.requests.timing import usual_fps
from engine.service import Service
from stages.media.fields import Kind, keyword_for, kind_of
from stages.probe.results import Interface, Task


class ModelSchema(BaseModel):
    id: str
    object: Literal["model"] = "model"
    created: int = Field(description="when the server started")
    owned_by: str = "triptych"


class TaskSchema(BaseModel):
    pictures: list[str] = Field(description="the inputs whose presence chooses this task")
    fields: list[str] = Field(description="those that it takes, of the ones that not all models do")
    defaults: dict[str, Any] = Field(description="as far as they are known")


class Accepts(BaseModel):
    tasks: dict[str, TaskSchema]
    video: bool
    sound: bool = Field(description="it makes sound: with its video, or else alone")
    previews: bool
    schedulers: list[str]
    loras: list[str]
    controlnets: list[str]
    control_modes: dict[str, int] = Field(description="how many modes each union ControlNet has")
    ip_adapters: list[str]
    embeddings: list[str]


class ModelDetails(ModelSchema):
    accepts: Accepts | None = Field(description="null unless it is ready")
    lora_sha256: str | None = Field(None, description="of the `lora` that was asked about")


class Models(BaseModel):
    object: Literal["list"] = "list"
    data: list[ModelSchema]


class ModelInfo(BaseModel):
    model_path: str = Field(description="the folder or hub id, which is accepted as `model` too")
    served_model_name: str
    model_type: Literal["diffusion"] = "diffusion"
    architectures: list[str]
    is_image_gen: bool
    tasks: list[str]


def model_routes(service: Service, config: FrontEndConfig) -> APIRouter:
    router, started = APIRouter(), int(time.time())

    def usable(request: Request, asked: str | None) -> ListedModel:
        check_model(model := service.catalog.find(asked), request.state.tenant)
        return model

    @router.get("/models")
    async def list_models(request: Request) -> Models:
        """Those that this key may use, the default first."""
        names = (m.name for m in service.catalog if m.state in (State.LOADING, State.READY))
        usable = filter(request.state.tenant.may_use, names)
        return Models(data=[ModelSchema(id=name, created=started) for name in usable])

    @router.get("/models/{model:path}")
    async def read_model(
        request: Request, model: str, lora: Annotated[str, Query(max_length=200)] = ""
    ) -> ModelDetails:
        """By any name that a request could give it, and with what it can be asked for."""
        found, stored = (
            usable(request, model),
            await service.job_service.own_loras(request.state.tenant.name),
        )
        own = {each.name: each.sha256 for each in stored if each.model == found.name}
        digest = own.get(lora)
        if lora and not digest:
            check_adapters(JobRequest.parse({"lora": lora}, {}), request.state.tenant)
            command = Command(action="list_loras", model=found.name, name=lora)
            digest = (await service.administer(command))["data"][0].get("sha256")
        accepts = await _accepts(found, request.state.tenant, list(own))
        return ModelDetails(id=found.name, created=started, accepts=accepts, lora_sha256=digest)

    @router.get("/model_info")
    async def model_info(request: Request) -> ModelInfo:
        """The default model, as SGLang's tools ask for it."""
        model = usable(request, None)
        interface = model.require_ready()
        return ModelInfo(
            model_path=model.config.source,
            served_model_name=model.name,
            architectures=[interface.pipeline],
            is_image_gen=interface.makes == "images",
            tasks=list(interface.tasks),
        )

    return router


async def _accepts(model: ListedModel, tenant: Tenant, own_loras: list[str]) -> Accepts | None:
    def allowed(names: list[str]) -> list[str]:
        return [name for name in names if tenant.adapters is None or name in tenant.adapters]

    if model.state is not State.READY or not (interface := model.interface):
        return None
    modes = {name: kind.modes for name, kind in interface.controlnets.items() if kind.modes}
    return Accepts(
        tasks={name: _task(task, interface, model) for name, task in interface.tasks.items()},
        video=interface.video,
        sound=bool(interface.sample_rate),
        previews=model.has_previews,
        schedulers=sorted(interface.schedulers),
        loras=sorted({*own_loras, *allowed(await model.lora_names())})
        if interface.lora_targets
        else [],
        controlnets=allowed(await model.adapter_names("controlnet")),
        control_modes={name: modes[name] for name in allowed(list(modes))},
        ip_adapters=allowed(await model.adapter_names("ip_adapter")),
        embeddings=await model.embedding_names(),
    )


def _task(task: Task, interface: Interface, model: ListedModel) -> TaskSchema:
    pictures = list(task.keywords)
    fields = [field for field in PASSED_ON if field in task.parameters]
    kinds = set(map(kind_of, pictures))
    sized = "width" in task.parameters or (bool(kinds - {Kind.SOUND}) and task.enlarges == 1)
    optional = {"width": sized, "height": sized, "class_label": task.classes}
    optional |= {"keep_unmasked": "mask_image" in pictures, "controlnet": task.needs_controlnet}
    optional |= {"ip_adapter": task.takes_image_prompts and bool(model.config.ip_adapter)}
    optional |= {"num_frames": Kind.VIDEO in kinds and "num_frames" not in fields}
    optional |= {"fps": interface.video, "duration": bool(keyword_for("duration", task.parameters))}
    fields += [field for field, taken in optional.items() if taken]
    width, height = task.default_size or (None, None)
    own = {
        "width": width,
        "height": height,
        "num_inference_steps": task.default_steps,
        "num_frames": task.default_frames,
        "strength": task.default_strength,
        "fps": usual_fps(interface, task) if interface.video else None,
        "duration": task.default_duration,
    }
    # These follow a video or a sound that is given.
    own |= dict.fromkeys(("width", "height", "num_frames", "fps") * (Kind.VIDEO in kinds))
    own |= {"duration": None} if "audio" in pictures else {}
    told = JobRequest.parse({}, model.config.default).settled()
    defaults = own | told.model_dump(include=set(fields) - {"prompt"}, exclude_none=True)
    known = {field: value for field, value in defaults.items() if value is not None}
    return TaskSchema(pictures=pictures, fields=fields, defaults=known)
