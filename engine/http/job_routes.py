"""The routes that make, read and remove jobs."""

import asyncio
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.responses import FileResponse

from dispatch.messages import JobId
from engine import history
from engine import request as schema
from engine.config import ServerConfig
from engine.engine import Engine
from engine.errors import JobError
from engine.http.exchange import Json, accepted_types, read_json, while_connected
from engine.http.stream import EventStream
from engine.jobs import Status
from engine.live_job import LiveJob
from engine.store import Row

_FORMATS = {"image/png": "png", "image/jpeg": "jpeg", "image/webp": "webp"}


async def _scoped(id: str, request: Request) -> JobId:
    if not schema.JOB_ID.fullmatch(id):
        raise JobError("not_found", "no job can have this id")
    return JobId(request.state.tenant.name, id)


Id = Annotated[JobId, Depends(_scoped)]


def job_routes(engine: Engine, config: ServerConfig) -> APIRouter:
    router, ledger = APIRouter(), engine.ledger
    takes_a_request = {"requestBody": _request_body()}

    def base_url(request: Request) -> str:
        return config.public_url or str(request.base_url).rstrip("/")

    def answer(request: Request, found: LiveJob | Row, status: int = 200) -> Response:
        return Json(history.present(found).as_json(base_url(request)), status)

    @router.post("/generate", openapi_extra=takes_a_request)
    async def generate(request: Request) -> Response:
        """Make images, and answer with the job. Hanging up cancels it.

        With `Accept: image/png` the answer is the first image, and with `stream` the job's events.
        """
        fields = await read_json(request, config.max_body_mb)
        tenant, url = request.state.tenant, base_url(request)
        wanted = (
            t for t in accepted_types(request) if t.startswith(("image/", "application/json"))
        )
        first = next(wanted, "")
        if first in _FORMATS and isinstance(fields, dict) and fields.get("output_format") is None:
            fields["output_format"] = _FORMATS[first]
        asked = schema.Request.parse(fields, config.default)
        if asked.stream:
            live = await ledger.submit(asked, tenant, url, detached=False)
            return EventStream(live, url, inline=True, on_leaving=lambda: ledger.hang_up(live))

        job = await while_connected(request, engine.run(asked, tenant, url))
        if not first.startswith("image/"):
            return await asyncio.to_thread(lambda: Json(job.as_json(url, inline=True)))
        output = job.outputs[0]
        headers = {"X-Job-Id": job.id, "X-Seed": str(output.seed)}
        return Response(output.data, 200, headers, output.content_type)

    @router.post("/jobs", status_code=202, openapi_extra=takes_a_request)
    async def submit(request: Request) -> Response:
        """Queue a job. Once this has answered, the job survives a restart."""
        asked = schema.Request.parse(await read_json(request, config.max_body_mb), config.default)
        live = await ledger.submit(asked, request.state.tenant, base_url(request), detached=True)
        return answer(request, live, 202)

    @router.get("/jobs")
    async def list_jobs(
        request: Request,
        limit: Annotated[int, Query(ge=1, le=1000)] = 20,
        after: Annotated[str | None, Query(description="the last id of the page before")] = None,
        status: Status | None = None,
    ) -> Response:
        """This key's jobs, newest first."""
        jobs, more = await history.page(ledger, request.state.tenant.name, after, status, limit)
        return Json({"data": [job.as_json(base_url(request)) for job in jobs], "has_more": more})

    @router.delete("/jobs")
    async def delete_finished(request: Request) -> Response:
        """Remove this key's finished jobs and their files."""
        return Json({"deleted": await ledger.store.delete_finished(request.state.tenant.name)})

    @router.get("/jobs/{id}")
    async def read(request: Request, job: Id) -> Response:
        return answer(request, await ledger.find(job))

    @router.delete("/jobs/{id}")
    async def delete(job: Id) -> Response:
        """Cancel the job, and remove it with its files."""
        await ledger.delete(job)
        return Json({"id": job.name, "deleted": True})

    @router.post("/jobs/{id}/cancel")
    async def cancel(request: Request, job: Id) -> Response:
        """A finished job stays as it is. An unknown id is a 404, and is refused for 30 s."""
        return answer(request, await ledger.cancel(job))

    @router.post("/jobs/{id}/keepalive")
    async def keepalive(request: Request, job: Id) -> Response:
        """Renew the lease of a job that set `lease_seconds`."""
        ledger.renew(job)
        return answer(request, await ledger.find(job))

    @router.get("/jobs/{id}/events")
    async def events(request: Request, job: Id) -> Response:
        """Server-sent events: `queued`, `progress`, and then the final status."""
        found = await ledger.find(job)
        return EventStream(found if isinstance(found, LiveJob) else found.job, base_url(request))

    @router.get("/files/{name}")
    @router.head("/files/{name}", include_in_schema=False)
    def output_file(name: str) -> Response:
        """An output. It needs no key, since its name cannot be guessed."""
        path = ledger.store.folder.output(name)
        if path is None or not path.is_file():
            raise JobError("not_found", "there is no such file")
        return FileResponse(path, media_type=f"image/{path.suffix[1:]}")

    return router


def _request_body() -> dict[str, Any]:
    described = schema.Request.model_json_schema()
    del described["$defs"]
    for name in ("pipeline_args", "metadata"):
        description = described["properties"][name]["description"]
        described["properties"][name] = {"type": "object", "description": description}
    return {"required": True, "content": {"application/json": {"schema": described}}}
