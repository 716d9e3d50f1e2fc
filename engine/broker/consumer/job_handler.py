"""Running one job that came from the broker, and passing on its previews."""

import asyncio
import time
import zlib
from collections.abc import Callable
from dataclasses import asdict

from dispatch.cluster.prefetch import HeldJob
from dispatch.messages import JobId
from engine.broker.consumer.lora_cache import LoraCache
from engine.broker.transport import results
from engine.broker.transport.connection import Connection
from engine.broker.transport.messages import PreviewMessage, Result, Submission, TicketProgress
from engine.broker.transport.session import PART_BYTES
from engine.core import EngineCore
from engine.errors import JobError
from engine.job_service.live_job import LiveJob, SamplePreview
from engine.jobs import Status
from engine.requests.reader import Uploaded
from engine.requests.request import Request
from stages.media.files import LocalFile

LORA_SECONDS = 5
"""A job whose LoRA takes longer to arrive goes back, for an engine that may have it already."""


class JobHandler:
    """Runs one job from the broker on this engine, and owns its progress.

    It runs on the engine's event loop.
    """

    def __init__(
        self,
        submission: Submission,
        uploaded: Uploaded,
        model: str,
        core: EngineCore,
        connection: Connection,
        loras: LoraCache,
    ) -> None:
        self.progress = TicketProgress()
        self.held_job = HeldJob(1)
        self.files: dict[str, LocalFile] = {}
        """These go with its result."""
        self._submission, self._uploaded, self._model = submission, uploaded, model
        self._core, self._connection, self._loras = core, connection, loras
        self._job: LiveJob | None = None
        self._cancelled = False

    def cancel(self) -> None:
        self._cancelled = True
        if self._job:
            self._core.live.end(self._job, Status.CANCELLED)

    async def run(self, on_change: Callable[[], None]) -> Result | None:
        """Give the job's result, or None if this engine cannot run it now and another should."""
        ticket = self._submission.ticket
        try:
            if self._cancelled:
                return Result(ticket=ticket, status="cancelled", taken_at=time.time())
            job = self._job = await self._start()
            if self._cancelled:
                self.cancel()
            await self._watch(job, on_change)
        except JobError as error:
            return None if error.code == "unavailable" else results.refusal(ticket, error)
        finally:
            self.held_job = HeldJob(0)
        assert job.outcome
        self.files = results.files_of(job.outcome)
        unavailable = job.outcome.error and job.outcome.error.code == "unavailable"
        return None if unavailable else results.of(ticket, job.outcome)

    async def _start(self) -> LiveJob:
        submission = self._submission
        if not (model := self._core.catalog.get(self._model)):
            raise JobError("unavailable", "the model has gone")
        catalog = self._core.catalog
        if submission.defaults:
            request = catalog.parse(submission.request, model.config.default)
        else:
            request = Request.parse(submission.request, {})
        if not all(catalog.get(phase.get("model") or model.name) for phase in request.then or ()):
            # The job may come straight back, until an engine that has all its models is free.
            await asyncio.sleep(1)
            raise JobError("unavailable", "a later phase's model is on another engine")
        if request.seed is None:
            # The seed comes from the ticket, since a job that runs twice must give the same pixels.
            seed = zlib.crc32(submission.ticket.encode()) >> 1
            request = request.model_copy(update={"seed": seed})
        self.held_job = HeldJob(request.n)
        job_id = JobId(submission.tenant, submission.ticket)
        uploaded = dict(self._uploaded)
        for own in submission.own_loras:
            asked = submission.tenant, own, submission.reply_to, LORA_SECONDS
            uploaded[own.upload] = await self._loras.get(*asked)
        more = submission.warnings, uploaded, submission.takes_files, submission.own_loras
        return await self._core.runner.take(request.settled(), job_id, model, *more)

    async def _watch(self, job: LiveJob, on_change: Callable[[], None]) -> None:
        shown: set[tuple[int, int]] = set()
        began = None
        while True:
            changed, now = job.changes.next, job.snapshot()
            for preview in filter(None, job.previews):
                if (preview.sample, preview.index) not in shown:
                    shown.add((preview.sample, preview.index))
                    self._show(preview)
            if now.status.final:
                return
            if now.status is Status.RUNNING:
                began = began or time.monotonic()
                self.progress = TicketProgress(
                    running=True, step=now.step, steps=now.steps, device_seconds=now.device_seconds
                )
                seconds = time.monotonic() - began
                # The first report alone says nothing about the job's speed.
                step = now.step if seconds > 0.01 else 0
                self.held_job = HeldJob(len(job.previews), step, now.steps or 0, seconds)
            on_change()
            await changed.wait()

    def _show(self, preview: SamplePreview) -> None:
        if len(preview.media.data) < PART_BYTES - 1024:
            place = {"sample": preview.sample, "step": preview.step, "steps": preview.steps}
            fields = {"ticket": self._submission.ticket, **place, **asdict(preview.media)}
            self._connection.tell(PreviewMessage.model_validate(fields))
