"""Reading requests and writing answers, the same way on every route."""

import asyncio
import json
from collections.abc import Callable, Coroutine
from typing import Annotated, Any, TypeVar

from fastapi import Depends, Query, Request
from fastapi.responses import JSONResponse

from dispatch.messages import JobId
from engine.config.front_end import FrontEndConfig
from engine.errors import JobError
from engine.http.bodies import SMALL_BYTES, parse_json, read_body
from engine.jobs import Job
from engine.requests.request import JOB_ID, MAX_TRACEPARENT

T = TypeVar("T")


class Json(JSONResponse):
    """A JSON answer in plain ASCII, so that any text that a user sent can be sent back."""

    def render(self, content: Any) -> bytes:
        return json.dumps(content).encode()


async def with_outputs(job: Job, content: Callable[[], Any]) -> Json:
    """Make an answer that holds the job's files. Only large ones are worth a thread."""
    if sum(len(output.data) for output in job.outputs) <= SMALL_BYTES:
        return Json(content())
    return await asyncio.to_thread(lambda: Json(content()))


def error_response(error: JobError) -> Json:
    headers = {"Retry-After": str(error.retry_after)} if error.retry_after else {}
    if error.code == "unauthorized":
        headers["WWW-Authenticate"] = "Bearer"
    if error.http_status in (409, 500):
        # The openai package would otherwise retry a cancelled or failed job twice.
        headers["X-Should-Retry"] = "false"
    return Json({"error": error.as_json()}, error.http_status, headers)


async def read_json(request: Request, max_mb: int) -> Any:
    """Read the body as JSON whatever its content type says, since `curl -d` calls it a form."""
    return parse_json(await read_body(request, max_mb))


def traced(fields: T, request: Request) -> T | dict[str, Any]:
    """Add the `traceparent` header to the fields. A malformed one is ignored, and is no error."""
    parent = request.headers.get("traceparent", "")
    if isinstance(fields, dict) and 0 < len(parent) <= MAX_TRACEPARENT:
        return {"traceparent": parent, **fields}
    return fields


def base_url(request: Request, config: FrontEndConfig) -> str:
    return config.public_url or str(request.base_url).rstrip("/")


async def _scoped(id: str, request: Request) -> JobId:
    if not JOB_ID.fullmatch(id):
        raise JobError("not_found", "no job can have this id")
    return JobId(request.state.tenant.name, id)


Id = Annotated[JobId, Depends(_scoped)]
Limit = Annotated[int, Query(ge=1, le=1000)]
After = Annotated[str | None, Query(description="the last id of the page before")]


async def while_connected(request: Request, coroutine: Coroutine[Any, Any, T]) -> T:
    """Await the coroutine, but cancel it if the client hangs up."""

    async def hang_up() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass

    work, watch = asyncio.create_task(coroutine), asyncio.create_task(hang_up())
    try:
        await asyncio.wait((work, watch), return_when=asyncio.FIRST_COMPLETED)
        if not work.done():
            raise JobError("cancelled", "the client hung up")
        return work.result()
    finally:
        work.cancel()
        watch.cancel()
