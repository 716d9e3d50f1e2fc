"""Reading jobs. The store has them all, but only the ledger knows how far a live one has come."""

from typing import Any

from dispatch.messages import JobId
from engine.errors import invalid
from engine.job_service.live_job import LiveJob
from engine.job_service.service import Ledger
from engine.jobs import Job, Status
from engine.requests.request import JOB_ID
from engine.store import Row


def present(found: LiveJob | Row) -> Job:
    return found.snapshot() if isinstance(found, LiveJob) else found.job


async def page(
    ledger: Ledger[Any],
    tenant: str,
    after: str | None,
    status: Status | None,
    limit: int,
    output_format: str | None = None,
    oldest_first: bool = False,
) -> tuple[list[LiveJob | Row], bool]:
    """A tenant's jobs that follow `after`, newest first, and whether there are more."""
    start = await _serial_of(ledger, JobId(tenant, after)) if after else None
    started = (ledger.live.get(job) for job in ledger.admission.forecast.running)
    running = [job.serial for job in started if job and job.serial and job.status is Status.RUNNING]
    rows = await ledger.store.page(
        tenant, start, status, running, limit + 1, output_format, oldest_first
    )
    pairs = ((row, ledger.live.get(row.entry.id)) for row in rows[:limit])
    found = [job if job and job.serial == row.serial else row for row, job in pairs]
    return found, len(rows) > limit


async def _serial_of(ledger: Ledger[Any], job: JobId) -> int:
    row = await ledger.store.get(job) if JOB_ID.fullmatch(job.name) else None
    if serial := row.serial if row else ledger.deleted.get(job):
        return serial
    raise invalid("after", "there is no job with this id")
