"""A job's events as server-sent events."""

import asyncio
import contextlib
import json
from collections.abc import Callable
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from engine.errors import JobError
from engine.events import follow
from engine.http.exchange import while_connected
from engine.jobs import Job, Status
from engine.live_job import LiveJob

STALL_SECONDS = 5
"""A listener is dropped once its connection has been too full to write to for this long."""

LAST_WORD_SECONDS = 30


class EventStream(Response):
    media_type = "text/event-stream"

    def __init__(
        self,
        job: LiveJob | Job,
        base_url: str,
        inline: bool = False,
        on_leaving: Callable[[], None] = lambda: None,
    ) -> None:
        self.status_code = 200
        self.background = None
        # The second header stops nginx from holding events back.
        self.init_headers({"Cache-Control": "no-store", "X-Accel-Buffering": "no"})
        self._job, self._base_url, self._inline = job, base_url, inline
        self._on_leaving = on_leaving

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def write(text: str, seconds: float, more: bool = True) -> None:
            async with asyncio.timeout(seconds):
                await send({"type": "http.response.body", "body": text.encode(), "more_body": more})

        async def tell() -> str:
            """Send events until there are no more, and give the last word."""
            try:
                async with contextlib.aclosing(follow(self._job)) as updates:
                    async for job in updates:
                        text = self._event(job) if job else ": heartbeat\n\n"
                        if job and job.status.final:
                            return text
                        await write(text, STALL_SECONDS)
            except TimeoutError:
                error = JobError("connection_stalled", "events were not read; connect again")
                return _frame("error", {"error": error.as_json()})
            return ": the server is stopping, and has kept the job\n\n"

        try:
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            last_word = await while_connected(Request(scope, receive), tell())
        except JobError:
            return
        finally:
            self._on_leaving()
        with contextlib.suppress(TimeoutError):
            await write(last_word, LAST_WORD_SECONDS, more=False)

    def _event(self, job: Job) -> str:
        if job.status is Status.QUEUED:
            data = {"position": job.position, "estimated_wait": job.estimated_wait}
            return _frame("queued", {"id": job.id, **data})
        if job.status is Status.RUNNING:
            return _frame("progress", {"id": job.id, "step": job.step, "steps": job.steps})
        return _frame(job.status, job.as_json(self._base_url, self._inline))


def _frame(event: str, data: dict[str, Any]) -> str:
    return f"event: {event}\ndata: {json.dumps(data)}\n\n"
