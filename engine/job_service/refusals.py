"""Why a job was refused or given up, in words for the user."""

from dispatch.admission.admission import Admission, Expiry, Refusal, Tenant
from dispatch.messages import Cause, WorkerLost
from dispatch.scheduling.work_items import MAX_KILLS, MAX_RESTARTS
from engine.errors import JobError


def explain(refusal: Refusal, tenant: Tenant, admission: Admission) -> JobError:
    match refusal:
        case Refusal.CLOSED:
            return closed()
        case Refusal.PRIORITY:
            message = f"priority: must be at most {tenant.max_priority} for this key"
            return JobError("forbidden", message, "priority")
        case Refusal.DUPLICATE:
            return duplicate()
        case Refusal.CANCELLED:
            return JobError("cancelled", "request_id: this id was already cancelled", "request_id")
        case Refusal.QUOTA:
            message = f"this key may have at most {tenant.max_queued} jobs waiting"
        case Refusal.FULL:
            message = f"the queue is full, with {admission.max_queue} jobs waiting"
    return JobError("queue_full", message, retry_after=admission.retry_after)


def closed() -> JobError:
    return JobError("unavailable", "the server is starting or stopping")


def model_gone(name: str) -> JobError:
    return JobError("model_not_found", f"model: {name!r} is not served any more", "model")


def duplicate() -> JobError:
    return JobError("duplicate_request", "request_id: a job with this id exists", "request_id")


def expired(expiry: Expiry) -> JobError:
    if expiry is Expiry.LEASE:
        return JobError("lease_expired", "the job's lease was not renewed while it waited")
    return JobError("queue_expired", "the job waited too long for its first step (--max-wait)")


def given_up(loss: WorkerLost | None) -> JobError:
    """`loss` is the last worker that the job killed, or None if it kept losing its tensors."""
    if loss is None:
        problem = f"the job started again {MAX_RESTARTS} times, and each time lost its tensors"
        return JobError("generation_failed", f"{problem}; can the nodes reach one another?")
    code = "out_of_memory" if loss.cause is Cause.OUT_OF_MEMORY else "generation_failed"
    return JobError(
        code, f"{MAX_KILLS} workers were lost while running only this job; last, {loss}"
    )
