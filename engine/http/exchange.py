"""Reading requests and writing answers, the same way on every route."""

import asyncio
import json
from collections.abc import Coroutine
from typing import Any, TypeVar

from fastapi import Request
from fastapi.responses import JSONResponse

from engine.errors import JobError, invalid

T = TypeVar("T")


class Json(JSONResponse):
    """ASCII only, so that any text that a user sent can be sent back."""

    def render(self, content: Any) -> bytes:
        return json.dumps(content).encode()


def error_response(error: JobError) -> Json:
    headers = {"Retry-After": str(error.retry_after)} if error.retry_after else {}
    if error.code == "unauthorized":
        headers["WWW-Authenticate"] = "Bearer"
    return Json({"error": error.as_json()}, error.http_status, headers)


async def read_json(request: Request, max_mb: int) -> Any:
    """The body as JSON, whatever its content type says, since `curl -d` calls it a form."""
    limit = max_mb * 2**20
    too_large = JobError("too_large", f"the body can be at most {max_mb} MB (--max-body-mb)")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > limit:
            raise too_large
    try:
        return json.loads(body)
    except (ValueError, RecursionError) as error:
        raise invalid(None, f"the body is not valid JSON: {error}") from None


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


def accepted_types(request: Request) -> list[str]:
    """The media types in `Accept`, in the order given."""
    parts = request.headers.get("accept", "").split(",")
    return [part.partition(";")[0].strip().lower() for part in parts]
