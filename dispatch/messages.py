"""What the scheduler is told (events) and what it answers (decisions)."""

from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

REPORT_SECONDS = 0.25
"""Fast steps are reported together, as a message takes milliseconds of processor time."""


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
    """Tenants choose their names freely, so a name alone says nothing."""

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
    """In any unit that is the same for all jobs."""
    pixels: int = 0
    """Of one sample. A size that is new to a pool is allowed longer steps."""
    adapters: str | None = None
    """A worker that has these loaded is preferred."""
    previews: int = 0
    model: str = ""


@dataclass(frozen=True)
class Cancelled:
    job: JobId


@dataclass(frozen=True)
class WorkerStarted:
    """A process was asked for. It is watched from now on, and gets work once it is ready."""

    worker: WorkerId


@dataclass(frozen=True)
class WorkerReady:
    worker: WorkerId
    slots: int = 1
    batch_tokens: int | None = None
    """How many tokens the worker gains from running at once. None leaves only `slots`."""
    can_pause: bool = False


@dataclass(frozen=True)
class WorkerLost:
    worker: WorkerId
    cause: Cause = Cause.DIED
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.worker} {self.cause}{self.detail and ': '}{self.detail}"


@dataclass(frozen=True)
class Drain:
    """The worker is to hand its samples back, and then be retired."""

    worker: WorkerId


@dataclass(frozen=True)
class Tick:
    """Due every `health.PING_SECONDS`."""


@dataclass(frozen=True)
class Heartbeat:
    """A worker's answer to a `Ping`."""

    worker: WorkerId
    progress: int = 0
    """Grows whenever the model gets a little further, also within a step."""
    busy: bool = False
    """Whether beats are to be expected. They are not while the model loads or compiles."""
    slowest_step: float = 0.0
    batch_tokens: int | None = None
    """As in `WorkerReady`, and less once a batch has run out of memory."""
    adapters: frozenset[str] = frozenset()
    """Those that it has loaded."""


@dataclass(frozen=True)
class Previewed:
    """A `Preview` is over, whether or not a picture came of it."""

    worker: WorkerId


@dataclass(frozen=True)
class Stepped:
    """A denoiser took a step of the sample."""

    attempt: int
    tokens: int
    step: int
    steps: int


@dataclass(frozen=True)
class Saved:
    """After a `Save`, the denoiser gave a cursor of `size` bytes, and carries on."""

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
    """What the attempt was to continue from, or what it made, can no longer be fetched."""

    attempt: int


Outcome = Finished | Paused | Failed | OutOfMemory | TensorsLost
WorkerEvent = WorkerStarted | WorkerReady | WorkerLost | Drain | Heartbeat | Previewed
Event = Submitted | Cancelled | Tick | WorkerEvent | Stepped | Saved | Outcome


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
    """How many workers of this stage were killed for lack of memory while they had only this."""
    pass_order: tuple[float, ...] = ()
    """On one worker, the lowest gets most of the forward passes, and equals take turns."""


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
    """Have this sample handed back at the next step, to continue later or elsewhere."""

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
    """Whether what was accepted for them so far is to be forgotten too."""


@dataclass(frozen=True)
class Preview:
    """Have an idle decoder draw this sample as it is now. It takes none of that one's slots."""

    hand_out: HandOut
    decoder: WorkerId
    attempt: int


@dataclass(frozen=True)
class Ping:
    worker: WorkerId


@dataclass(frozen=True)
class Suspect:
    """The worker missed a probe, and gets no new work until it is heard from."""

    worker: WorkerId


@dataclass(frozen=True)
class Retire:
    """End the worker's process, and wait `delay` seconds before starting another in its place."""

    loss: WorkerLost
    delay: float


@dataclass(frozen=True)
class Serving:
    """Given when this changes: whether each of a model's pools has a worker that takes work."""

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
    """Given exactly once for every job."""

    job: JobId
    ending: Ending
    loss: WorkerLost | None = None
    """The last worker that it killed."""


SampleDecision = HandOut | Accept | Abort | Pause | Save | Keep | Supersede | Preview
Decision = SampleDecision | Start | End | Ping | Suspect | Retire | Serving
