"""What the scheduler is told (events) and what it answers (decisions)."""

from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple


class Stage(StrEnum):
    ENCODER = "encoder"
    DENOISER = "denoiser"
    DECODER = "decoder"


@dataclass(frozen=True)
class WorkerId:
    stage: Stage
    index: int

    def __str__(self) -> str:
        return f"{self.stage}-{self.index}"


class JobId(NamedTuple):
    """Tenants choose their names freely, so a name alone says nothing."""

    tenant: str
    name: str


# Events


@dataclass(frozen=True)
class Submitted:
    job: JobId
    samples: int = 1
    priority: int = 0
    work: float = 1
    """In any unit that is the same for all jobs."""


@dataclass(frozen=True)
class Cancelled:
    job: JobId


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


@dataclass(frozen=True)
class Stepped:
    """A denoiser took a step of the sample."""

    attempt: int
    tokens: int
    step: int
    steps: int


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


Event = Submitted | Cancelled | WorkerReady | WorkerLost | Stepped | Finished | Paused | Failed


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
    """Have this sample handed back at the next step, to make room for a higher priority."""

    hand_out: HandOut


@dataclass(frozen=True)
class Start:
    """The job took its first step, and so has left the queue."""

    job: JobId


class Ending(StrEnum):
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"
    KEPT_KILLING_WORKERS = "kept_killing_workers"


@dataclass(frozen=True)
class End:
    """Given exactly once for every job."""

    job: JobId
    ending: Ending


Decision = HandOut | Accept | Abort | Pause | Start | End
