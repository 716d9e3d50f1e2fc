"""AUTOMATIC1111 has one user, with one chosen model and one job. Here each tenant has its own."""

import math
import time
from dataclasses import dataclass, field
from typing import Any

from engine.job_service.live_job import LiveJob
from engine.jobs import Status

HANG_UP_SECONDS = 2
"""SillyTavern both hangs up and interrupts. An interrupt so soon after is for the same job."""


@dataclass
class WebUiSession:
    """It is in this process's memory, and belongs to the event loop."""

    options: dict[str, Any] = field(default_factory=dict)
    jobs: list[LiveJob] = field(default_factory=list)
    """Clients are waiting for these. The oldest comes first."""
    hung_up_at: float = -math.inf

    @property
    def current(self) -> LiveJob | None:
        unfinished = [job for job in self.jobs if not job.outcome]
        running = (job for job in unfinished if job.status is Status.RUNNING)
        return next(running, next(iter(unfinished), None))

    def to_interrupt(self) -> LiveJob | None:
        since, self.hung_up_at = time.monotonic() - self.hung_up_at, -math.inf
        return self.current if since > HANG_UP_SECONDS else None

    def progress(self) -> dict[str, Any]:
        live = self.current
        job = live.snapshot() if live else None
        step, steps = (job.step, job.steps or 0) if job else (0, 0)
        # A job that has not begun must not look like none.
        share = min(max(step / (steps or 1), 0.01), 1) if job else 0.0
        seconds = job.timings["total"] - job.timings["queue"] if job and step else 0
        return {
            "progress": share,
            "eta_relative": seconds * (1 - share) / share if seconds else 0.0,
            "state": {
                "skipped": False,
                "interrupted": False,
                "job": job.id if job else "",
                "job_count": sum(not other.outcome for other in self.jobs),
                "job_timestamp": time.strftime("%Y%m%d%H%M%S", time.gmtime(job.created_at))
                if job
                else "0",
                "job_no": 0,
                "sampling_step": step,
                "sampling_steps": steps,
            },
            "current_image": None,
            "textinfo": None,
        }
