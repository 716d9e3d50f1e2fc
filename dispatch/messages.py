"""What the scheduler is told (events) and what it answers (decisions)."""

from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

REPORT_SECONDS = 0.25
"""Fast steps are reported together, because a message costs milliseconds of processor time."""


class Stage(StrEnum):
    ENCODER = "encoder"
    DENOISER = "denoiser"
    DECODER = "decoder"


class PoolId(NamedTuple):
    stage: Stage
    name: str = ""


@dataclass(frozen=True)
class WorkerId:
    stage: Stage
    index: int
    pool_name: str = ""

    @property
    def pool(self) -> PoolId:
        return PoolId(self.stage, self.pool_name)

    def __str__(self) -> str:
        return f"{self.stage}-{self.index}"


class JobId(NamedTuple):
    """Tenants choose their job names freely, so only the tenant and the name identify a job."""

    tenant: str
    name: str


class Cause(StrEnum):
    """Why a worker's process is given up. Each value follows the worker's name in a sentence."""

    DIED = "died"
    OUT_OF_MEMORY = "was killed for lack of memory"
    POISONED = "can no longer use its device"
    SILENT = "stopped answering"
    STALLED = "stopped making progress"
    FAILED_TO_START = "could not start"
    DRAINED = "was drained"
    STUCK = "was stuck in the work of a cancelled job"


# Events


@dataclass(frozen=True)
class Submitted:
    job: JobId
    samples: int = 1
    priority: int = 0
    work: float = 1
    """The job's total work, in any unit that is the same for all jobs."""
    pixels: int = 0
    """The pixels of one sample. A size that is new to a pool is allowed longer steps."""
    adapters: str | None = None
    """A worker that has these loaded is preferred."""
    previews: int = 0
    model: str = ""
    since: float | None = None
    """A later phase of a job has the time at which the job came, and so keeps its place."""


@dataclass(frozen=True)
class Cancelled:
    job: JobId


@dataclass(frozen=True)
class WorkerStarted:
    """A worker's process was requested. It is watched from now on, and gets work once ready."""

    worker: WorkerId


@dataclass(frozen=True)
class WorkerReady:
    worker: WorkerId
    slots: int = 1
    batch_tokens: int | None = None
    """How many tokens are worth running at once. With None, only `slots` limits the worker."""
    can_pause: bool = False
    degrees: tuple[int, int] = (1, 1)
    """The fewest and the most workers that may share one of its passes."""
    node: str = ""
    """Only the workers of one machine share a pass."""


@dataclass(frozen=True)
class WorkerLost:
    worker: WorkerId
    cause: Cause = Cause.DIED
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.worker} {self.cause}{self.detail and ': '}{self.detail}"


@dataclass(frozen=True)
class Drain:
    """The worker must hand its samples back, and is then retired."""

    worker: WorkerId


@dataclass(frozen=True)
class Tick:
    """The engine sends this at each ping interval, which is `health.PING_SECONDS` by default."""


@dataclass(frozen=True)
class Heartbeat:
    """A worker's answer to a `Ping`."""

    worker: WorkerId
    progress: int = 0
    """This count grows whenever the model gets a little further, also within a step."""
    busy: bool = False
    """Whether `progress` should be growing. It does not grow while the model loads or compiles."""
    slowest_step: float = 0.0
    batch_tokens: int | None = None
    """This means the same as in `WorkerReady`. It drops after a batch has run out of memory."""
    adapters: frozenset[str] = frozenset()
    """The adapters that the worker has loaded."""


@dataclass(frozen=True)
class Previewed:
    """A `Preview` has ended, with or without a picture."""

    worker: WorkerId


@dataclass(frozen=True)
class Metered:
    """How long a worker has computed so far. It is for the bill, and not for the scheduler."""

    busy_seconds: float
    spent: tuple[tuple[int, float], ...] = ()
    """Each pair holds an attempt, and all the seconds that have gone to it."""


@dataclass(frozen=True)
class Shared:
    """A worker made some passes during a loan, at one degree."""

    worker: WorkerId
    size: int
    """This is the `Lend`'s own."""
    degree: int
    passes: int
    """So many of them were typical. The next two fields are their totals."""
    seconds: float
    alone: float
    """They would have taken this long without peers."""
    helpers: tuple[WorkerId, ...] = ()
    """These peers computed. A pass that cannot be divided among all of them has fewer."""
    elapsed: float = 0.0
    """This is how long the helpers were at work."""


@dataclass(frozen=True)
class TeamFailed:
    """A peer died, froze or raised. The leader has made that pass alone, and dropped its loan."""

    worker: WorkerId
    reason: str


@dataclass(frozen=True)
class Stepped:
    """A denoiser took a step of the sample."""

    attempt: int
    tokens: int
    step: int
    steps: int


