"""The routes that make, read and remove jobs."""

from typing import Any

from fastapi import APIRouter, Request, Response

from engine.config.front_end import FrontEndConfig
from engine.http import exchange, reference
from engine.http.exchange import After, Id, Json, Limit, base_url, while_connected
from engine.http.files import file_response
from engine.http.stream import EventStream, job_events
from engine.job_service.live_job import LiveJob
from engine.job_service.service import present
from engine.jobs import Status
from engine.service import Service
from engine.store import Row
from stages.media.rendering import FORMAT_OF

_MEDIA = ("image/", "video/", "audio/")


def job_routes(service: Service, config: FrontEndConfig) -> APIRouter:
    router, jobs = APIRouter(), service.job_service
    takes_a_request = reference.takes(reference.request_schema())

    async def read_fields(request: Request) -> Any:
        return exchange.traced(await exchange.read_json(request, config.max_body_mb), request)

    def answer(request: Request, found: LiveJob | Row, status: int = 200) -> Response:
        return Json(present(found).as_json(base_url(request, config)), status)

    @router.post(
        "/generate",
        response_model=reference.JobSchema,
        responses=reference.gives(*FORMAT_OF, "text/event-stream"),
        openapi_extra=takes_a_request,
    )
    async def generate(request: Request) -> Response:
        """Make images, videos or sound, and answer with the job. Hanging up cancels it.

        With `Accept: image/png` the answer is the first output, and with `stream` the job's events.
        """
        fields = await read_fields(request)
        tenant, url = request.state.tenant, base_url(request, config)
        first = _first_accepted(request)
        if first in FORMAT_OF and isinstance(fields, dict) and fields.get("output_format") is None:
            fields["output_format"] = FORMAT_OF[first]
        asked = service.catalog.parse(fields)
        if asked.stream:
            live = await jobs.submit(asked, tenant, url, detached=False)
            event_format = job_events(live.id.name, url, inline=True)
            return EventStream(live, event_format, on_leaving=lambda: jobs.hang_up(live))

        job = await while_connected(request, service.run(asked, tenant, url))
        if not first.startswith(_MEDIA):
            return await exchange.with_outputs(job, lambda: job.as_json(url, inline=True))
        output = job.outputs[0]
        headers = {"X-Job-Id": job.id, "X-Seed": str(output.seed)}
        headers |= {"X-Flagged": "true"} if output.flagged else {}
        return Response(output.data, 200, headers, output.content_type)

    @router.post(
        "/jobs", status_code=202, response_model=reference.JobSchema, openapi_extra=takes_a_request
    )
    async def submit(request: Request) -> Response:
        """Queue a job. Once this has answered, the job survives a restart."""
        asked = service.catalog.parse(await read_fields(request))
        url = base_url(request, config)
        live = await jobs.submit(asked, request.state.tenant, url, detached=True)
        return answer(request, live, 202)

    @router.get("/jobs", response_model=reference.Jobs)
    async def list_jobs(
        request: Request, limit: Limit = 20, after: After = None, status: Status | None = None
    ) -> Response:
        """This key's jobs, newest first."""
        page, more = await jobs.page(request.state.tenant.name, after, status, limit)
        data = [present(found).as_json(base_url(request, config)) for found in page]
        return Json({"data": data, "has_more": more})

    @router.delete("/jobs", response_model=reference.JobsDeleted)
    async def delete_finished(request: Request) -> Response:
        """Remove this key's finished jobs and their files."""
        return Json({"deleted": await jobs.store.delete_finished(request.state.tenant.name)})

    @router.get("/jobs/{id}", response_model=reference.JobSchema)
    async def read(request: Request, job: Id) -> Response:
        return answer(request, await jobs.find(job))

    @router.delete("/jobs/{id}", response_model=reference.JobDeleted)
    async def delete(job: Id) -> Response:
        """Cancel the job, and remove it with its files."""
        await jobs.delete(job)
        return Json({"id": job.name, "deleted": True})

    @router.post("/jobs/{id}/cancel", response_model=reference.JobSchema)
    async def cancel(request: Request, job: Id) -> Response:
        """A finished job stays as it is. An unknown id is a 404, and is refused for 30 s."""
        return answer(request, await jobs.cancel(job))

    @router.post("/jobs/{id}/keepalive", response_model=reference.JobSchema)
    async def keepalive(request: Request, job: Id) -> Response:
        """Renew the lease of a job that set `lease_seconds`."""
        jobs.renew(job)
        return answer(request, await jobs.find(job))

    @router.get(
        "/jobs/{id}/events", response_class=Response, responses=reference.gives("text/event-stream")
    )
    async def events(request: Request, job: Id) -> Response:
        """Server-sent events: `queued`, `progress`, `preview`, and then the final status."""
        found = await jobs.find(job)
        event_format = job_events(job.name, base_url(request, config))
        return EventStream(found if isinstance(found, LiveJob) else found.job, event_format)

    @router.get("/files/{name}", response_class=Response, responses=reference.gives(*FORMAT_OF))
    @router.head("/files/{name}", include_in_schema=False)
    async def output_file(request: Request, name: str) -> Response:
        """An output, or a range of it. It needs no key, since its name cannot be guessed."""
        return await file_response(request, jobs.store, name)

    return router


def _first_accepted(request: Request) -> str:
    """Give the first type in `Accept` that is that of an output or of JSON, if there is one."""
    parts = request.headers.get("accept", "").split(",")
    types = (part.partition(";")[0].strip().lower() for part in parts)
    return next((kind for kind in types if kind.startswith((*_MEDIA, "application/json"))), "")
