"""Converting a finished job to a `Result` message, and back."""

import io
import time
from collections.abc import Mapping

from engine.broker.transport.messages import OutputInfo, Problem, Result
from engine.errors import JobError
from engine.jobs import Job, Output, Status, new_file_name
from engine.store import Entry
from stages.media.files import LocalFile


def of(ticket: str, job: Job) -> Result:
    same = {name: getattr(job, name) for name in ("step", "steps", "timings", "warnings")}
    return Result(
        **same,
        device_seconds=job.device_seconds,
        ticket=ticket,
        status=job.status.value,  # type: ignore[arg-type]
        taken_at=job.created_at,
        outputs=[OutputInfo(**vars(output), bytes=len(output.data)) for output in job.outputs],
        failovers=list(job.failovers),
        error=Problem.of(job.error),
        data=b"".join(output.data for output in job.outputs),
    )


def files_of(job: Job) -> dict[str, LocalFile]:
    return {str(place): o.spooled for place, o in enumerate(job.outputs) if o.spooled}


def refusal(ticket: str, error: JobError) -> Result:
    return Result(ticket=ticket, status="failed", taken_at=time.time(), error=Problem.of(error))


def as_job(result: Result, entry: Entry, files: Mapping[str, LocalFile] = {}) -> Job:
    """Build the finished job. The time that it waited at the broker is added to its timings."""
    data, timings = io.BytesIO(result.data), dict(result.timings)
    for name in ("queue", "total"):
        timings[name] = timings.get(name, 0) + max(result.taken_at - entry.created_at, 0)
    return entry.as_job(
        Status(result.status),
        step=result.step,
        steps=result.steps,
        outputs=tuple(
            _output(info, data.read(info.bytes), files.get(str(place)))
            for place, info in enumerate(result.outputs)
        ),
        timings=timings,
        device_seconds=result.device_seconds,
        warnings=tuple(result.warnings),
        failovers=tuple(result.failovers),
        error=result.error and result.error.as_error(),
    )


def _output(info: OutputInfo, data: bytes, spooled: LocalFile | None) -> Output:
    workers, file = tuple(info.workers), new_file_name(info.content_type)
    form = info.width, info.height, info.content_type
    more = info.model_dump(include={"parallel", "duration", "frames", "flagged"})
    return Output(info.seed, *form, workers, file, data, spooled=spooled, **more)