@dataclass(frozen=True)
class Saved:
    """The denoiser answered a `Save` with a cursor of `size` bytes, and keeps running."""

    attempt: int
    step: int
    size: int


@dataclass(frozen=True)
class Finished:
    attempt: int
    tokens: int | None = None
    """The size of the sample's denoiser call, which the encoder is the first to see."""


@dataclass(frozen=True)
class Paused:
    """After a `Pause`, the denoiser handed the sample back with a cursor."""

    attempt: int


@dataclass(frozen=True)
class Failed:
    """The attempt raised, or stopped after an `Abort`."""

    attempt: int


@dataclass(frozen=True)
class OutOfMemory:
    attempt: int
    shared: bool = False
    """Another process was using the GPU, and may have been at its peak."""


@dataclass(frozen=True)
class TensorsLost:
    """The attempt's input or its result can no longer be fetched."""

    attempt: int


Outcome = Finished | Paused | Failed | OutOfMemory | TensorsLost
WorkerEvent = WorkerStarted | WorkerReady | WorkerLost | Drain | Heartbeat | Previewed
Report = Stepped | Shared | TeamFailed | Metered
"""A worker sends these by itself."""
Event = Submitted | Cancelled | Tick | WorkerEvent | Stepped | Shared | TeamFailed | Saved | Outcome


# Decisions


@dataclass(frozen=True)
class HandOut:
    """Run `samples` of a job on a worker: all of them on an encoder, and one anywhere else.

    Attempt numbers are never used twice, so a late answer cannot be taken for another's.
    """

    attempt: int
    worker: WorkerId
    job: JobId
    samples: tuple[int, ...]
    memory_kills: int = 0
    """How many workers of this stage were killed for lack of memory while they ran only this."""
    pass_order: tuple[float, ...] = ()
    """On one worker, the lowest value gets most of the forward passes. Equal ones take turns."""


@dataclass(frozen=True)
class Accept:
    """The result of this hand-out counts. Any result that is not accepted is to be dropped."""

    hand_out: HandOut


@dataclass(frozen=True)
class Abort:
    """Stop this hand-out. Its slot stays taken until the worker answers."""

    hand_out: HandOut


@dataclass(frozen=True)
class Pause:
    """Ask the worker to hand this sample back at the next step, to continue later or elsewhere."""

    hand_out: HandOut


@dataclass(frozen=True)
class Save:
    """Ask for this sample's cursor, without stopping it."""

    hand_out: HandOut


@dataclass(frozen=True)
class Keep:
    """The cursor of a `Saved` counts: the sample's next attempt continues from it."""

    hand_out: HandOut


@dataclass(frozen=True)
class Supersede:
    """Nothing more from this hand-out counts. Its samples will be handed out again."""

    hand_out: HandOut
    reason: str
    from_seed: bool = False
    """Whether the results and cursors that were accepted for these samples are dropped too."""


@dataclass(frozen=True)
class Preview:
    """Ask an idle decoder to draw this sample as it is now. This takes none of its slots."""

    hand_out: HandOut
    decoder: WorkerId
    attempt: int


@dataclass(frozen=True)
class Lend:
    """From its next pass on, the worker may share its passes with these peers, and no others."""

    worker: WorkerId
    peers: tuple[WorkerId, ...] = ()
    size: int | None = None
    """The class of size under which the scheduler files what the worker measures."""
    insists: bool = False
    """The peers are to be used from the first pass, whether that gains anything or not."""


@dataclass(frozen=True)
class Ping:
    worker: WorkerId


@dataclass(frozen=True)
class Suspect:
    """The worker missed a ping, and gets no new work until it is heard from."""

    worker: WorkerId


@dataclass(frozen=True)
class Retire:
    """End the worker's process, and wait `delay` seconds before starting another in its place."""

    loss: WorkerLost
    delay: float


@dataclass(frozen=True)
class Serving:
    """Says whether each of a model's pools has a worker that takes work. It is sent on a change."""

    serving: bool
    model: str = ""


@dataclass(frozen=True)
class Start:
    """The job took its first step, and so has left the queue."""

    job: JobId


class Ending(StrEnum):
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"
    KEPT_KILLING_WORKERS = "kept_killing_workers"
    KEPT_LOSING_TENSORS = "kept_losing_tensors"


@dataclass(frozen=True)
class End:
    """The job has ended. The scheduler says this exactly once for every job."""

    job: JobId
    ending: Ending
    loss: WorkerLost | None = None
    """The last worker that the job killed, if that is why it ended."""


SampleDecision = HandOut | Accept | Abort | Pause | Save | Keep | Supersede | Preview
Decision = SampleDecision | Lend | Start | End | Ping | Suspect | Retire | Serving
