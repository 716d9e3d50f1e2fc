"""A job's end as a message, and back."""

import io
import time

from engine.broker.transport.messages import OutputInfo, Problem, Result
from engine.errors import JobError
from engine.jobs import Job, Output, Status, new_file_name
from engine.store import Entry


def of(ticket: str, job: Job) -> Result:
    outputs = [
        OutputInfo(
            seed=output.seed,
            width=output.width,
            height=output.height,
            content_type=output.content_type,
            workers=list(output.workers),
            bytes=len(output.data),
        )
        for output in job.outputs
    ]
    return Result(
        ticket=ticket,
        status=job.status.value,  # type: ignore[arg-type]
        taken_at=job.created_at,
        step=job.step,
        steps=job.steps,
        outputs=outputs,
        timings=dict(job.timings),
        warnings=list(job.warnings),
        failovers=list(job.failovers),
        error=Problem.of(job.error),
        data=b"".join(output.data for output in job.outputs),
    )


def refusal(ticket: str, error: JobError) -> Result:
    return Result(ticket=ticket, status="failed", taken_at=time.time(), error=Problem.of(error))


def as_job(result: Result, entry: Entry) -> Job:
    data, timings = io.BytesIO(result.data), dict(result.timings)
    for name in ("queue", "total"):
        timings[name] = timings.get(name, 0) + max(result.taken_at - entry.created_at, 0)
    outputs = tuple(
        Output(
            made.seed,
            made.width,
            made.height,
            made.content_type,
            tuple(made.workers),
            new_file_name(made.content_type),
            data.read(made.bytes),
        )
        for made in result.outputs
    )
    return entry.as_job(
        Status(result.status),
        step=result.step,
        steps=result.steps,
        outputs=outputs,
        timings=timings,
        warnings=tuple(result.warnings),
        failovers=tuple(result.failovers),
        error=result.error and result.error.as_error(),
    )
