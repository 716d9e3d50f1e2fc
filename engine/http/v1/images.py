"""Making and editing images."""

import base64
import time
from typing import Any, Literal

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field

from engine.config.front_end import FrontEndConfig
from engine.errors import cancelled, invalid
from engine.http import reference
from engine.http.exchange import base_url, while_connected, with_outputs
from engine.http.stream import EventFormat, EventStream, frame
from engine.http.v1.translation import SCHEMAS, Translation
from engine.job_service.live_job import SamplePreview
from engine.jobs import Job, Output, Status
from engine.requests import request as schema
from engine.service import Service
from stages.media.rendering import Media

_FIELDS: dict[str, Any] = {
    "response_format": {"enum": ["b64_json", "url", None]},
    "partial_images": {"type": ["integer", "null"], "minimum": 0, "maximum": 8},
    "output_format": {"enum": ["png", "jpeg", "webp", None]},
    "stream": {"type": ["boolean", "null"], "description": "answer with OpenAI's events"},
    **SCHEMAS,
}
_REFERENCE = {"type": "object", "properties": {"image_url": {"type": "string"}}}
_EDIT_FIELDS: dict[str, Any] = {
    "images": {"type": "array", "items": _REFERENCE, "description": "as image"},
    "mask": {**_REFERENCE, "description": "transparent parts are repainted, or else white ones"},
}
_NO_USAGE = {
    "input_tokens": 0,
    "input_tokens_details": {"image_tokens": 0, "text_tokens": 0},
    "output_tokens": 0,
    "total_tokens": 0,
}
"""OpenAI's last event must have a usage, but this server counts no tokens."""


class Image(BaseModel):
    b64_json: str | None = None
    url: str | None = None
    seed: int
    flagged: bool


class Images(BaseModel):
    id: str = Field(description="the job's")
    created: int
    model: str
    data: list[Image]
    output_format: Literal["png", "jpeg", "webp"]
    size: str
    warnings: list[str]


def image_routes(service: Service, config: FrontEndConfig) -> APIRouter:
    router, jobs = APIRouter(), service.job_service
    generation = reference.request_schema("previews", "fps", **_FIELDS)
    edit = reference.request_schema("previews", "fps", **_FIELDS, **_EDIT_FIELDS)
    streamed = reference.gives("text/event-stream")
    answers: dict[str, Any] = {"response_model": Images, "responses": streamed}

    async def make(request: Request, sent: Translation, events: str) -> Response:
        tenant, url = request.state.tenant, base_url(request, config)
        response_format = sent.pop("response_format") or "b64_json"
        if response_format not in ("b64_json", "url"):
            raise invalid("response_format", "must be b64_json or url")
        asked = parse_for_images(sent, service)
        with sent.in_clients_words():
            if asked.stream:
                live = await jobs.submit(asked, tenant, url, False, sent.warnings)
                return EventStream(live, _events(events, sent), lambda: jobs.hang_up(live))
            run = service.run(asked, tenant, url, warnings=sent.warnings)
            job = await while_connected(request, run)
        file_base = url if response_format == "url" else None
        return await with_outputs(job, lambda: _images(job, file_base))

    @router.post("/images/generations", openapi_extra=reference.takes(generation), **answers)
    async def generate_images(request: Request) -> Response:
        """Unknown fields are ignored, and named in `warnings`. Hanging up cancels the job."""
        return await make(request, await Translation.read(request, config), "image_generation")

    @router.post("/images/edits", openapi_extra=reference.takes(edit, "image", "mask"), **answers)
    async def edit_images(request: Request) -> Response:
        """Image to image, inpainting with `mask`, or the model's own kind of editing."""
        sent = await Translation.read(request, config)
        if not sent.fields.get("image"):
            raise invalid("image", "field required")
        return await make(request, sent, "image_edit")

    return router


def parse_for_images(sent: Translation, service: Service) -> schema.Request:
    model = service.catalog.named_in(sent.fields)
    interface = model.require_ready()
    if interface.sound_only:
        raise invalid("model", f"{interface.pipeline} makes sound, which is at /generate and /jobs")
    sent.ignore("duration", "since the answer is an image")
    sent.ignore("fps", "since the answer is an image")
    defaults = {**model.config.default, **({"num_frames": 1} if interface.video else {})}
    if defaults.get("output_format", "mp4") == "mp4":
        defaults["output_format"] = "png"
    asked = sent.parse(defaults, service.catalog)
    if asked.output_format not in ("png", "jpeg", "webp"):
        raise invalid("output_format", "must be png, jpeg or webp; videos are at /v1/videos")
    if service.catalog.ends_in_a_video(asked):
        raise invalid("then", "must end in a picture; a video is made at /jobs")
    if (asked.num_frames or 1) > 1:
        raise sent.reword(invalid("num_frames", "must be 1; videos are at /v1/videos"))
    return asked if asked.stream else asked.model_copy(update={"previews": 0})


def _images(job: Job, file_base: str | None) -> dict[str, Any]:
    def image(output: Output) -> dict[str, Any]:
        # Only one of the two is given. Open WebUI fetches a URL if there is one, and refuses a
        # private address.
        key = "b64_json" if file_base is None else "url"
        told = output.as_json(file_base or "", file_base is None)
        return {name: told[name] for name in (key, "seed", "flagged")}

    return {
        "id": job.id,
        "created": int(job.created_at),
        "model": job.model,
        "data": [image(output) for output in job.outputs],
        **_form_of(job.outputs[0]),
        "warnings": list(job.warnings),
    }


def _form_of(media: Media | Output) -> dict[str, str]:
    kind = media.content_type.removeprefix("image/")
    return {"output_format": kind, "size": f"{media.width}x{media.height}"}


def _events(prefix: str, sent: Translation) -> EventFormat:
    def event(name: str, media: Media | Output, **more: Any) -> str:
        data = {
            "type": f"{prefix}.{name}",
            "b64_json": base64.b64encode(media.data).decode(),
            "created_at": int(time.time()),
            "background": "auto",
            "quality": "auto",
        }
        return frame(f"{prefix}.{name}", {**data, **_form_of(media), **more})

    def tell(update: Job | SamplePreview) -> str:
        if isinstance(update, SamplePreview):
            place = {"partial_image_index": update.index, "output_index": update.sample}
            return event("partial_image", update.media, **place)
        if update.status is Status.SUCCEEDED:
            whole = {"id": update.id, "usage": _NO_USAGE, "warnings": update.warnings}
            return "".join(
                event("completed", o, output_index=index, seed=o.seed, flagged=o.flagged, **whole)
                for index, o in enumerate(update.outputs)
            )
        if update.status.final:
            error = update.error or cancelled()
            return frame("error", {"type": "error", "error": sent.reword(error).as_json()})
        return ""

    return tell
