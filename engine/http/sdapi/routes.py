"""The routes under `/sdapi/v1`."""

import asyncio
import base64
import json
import time
from collections import defaultdict
from typing import Any

from fastapi import APIRouter, Request, Response

from engine.config.front_end import FrontEndConfig
from engine.errors import invalid
from engine.http import exchange, reference
from engine.http.exchange import Json
from engine.http.sdapi import infotext, samplers
from engine.http.sdapi.fields import CLIP_SKIP, MODEL, UPSCALER, Generation, Translator
from engine.http.sdapi.pictures import prepared
from engine.http.sdapi.sessions import WebUiSession
from engine.job_service import refusals
from engine.jobs import Job, Status
from engine.requests.catalog import ListedModel, State
from engine.requests.intake import check_model, on_picture_thread
from engine.service import Service
from engine.validation import validated

_FIXED_OPTIONS = {"samples_format": "png", "sd_vae": "Automatic"}
_FIXED: dict[str, Any] = {
    "schedulers": [{"name": name, "label": name.title()} for name in samplers.schedulers()],
    "upscalers": [{"name": name, "model_name": None, "scale": 4} for name in ("None", UPSCALER)],
    "scripts": {"txt2img": [], "img2img": []},
    "cmd-flags": {},
    **{name: [] for name in ("latent-upscale-modes", "sd-vae", "prompt-styles", "face-restorers")},
}
_NOT_ECHOED = {"init_images", "mask", "alwayson_scripts"}


def sdapi_routes(service: Service, config: FrontEndConfig) -> APIRouter:
    router, jobs = APIRouter(prefix="/sdapi/v1", tags=["AUTOMATIC1111"]), service.job_service
    sessions: defaultdict[str, WebUiSession] = defaultdict(WebUiSession)
    takes_a_generation = reference.takes(Generation.model_json_schema())

    def session_of(request: Request) -> WebUiSession:
        return sessions[request.state.tenant.name]

    def usable(request: Request) -> list[ListedModel]:
        listed = (model for model in service.catalog if model.state in (State.LOADING, State.READY))
        return [model for model in listed if request.state.tenant.may_use(model.name)]

    def chosen(request: Request) -> ListedModel:
        """Without a choice, or once that model is gone, it is the first that the key may use."""
        models, name = usable(request), session_of(request).options.get(MODEL)
        default = service.catalog.default
        first = default if default in models or not models else models[0]
        check_model(
            model := next((m for m in models if m.name == name), first), request.state.tenant
        )
        return model

    async def read_object(request: Request) -> dict[str, Any]:
        if not isinstance(body := await exchange.read_json(request, config.max_body_mb), dict):
            raise invalid(None, "the request must be a JSON object")
        return {name: value for name, value in body.items() if value is not None}

    async def make(request: Request, edits: bool) -> Response:
        sent = validated(Generation, exchange.traced(await read_object(request), request))
        session, url = session_of(request), exchange.base_url(request, config)
        options = session.options | {MODEL: chosen(request).name}
        translator = Translator(sent, service.catalog, options)
        check_model(translator.model, request.state.tenant)
        asked, told = translator.request(edits), translator.fields

        async def run() -> Job:
            live = await jobs.submit(asked, request.state.tenant, url, False, told.warnings)
            session.jobs.append(live)
            try:
                await live.changes.until(lambda: live.status.final or live.shelved)
            finally:
                session.jobs.remove(live)
                session.hung_up_at = session.hung_up_at if live.outcome else time.monotonic()
                jobs.hang_up(live)
            if (job := live.snapshot()).status not in (Status.SUCCEEDED, Status.CANCELLED):
                raise job.error or refusals.closed()
            return job

        with told.in_clients_words():
            if edits:
                asked = await on_picture_thread(prepared, asked, sent, translator.model.config)
            job = await exchange.while_connected(request, run())
        return await exchange.with_outputs(job, lambda: _answer(job, sent))

    @router.post("/txt2img", openapi_extra=takes_a_generation)
    async def txt2img(request: Request) -> Response:
        """What cannot be honoured is named under `warnings` in `info`."""
        return await make(request, edits=False)

    @router.post("/img2img", openapi_extra=takes_a_generation)
    async def img2img(request: Request) -> Response:
        return await make(request, edits=True)

    @router.get("/progress")
    async def progress(request: Request) -> Response:
        """Of the oldest job that this key is waiting for on these routes."""
        return Json(session_of(request).progress())

    @router.post("/interrupt")
    @router.post("/skip")
    async def interrupt(request: Request) -> Response:
        """Cancel that job. Its request is answered with no images."""
        if live := session_of(request).to_interrupt():
            jobs.hang_up(live)
        return Json({})

    @router.get("/options")
    async def read_options(request: Request) -> Response:
        own = {CLIP_SKIP: 1} | session_of(request).options
        return Json(_FIXED_OPTIONS | own | {MODEL: chosen(request).name})

    @router.post("/options", openapi_extra=reference.takes({"type": "object"}))
    async def set_options(request: Request) -> Response:
        """Choose this key's model and CLIP layer, until the server restarts."""
        options: dict[str, Any] = {}
        for name, value in (await read_object(request)).items():
            if name == MODEL:
                check_model(model := service.catalog.find(str(value)), request.state.tenant)
                options[name] = model.name
            elif name == CLIP_SKIP and value in range(1, 13):
                options[name] = int(value)
            elif _FIXED_OPTIONS.get(name) != value:
                raise invalid(name[:100], f"only {MODEL}, and {CLIP_SKIP} from 1 to 12, can be set")
        session_of(request).options |= options
        return Json(None)

    @router.get("/sd-models")
    async def models(request: Request) -> Response:
        unknown = dict.fromkeys(("hash", "sha256", "config"))
        keys = ("title", "model_name", "filename")
        return Json([dict.fromkeys(keys, model.name) | unknown for model in usable(request)])

    @router.get("/samplers")
    async def list_samplers(request: Request) -> Response:
        names = samplers.names(chosen(request).require_ready())
        return Json([{"name": name, "aliases": [], "options": {}} for name in names])

    @router.get("/loras")
    async def loras(request: Request) -> Response:
        tenant, model = request.state.tenant, chosen(request)
        own = (lora.name for lora in await jobs.own_loras(tenant.name) if lora.model == model.name)
        shared = set(await model.lora_names())
        names = sorted({*own, *(shared if tenant.adapters is None else shared & tenant.adapters)})
        return Json([{"name": n, "alias": n, "path": n, "metadata": {}} for n in names])

    @router.get("/embeddings")
    async def embeddings(request: Request) -> Response:
        names = await chosen(request).embedding_names()
        return Json({"loaded": {name: {} for name in names}, "skipped": {}})

    @router.post("/refresh-checkpoints")
    @router.post("/refresh-loras")
    async def refresh() -> Response:
        """The lists are always up to date."""
        return Json(None)

    @router.post("/png-info", openapi_extra=reference.takes({"type": "object"}))
    async def png_info(request: Request) -> Response:
        """The settings in the `image`, whether AUTOMATIC1111 or Triptych wrote them."""
        if not isinstance(picture := (await read_object(request)).get("image"), str):
            raise invalid("image", "must be base64 or a data URL")
        return await asyncio.to_thread(lambda: Json(infotext.read(picture)))

    for name, content in _FIXED.items():
        router.get(f"/{name}", name=name)(_answering(content))
    return router


