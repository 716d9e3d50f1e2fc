"""The scheduler's records of jobs and samples, and the rules that follow from their failures."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from dispatch import messages as m
from dispatch.messages import Stage
from dispatch.scheduling.queues import SECONDS_PER_DOUBLING
from dispatch.scheduling.slots import ALONE

DEATHS_BEFORE_ISOLATION = 2
MAX_KILLS = 3
"""A sample fails once it has been alone on this many dying workers, without getting further."""
MAX_RESTARTS = 8
"""A sample fails once it has lost its tensors this often, as when two nodes cannot connect."""

DISPLACING_DOUBLINGS = 1
"""In `Order.SHORTEST`, a job displaces one whose remaining work is this many doublings larger."""

SAVING_SHARE = 0.01
"""The share of a denoiser's time that may go into saving cursors."""
SAVE_SECONDS = 0.004
"""The processor time that one small cursor costs both processes together. Ray takes most of it."""
SAVE_BYTES_PER_SECOND = 500e6


@dataclass
class FailureHistory:
    """What has gone wrong for one sample in one stage.

    `deaths` counts the workers that died while they held it, and `kills` those that held nothing
    else. `crowded_out` says that it ran out of memory beside other work.
    """

    deaths: int = 0
    kills: int = 0
    memory_kills: int = 0
    died_at_step: int = 0
    """The furthest step that the sample had reached when a worker died."""
    crowded_out: bool = False


@dataclass(eq=False)
class ScheduledJob:
    submitted: m.Submitted
    time: float
    serial: int
    started: bool = False
    ended: bool = False
    items: list["WorkItem"] = field(default_factory=list)
    failure_histories: defaultdict[tuple[Stage, int], FailureHistory] = field(
        default_factory=lambda: defaultdict(FailureHistory)
    )
    restarts: Counter[int] = field(default_factory=Counter)

    def work_in(self, stage: Stage) -> float:
        """Return the work of one hand-out, in a unit that is valid only within this stage."""
        if stage is Stage.DENOISER:
            return self.submitted.work / self.submitted.samples
        return 1 if stage is Stage.ENCODER else self.submitted.pixels or 1


@dataclass(eq=False)
class WorkItem:
    """Samples of one job, waiting for a stage or running in it."""

    job: ScheduledJob
    samples: tuple[int, ...]
    stage: Stage
    tokens: int | None = None
    rescued: bool = False
    """A worker failed or was drained while it held this item, which now goes before newer work."""
    share_left: float = 1.0
    step: int = 0
    cursor_bytes: int = 0
    previews: int = 0
    """How many previews have become due."""

    # The remaining fields describe the attempt that is running.
    hand_out: m.HandOut | None = None
    effective_priority: float = 0
    """The priority that a waiting item must exceed to displace this one."""
    had_company: bool = False
    saved_at: float | None = None
    """When the attempt began or last saved a cursor. It is None while a cursor is being fetched."""

    @property
    def priority(self) -> int:
        return self.job.submitted.priority

    @property
    def adapters(self) -> str | None:
        return None if self.stage is Stage.DECODER else self.job.submitted.adapters

    @property
    def failures(self) -> FailureHistory:
        return self.job.failure_histories[self.stage, self.samples[0]]

    @property
    def isolated(self) -> bool:
        return self.failures.crowded_out or self.failures.deaths >= DEATHS_BEFORE_ISOLATION

    @property
    def size(self) -> int | None:
        return ALONE if self.isolated else self.tokens

    @property
    def work(self) -> float:
        """The work that remains in this stage."""
        return self.job.work_in(self.stage) * self.share_left

    def batches_with(self, other: "WorkItem") -> bool:
        same_size = self.job.submitted.pixels == other.job.submitted.pixels
        return same_size and self.tokens in (None, other.tokens)

    def claim(self, priority: int) -> float:
        """Return the priority with which this item displaces others.

        An isolated sample displaces samples of equal priority, because waiting for them to end
        would leave slots idle.
        """
        return priority + 0.5 * self.isolated

    def shortness(self, running_at: float | None = None) -> float:
        """Return what `Order.SHORTEST` adds to a claim, which is always less than isolation adds.

        A running sample counts as shorter the older it is, so that it is not displaced for ever.
        """
        doublings = math.log2(max(self.job.submitted.work * self.share_left, 1))
        if running_at is not None:
            age = (running_at - self.job.time) / SECONDS_PER_DOUBLING
            doublings -= DISPLACING_DOUBLINGS + age
        return 0.25 / (1 + max(round(doublings), 0))

    def may_fit_next_time(self, shared_gpu: bool) -> bool:
        """Say whether an attempt that ran out of memory deserves a retry on a worker by itself."""
        return self.had_company or (shared_gpu and not self.failures.crowded_out)

    def save_is_due(self, batch: int, now: float) -> bool:
        """Say whether to save a cursor.

        The worker's `batch` samples split `SAVING_SHARE` evenly.
        """
        cost = SAVE_SECONDS + self.cursor_bytes / SAVE_BYTES_PER_SECOND
        return self.saved_at is not None and now - self.saved_at >= batch * cost / SAVING_SHARE

    def note_cursor(self, saved: m.Saved, now: float) -> None:
        self.saved_at, self.cursor_bytes = now, saved.size
        if saved.step > self.failures.died_at_step:
            # The sample has passed the step where its worker died, so it was not the cause.
            self.failures.kills = 0

    def note_death(self, cause: m.Cause) -> None:
        if cause is m.Cause.STUCK:
            # If this counted, another tenant could make the sample fail by cancelling large jobs.
            return
        self.failures.deaths += 1
        self.failures.kills += not self.had_company
        self.failures.memory_kills += cause is m.Cause.OUT_OF_MEMORY and not self.had_company
        self.failures.died_at_step = max(self.failures.died_at_step, self.step)
