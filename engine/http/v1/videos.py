"""Videos. Each is a job that runs whether or not its client stays connected."""

import asyncio
import contextlib
import math
from collections.abc import Mapping
from typing import Any, Literal

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field

from dispatch.messages import JobId
from engine.config.front_end import FrontEndConfig
from engine.errors import JobError, cancelled, invalid
from engine.http import reference
from engine.http.exchange import After, Id, Json, Limit, base_url
from engine.http.files import file_response
from engine.http.v1.translation import SCHEMAS, Translation
from engine.job_service.live_job import LiveJob
from engine.job_service.service import present
from engine.jobs import Status
from engine.requests import request as schema
from engine.requests.catalog import Catalog, ListedModel
from engine.requests.reader import decode_base64
from engine.requests.request import UPLOAD_ID
from engine.requests.timing import DEFAULT_FPS, usual_fps
from engine.service import Service
from engine.store import Row
from stages.media.clips import begins_as_a_video
from stages.media.files import Content
from stages.media.rendering import thumbnail

_FIELDS: dict[str, Any] = {
    "seconds": {"type": ["string", "number", "null"], "description": "num_frames / fps"},
    "input_reference": {
        "type": ["object", "string", "null"],
        "properties": {"image_url": {"type": "string"}},
        "description": "as image, or as video if it is one",
    },
    **SCHEMAS,
}
_STATUS = {Status.QUEUED: "queued", Status.RUNNING: "in_progress", Status.SUCCEEDED: "completed"}


class Video(BaseModel):
    id: str = Field(description="also that of its job")
    object: Literal["video"]
    model: str
    status: Literal["queued", "in_progress", "completed", "failed"]
    progress: int
    prompt: str
    size: str
    seconds: str
    seed: int
    created_at: int
    completed_at: int | None
    expires_at: int | None
    error: reference.Error | None
    urls: list[str] = Field(description="one for each of `n`; they need no key")
    flagged: bool
    warnings: list[str]


class Videos(BaseModel):
    object: Literal["list"]
    data: list[Video]
    first_id: str | None
    last_id: str | None
    has_more: bool


class VideoDeleted(BaseModel):
    id: str
    object: Literal["video.deleted"]
    deleted: Literal[True]


