"""A job as a front end knows it, whichever front end accepted it."""

import asyncio
import math
import time
from collections.abc import Iterable

from dispatch.admission.admission import Admission
from engine.broker.transport.messages import PreviewMessage, TicketProgress
from engine.job_service.live_job import LiveJob
from engine.jobs import Job, Status
from engine.store import Entry
from stages.media.rendering import Media


def ticket_of(store: str, serial: int, entry: Entry) -> str:
    """With the time, as a database that was restored gives out its serials again."""
    return f"{store}.{serial}.{int(entry.created_at * 1000)}"


def serial_in(store: str, ticket: str) -> int | None:
    """None unless the job is this store's."""
    owner, serial, *_ = *ticket.split("."), ""
    return int(serial) if owner == store and serial.isdecimal() and len(serial) < 19 else None


class RemoteJob(LiveJob):
    def __init__(
        self, entry: Entry, admission: Admission, warnings: Iterable[str] = (), own: bool = False
    ) -> None:
        super().__init__(entry, admission, warnings)
        self.own = own
        """This process accepted it, and has its pictures."""
        self.ticket = ""
        self.sent = False
        self.send_at = math.inf
        self.by_engine = False
        self.in_store = False
        """Another front end has ended it, and the store has the true outcome."""
        self.gone = asyncio.Event()
        self._admitted -= max(time.time() - entry.created_at, 0)

    @property
    def awaited(self) -> bool:
        return self.own and not self.entry.detached

    def hear(self, progress: TicketProgress) -> None:
        if progress.running and not self.outcome:
            if self.status is Status.QUEUED:
                self._until_denoiser = time.monotonic() - self._admitted
                self.start()
            if progress.steps and progress.step > self.samples[0].furthest:
                for index in range(len(self.samples)):
                    self.advance(index, progress.step, progress.steps)

    def see(self, preview: PreviewMessage) -> None:
        if preview.sample < len(self.samples):
            picture = Media(preview.data, preview.content_type, preview.width, preview.height)
            self.show(preview.sample, preview.step, preview.steps, picture)

    def end_as(self, outcome: Job) -> None:
        if not self.outcome:
            self.end(Status.CANCELLED)
            self.outcome, self.by_engine = outcome, True

    def end_as_stored(self) -> None:
        if not self.outcome:
            self.end(Status.CANCELLED)
            self.in_store = True
