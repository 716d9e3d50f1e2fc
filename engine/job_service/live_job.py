"""The jobs that are between their admission and their stored end."""

import asyncio
import contextlib
import math
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from dispatch.admission.admission import Admission, Tenant
from dispatch.messages import JobId, Submitted
from engine.errors import JobError
from engine.job_service import refusals
from engine.jobs import Job, Output, Status
from engine.requests.catalog import ListedModel
from engine.requests.intake import picture_bytes
from engine.requests.phases import Plan
from engine.requests.reader import Uploaded
from engine.runtime.execution import TIMINGS, Progress
from engine.store import Entry
from engine.tasks import Changes
from stages.media.rendering import Media
from stages.recipe import Lora


@dataclass(frozen=True)
class SamplePreview:
    sample: int
    index: int
    """It counts this sample's previews from 0."""
    step: int
    steps: int
    media: Media


class LiveJob:
    """Anyone on the event loop may read it and wait on it. Only `LiveJobs` changes it."""

    def __init__(
        self, entry: Entry, admission: Admission, warnings: Iterable[str], age: float
    ) -> None:
        self.entry, self.id = entry, entry.id
        self.serial: int | None = None
        """Its row in the store."""
        self.loras: tuple[Lora, ...] = ()
        self.models: Sequence[ListedModel] = ()
        """Once it is planned, it runs on these."""
        self.uploaded: Uploaded = {}
        """These are the files of a job that was restored from the store."""
        self.status = Status.QUEUED
        self.progress = Progress()
        self.previews: list[SamplePreview | None] = [None] * entry.request.get("n", 1)
        self.outcome: Job | None = None
        """It is settled when the job ends, but shown only once it is stored."""
        self.ended_elsewhere = False
        """Another front end has ended it, so the store has the true outcome."""
        self.shelved = False
        """The server is stopping, and the job will run after its next start."""
        self.changes, self.listeners = Changes(), 0
        self.ended, self.saving_tried, self.gone = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self._admission, self._warnings = admission, tuple(warnings)
        self._admitted = time.monotonic() - age

    def snapshot(self) -> Job:
        if self.outcome and self.status.final:
            return self.outcome
        now, progress = time.monotonic(), self.progress
        timings = {name: progress.timings.get(name, 0.0) for name in TIMINGS.values()}
        waited = (progress.denoising_since or now) - self._admitted - timings["encode"]
        position = self._admission.position(self.id)
        wait = position and self._admission.estimated_wait(self.id, position, now)
        asked = (
            None if "then" in self.entry.request else self.entry.request.get("num_inference_steps")
        )
        return self.entry.as_job(
            self.status,
            position=position,
            estimated_wait=None if wait is None else round(wait, 1),
            step=int(progress.step),
            steps=asked if progress.steps is None else progress.steps,
            timings=timings | {"queue": max(waited, 0), "total": now - self._admitted},
            warnings=tuple(dict.fromkeys((*self._warnings, *progress.warnings))),
            failovers=progress.failovers,
            device_seconds=progress.device_seconds,
        )


