"""A job's events as server-sent events."""

import asyncio
import base64
import contextlib
import json
from collections.abc import Callable
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from engine.errors import JobError
from engine.http.exchange import while_connected
from engine.job_service.events import follow
from engine.job_service.live_job import LiveJob, SamplePreview
from engine.jobs import Job, Status

STALL_SECONDS = 5
"""A listener is dropped once its connection has been too full to write to for this long."""

SLOW_BYTES_PER_SECOND = 50_000
"""After a large event, a listener also gets the time that reading it takes at this speed."""

LAST_EVENT_SECONDS = 30

EventFormat = Callable[[Job | SamplePreview], str]
"""Turns an update into the text of its events, which may be empty."""


class EventStream(Response):
    """Sends one job's events to one client, and drops a client that stops reading.

    It runs on the event loop.
    """

    media_type = "text/event-stream"

    def __init__(
        self,
        job: LiveJob | Job,
        event_format: EventFormat,
        on_leaving: Callable[[], None] = lambda: None,
    ) -> None:
        self.status_code = 200
        self.background = None
        # The second header stops nginx from holding events back.
        self.init_headers({"Cache-Control": "no-store", "X-Accel-Buffering": "no"})
        self._job, self._format = job, event_format
        self._on_leaving = on_leaving

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def write(text: str, seconds: float, more: bool = True) -> None:
            async with asyncio.timeout(seconds):
                await send({"type": "http.response.body", "body": text.encode(), "more_body": more})

        async def tell() -> str:
            """Send events until there are no more, and give the text that is to end the stream."""
            backlog = 0
            try:
                async with contextlib.aclosing(follow(self._job)) as updates:
                    async for update in updates:
                        text = self._format(update) if update else ": heartbeat\n\n"
                        if isinstance(update, Job) and update.status.final:
                            return text
                        if text:
                            await write(text, STALL_SECONDS + backlog / SLOW_BYTES_PER_SECOND)
                            backlog = len(text)
            except TimeoutError:
                error = JobError("connection_stalled", "events were not read; connect again")
                return frame("error", {"error": error.as_json()})
            return ": the server is stopping, and has kept the job\n\n"

        try:
            # The connection is closed afterwards. Otherwise a client that reads nothing, but whose
            # buffers hold all the events, would look like an idle connection.
            close = [(b"connection", b"close")] if scope["method"] == "GET" else []
            headers = self.raw_headers + close
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            last_event = await while_connected(Request(scope, receive), tell())
        except JobError:
            return
        finally:
            self._on_leaving()
        transport: asyncio.Transport | None = scope.get("state", {}).get("transport")
        try:
            await write(last_event, LAST_EVENT_SECONDS, more=False)
        except TimeoutError:
            if transport:
                transport.abort()
                # Uvicorn complains of an unfinished answer unless it has seen the connection go.
                await asyncio.sleep(0)
            return
        if transport and (unsent := transport.get_write_buffer_size()):
            seconds = LAST_EVENT_SECONDS + unsent / SLOW_BYTES_PER_SECOND
            asyncio.get_running_loop().call_later(seconds, _drop_if_stuck, transport)


def _drop_if_stuck(transport: asyncio.Transport) -> None:
    """Abort a connection that cannot close, since closing waits for unsent data without limit."""
    if transport.is_closing() and transport.get_write_buffer_size():
        transport.abort()


def job_events(name: str, base_url: str, inline: bool = False) -> EventFormat:
    def tell(update: Job | SamplePreview) -> str:
        if isinstance(update, SamplePreview):
            place = {key: getattr(update, key) for key in ("sample", "index", "step", "steps")}
            form = {key: getattr(update.media, key) for key in ("width", "height", "content_type")}
            encoded = base64.b64encode(update.media.data).decode()
            return frame("preview", {"id": name, **place, **form, "b64_json": encoded})
        if update.status is Status.QUEUED:
            data = {"position": update.position, "estimated_wait": update.estimated_wait}
            return frame("queued", {"id": name, **data})
        if update.status is Status.RUNNING:
            return frame("progress", {"id": name, "step": update.step, "steps": update.steps})
        return frame(update.status, update.as_json(base_url, inline))

    return tell


def frame(event: str, data: dict[str, Any]) -> str:
    return f"event: {event}\ndata: {json.dumps(data)}\n\n"
