"""Reading jobs. The store has them all, but only the ledger knows how far a live one has come."""

from typing import Any

from dispatch.messages import JobId
from engine.errors import invalid
from engine.jobs import Job, Status
from engine.ledger import Ledger
from engine.live_job import LiveJob
from engine.request import JOB_ID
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
    last = (
        await ledger.store.get(JobId(tenant, str(after))) if JOB_ID.fullmatch(after or "") else None
    )
    if after and last is None:
        raise invalid("after", "there is no job with this id")
    start = last.serial if last else None
    live = {job.serial: job for job in ledger.live.values() if job.serial}
    running = [serial for serial, job in live.items() if job.status is Status.RUNNING]
    rows = await ledger.store.page(
        tenant, start, status, running, limit + 1, output_format, oldest_first
    )
    return [live.get(row.serial, row) for row in rows[:limit]], len(rows) > limit