def video_routes(service: Service, config: FrontEndConfig) -> APIRouter:
    router, jobs = APIRouter(), service.job_service
    fields = reference.request_schema("stream", "output_format", **_FIELDS)

    async def find(job: JobId) -> LiveJob | Row:
        found = await jobs.find(job)
        if found.entry.request.get("output_format") != "mp4":
            raise JobError("not_found", "there is no video with this id")
        return found

    async def holds_a_video(request: Request, given: Any) -> bool:
        """OpenAI's API has one field for a picture or a video to start from."""
        data: Content | None = None
        if isinstance(given, str):
            with contextlib.suppress(JobError):
                data = decode_base64("image", given[:1000].rpartition(",")[2][:200])
        elif isinstance(given, dict) and UPLOAD_ID.fullmatch(id := str(given.get("upload"))):
            data = (await jobs.store.uploads.use(request.state.tenant.name, [id])).get(id)
        return bool(data and await asyncio.to_thread(begins_as_a_video, data))

    def video(request: Request, found: LiveJob | Row) -> dict[str, Any]:
        job, asked = present(found), found.entry.request
        interface = model.interface if (model := service.catalog.get(job.model)) else None
        width, height = (interface and interface.default_size) or (None, None)
        width, height = asked.get("width", width), asked.get("height", height)
        if job.outputs:
            width, height = job.outputs[0].width, job.outputs[0].height
        frames = asked.get("num_frames") or (interface and interface.default_frames) or 0
        fps = asked.get("fps") or (
            usual_fps(interface, interface.own) if interface else DEFAULT_FPS
        )
        known = job.outputs[0].duration if job.outputs else None
        percent = min(100 * job.step // (job.steps or 1), 99)
        ended = found.ended_at if isinstance(found, Row) else None
        error = cancelled() if job.status is Status.CANCELLED else job.error
        url = base_url(request, config)
        return {
            "id": job.id,
            "object": "video",
            "model": job.model,
            "status": _STATUS.get(job.status, "failed"),
            "progress": 100 if job.outputs else percent,
            "prompt": asked.get("prompt", ""),
            "size": f"{width}x{height}" if width and height else "auto",
            "seconds": f"{known or asked.get('duration') or frames / fps:g}",
            "seed": asked["seed"],
            "created_at": int(job.created_at),
            "completed_at": ended and int(ended),
            "expires_at": ended and int(ended + config.keep_hours * 3600),
            "error": error and error.as_json(),
            "urls": [output.as_json(url, inline=False)["url"] for output in job.outputs],
            "flagged": any(output.flagged for output in job.outputs),
            "warnings": list(job.warnings),
        }

    @router.post(
        "/videos", response_model=Video, openapi_extra=reference.takes(fields, "input_reference")
    )
    async def create_video(request: Request) -> Response:
        """Queue a video. Once this has answered, it survives a restart."""
        sent = await Translation.read(request, config)
        model = service.catalog.named_in(sent.fields)
        if not (interface := model.require_ready()).video:
            raise invalid("model", f"{interface.pipeline} makes {interface.makes}, not videos")
        if await holds_a_video(request, sent.fields.get("image")):
            sent.move("image", "video")
        asked = _parse(
            sent, service.catalog, model.config.default, usual_fps(interface, interface.own)
        )
        url = base_url(request, config)
        with sent.in_clients_words():
            live = await jobs.submit(asked, request.state.tenant, url, True, sent.warnings)
        return Json(video(request, live))

    @router.get("/videos", response_model=Videos)
    async def list_videos(
        request: Request,
        limit: Limit = 20,
        after: After = None,
        order: Literal["desc", "asc"] = "desc",
    ) -> Response:
        tenant = request.state.tenant.name
        page, more = await jobs.page(tenant, after, None, limit, "mp4", order == "asc")
        data = [video(request, found) for found in page]
        ids = [each["id"] for each in data] or [None]
        ends = {"first_id": ids[0], "last_id": ids[-1]}
        return Json({"object": "list", "data": data, **ends, "has_more": more})

    @router.get("/videos/{id}", response_model=Video)
    async def read_video(request: Request, job: Id) -> Response:
        return Json(video(request, await find(job)))

    @router.delete("/videos/{id}", response_model=VideoDeleted)
    async def delete_video(job: Id) -> Response:
        """Cancel it, and remove it with its files."""
        await find(job)
        await jobs.delete(job)
        return Json({"id": job.name, "object": "video.deleted", "deleted": True})

    @router.get(
        "/videos/{id}/content",
        response_class=Response,
        responses=reference.gives("video/mp4", "image/webp"),
    )
    async def download_video(
        request: Request, job: Id, variant: Literal["video", "thumbnail"] = "video"
    ) -> Response:
        """The first output, or its first frame. It is a 404 until the video is completed."""
        found = present(await find(job))
        if found.outputs and variant == "video":
            return await file_response(request, jobs.store, found.outputs[0].file)
        if not (path := found.outputs and await jobs.store.file(found.outputs[0].file)):
            status = _STATUS.get(found.status, "failed")
            raise JobError("not_found", f"there is no file, and the video's status is {status}")
        return Response(await asyncio.to_thread(thumbnail, path), media_type="image/webp")

    return router


def _parse(
    sent: Translation, catalog: Catalog[ListedModel], defaults: Mapping[str, Any], fps: float
) -> schema.Request:
    sent.ignore("stream", "since a video's events are at /jobs/{id}/events")
    for other in sent.fields.keys() & {"num_frames", "duration"}:
        sent.ignore("seconds", f"since {other} is given too")
    seconds = sent.pop("seconds")
    asked = sent.parse({**defaults, "output_format": "mp4"}, catalog)
    if asked.output_format != "mp4":
        raise invalid("output_format", "must be mp4; images are at /v1/images")
    if seconds is None:
        return asked
    try:
        duration = float(str(seconds).removesuffix("s"))
    except ValueError:
        duration = math.nan
    if not 0 < (frames := duration * (asked.fps or fps)) < math.inf:
        raise invalid("seconds", 'must be a positive number, like "4"')
    if (asked.video or asked.control_video) and not asked.fps:
        # The rate is the video's, which is not known yet.
        sent.set("duration", min(duration, 1e6), "seconds")
        return asked.model_copy(update={"duration": sent.fields["duration"], "num_frames": None})
    sent.set("num_frames", max(round(frames), 1), "seconds")
    return asked.model_copy(update={"num_frames": sent.fields["num_frames"]})