def _answering(content: Any) -> Any:
    async def answer() -> Response:
        return Json(content)

    return answer


def _answer(job: Job, sent: Generation) -> dict[str, Any]:
    settings, outputs = job.settings, job.outputs
    prompts = {name: settings.get(name, "") for name in ("prompt", "negative_prompt")}
    cancelled = ["the job was interrupted"] if job.status is Status.CANCELLED else []
    info = {
        **prompts,
        **{f"all_{name}s": [text] * len(outputs) for name, text in prompts.items()},
        "seed": settings["seed"],
        "all_seeds": [output.seed for output in outputs],
        **({"width": outputs[0].width, "height": outputs[0].height} if outputs else {}),
        "sampler_name": sent.sampler_name or sent.sampler_index or None,
        "cfg_scale": settings.get("guidance_scale"),
        "steps": settings.get("num_inference_steps"),
        "batch_size": len(outputs),
        "sd_model_name": job.model,
        "index_of_first_image": 0,
        "infotexts": [
            infotext.describe({**settings, "seed": o.seed}, (o.width, o.height)) for o in outputs
        ],
        "job_id": job.id,
        "warnings": [*job.warnings, *cancelled],
    }
    echoed = sent.model_fields_set & Generation.model_fields.keys() - _NOT_ECHOED
    return {
        "images": [base64.b64encode(o.data).decode() for o in outputs if sent.send_images],
        "parameters": sent.model_dump(include=echoed),
        "info": json.dumps(info),
    }
