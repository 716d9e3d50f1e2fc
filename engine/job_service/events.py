"""Following a job.

Nothing is buffered for a listener. It only remembers what it was last told, and catches up from
the job's state, so one that is slow costs no memory and holds nobody up.
"""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator
from dataclasses import replace

from engine.job_service.live_job import LiveJob, SamplePreview
from engine.jobs import Job, Status

HEARTBEAT_SECONDS = 2.0
POSITION_SECONDS = 0.5
"""Every start moves every waiting job, so positions are looked up at this pace instead."""
FEW_LISTENERS = 8
"""While a job has at most this many listeners, each is told of every step."""
EVENTS_PER_SECOND = 150
"""More listeners share this rate, and get only the latest step. Each still gets every heartbeat."""


async def follow(live: LiveJob | Job) -> AsyncGenerator[Job | SamplePreview | None]:
    """Yield the job now, and then at each new position, each step, each preview and its end.

    None is a heartbeat. The stream stops early if the job is kept for the server's next start.
    """
    if isinstance(live, Job):
        yield live
        return
    live.listeners += 1
    try:
        async with contextlib.aclosing(_updates(live)) as updates:
            async for update in updates:
                yield update
    finally:
        live.listeners -= 1


async def _updates(live: LiveJob) -> AsyncGenerator[Job | SamplePreview | None]:
    told: Job | None = None
    shown: dict[int, int] = {}
    heartbeat_at = time.monotonic() + HEARTBEAT_SECONDS
    while True:
        changed, job = live.changes.next, live.snapshot()
        crowded = live.listeners > FEW_LISTENERS
        if told is None:
            yield job
        elif job.status is Status.QUEUED:
            if job.position not in (told.position, None):
                yield job
        else:
            for step in range(told.step + 1, job.step + 1)[-1 if crowded else 0 :]:
                heartbeat_at = time.monotonic() + HEARTBEAT_SECONDS if crowded else heartbeat_at
                yield replace(job, status=Status.RUNNING, step=step)
        for preview in filter(None, list(live.previews)):
            if shown.get(preview.sample) != preview.index and (told or not job.status.final):
                shown[preview.sample] = preview.index
                yield preview
        if told and job.status.final:
            yield job
        if job.status.final or (live.shelved and not changed.is_set()):
            return
        if told is None or job.status is not Status.QUEUED or job.position:
            told = job

        if time.monotonic() >= heartbeat_at:
            heartbeat_at = time.monotonic() + HEARTBEAT_SECONDS
            yield None
        if crowded and not live.outcome:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(
                    min(live.listeners / EVENTS_PER_SECOND, HEARTBEAT_SECONDS)
                ):
                    await live.ended.wait()
        patience = heartbeat_at - time.monotonic()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(
                min(patience, POSITION_SECONDS) if job.position else patience
            ):
                await changed.wait()