class LiveJobs(dict[JobId, LiveJob]):
    """Owns every live job's state, and its place in the queue. It runs on the event loop.

    It neither stores jobs nor runs them. Those who do wait for a job's events, such as `ended`.
    """

    def __init__(self, admission: Admission, max_upload_mb: int) -> None:
        self.admission = admission
        self.most_bytes = max_upload_mb * 2**20
        self._picture_bytes = 0
        """The size of the live jobs' pictures, and of those that are being checked."""
        self._timer: asyncio.TimerHandle | None = None

    @property
    def loras_in_use(self) -> set[str]:
        return {lora.digest for job in self.values() for lora in job.loras}

    def report(self) -> dict[str, Any]:
        """Give its part of `/status`."""
        queue = {"waiting": self.admission.waiting, "capacity": self.admission.max_queue}
        return {"queue": queue, "running": len(self.admission.running)}

    def require_accepting(self) -> None:
        if not self.admission.accepting:
            raise refusals.closed()

    def require_room(self, demand: Submitted, tenant: Tenant) -> None:
        if refusal := self.admission.refusal(demand, tenant, time.monotonic()):
            raise refusals.explain(refusal, tenant, self.admission)

    @contextlib.contextmanager
    def holding_pictures(self, size: int) -> Iterator[None]:
        held = self._picture_bytes
        if size and held and held + size > self.most_bytes:
            problem = f"unfinished jobs hold {held >> 20} MB of pictures (--max-upload-mb)"
            raise JobError("queue_full", problem, retry_after=self.admission.retry_after)
        self._picture_bytes += size
        try:
            yield
        finally:
            self._picture_bytes -= size

    def enter(self, entry: Entry, warnings: Iterable[str] = (), age: float = 0) -> LiveJob:
        job = self[entry.id] = LiveJob(entry, self.admission, warnings, age)
        self._picture_bytes += picture_bytes(entry.request)
        return job

    def admit(self, demand: Submitted, lease: float | None, plan: Plan | None = None) -> None:
        """Give a job that has entered its place in the queue, where it can expire."""
        if plan:
            self.note_planned(self[demand.job], plan)
        self.admission.admit(demand, lease, time.monotonic())
        self._set_timer()

    def set_serving(self, serving: bool, model: str) -> None:
        self.admission.set_serving(serving, time.monotonic(), model)
        self._set_timer()

    def note_planned(self, job: LiveJob, plan: Plan) -> None:
        job.loras, job.models = plan.loras, plan.models
        job.changes.announce()

    def note_stored(self, job: LiveJob, serial: int | None) -> None:
        job.serial = serial

    def note_restored(self, job: LiveJob, serial: int, uploaded: Uploaded) -> None:
        job.serial, job.uploaded = serial, uploaded

    def advance(self, job: LiveJob, progress: Progress) -> None:
        if job.outcome:
            return
        if progress.running and job.status is Status.QUEUED:
            job.status = Status.RUNNING
            self.admission.start(job.id, time.monotonic())
        if progress.step > job.progress.step:
            share = min(progress.step / (progress.steps or 1), 1)
            self.admission.forecast.advance(job.id, share, time.monotonic())
        job.progress = progress
        job.changes.announce()

    def show(self, job: LiveJob, sample: int, step: int, steps: int, media: Media) -> None:
        before = job.previews[sample]
        if not job.outcome and (before is None or step > before.step):
            index = before.index + 1 if before else 0
            job.previews[sample] = SamplePreview(sample, index, step, steps, media)
            job.changes.announce()

    def end(
        self,
        job: LiveJob,
        status: Status,
        error: JobError | None = None,
        outputs: Iterable[Output] = (),
    ) -> None:
        """Only the first end of a job counts."""
        if not job.outcome:
            self.admission.leave(job.id)
            self.settle(
                job, replace(job.snapshot(), status=status, error=error, outputs=(*outputs,))
            )

    def settle(self, job: LiveJob, outcome: Job, elsewhere: bool = False) -> None:
        """Set the outcome, even if the job has one."""
        self.admission.leave(job.id)
        job.outcome, job.ended_elsewhere = outcome, elsewhere
        job.ended.set()

    def publish(self, job: LiveJob, warning: str | None = None) -> None:
        """Show the job's end to its listeners."""
        assert job.outcome
        if warning and not job.status.final:
            job.outcome = replace(job.outcome, warnings=(*job.outcome.warnings, warning))
        job.status = job.outcome.status
        job.changes.announce()
        job.saving_tried.set()

    def forget(self, job: LiveJob) -> None:
        if self.get(job.id) is job:
            del self[job.id]
            self._picture_bytes -= picture_bytes(job.entry.request)
            self.admission.release(job.id)
            job.gone.set()

    async def shelve(self) -> None:
        """End a drain: ended jobs get their chance to be stored, and listeners are let go."""
        for job in list(self.values()):
            if job.outcome:
                await job.saving_tried.wait()
            job.shelved = True
            job.changes.announce()

    def _set_timer(self) -> None:
        when = self.admission.next_expiry
        if when < (self._timer.when() if self._timer else math.inf):
            if self._timer:
                self._timer.cancel()
            self._timer = asyncio.get_running_loop().call_at(when, self._expire)

    def _expire(self) -> None:
        self._timer = None
        for job_id, expiry in self.admission.expire(time.monotonic()):
            self.end(self[job_id], Status.FAILED, refusals.expired(expiry))
        self._set_timer()
