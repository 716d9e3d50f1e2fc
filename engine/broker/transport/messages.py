"""The broker's messages. A field can be added within a version, as readers ignore unknown ones."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator

from engine.broker.transport.description import Description
from engine.errors import HTTP_STATUS, JobError
from engine.jobs import Failover
from engine.models.commands import Command
from engine.requests.adapters import OwnLora
from engine.requests.catalog import State
from engine.telemetry.timeline import Span
from stages.media.rendering import CONTENT_TYPES

TICKET = r"^[A-Za-z0-9_.:-]{1,200}$"
Ticket = Annotated[str, Field(pattern=TICKET)]
"""A ticket is a job's name on the broker. Unlike a job's id, it is never used again."""
QueueName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]{1,255}$")]


class Message(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    type: ClassVar[str]
    data: bytes = Field(default=b"", exclude=True, repr=False)
    """These bytes follow the line of JSON."""


class Problem(BaseModel):
    code: str
    message: str
    param: str | None = None

    @field_validator("code")
    @classmethod
    def _known(cls, code: str) -> str:
        return code if code in HTTP_STATUS else "generation_failed"

    @classmethod
    def of(cls, error: JobError | None) -> "Problem | None":
        return cls(code=error.code, message=error.message, param=error.param) if error else None

    def as_error(self) -> JobError:
        return JobError(self.code, self.message, self.param)


class Form(BaseModel):
    width: int
    height: int
    content_type: str
    duration: float | None = None

    @field_validator("content_type")
    @classmethod
    def _served(cls, content_type: str) -> str:
        if content_type not in CONTENT_TYPES.values():
            raise ValueError(f"must be one of {', '.join(CONTENT_TYPES.values())}")
        return content_type


# Messages that go through durable queues


class Attachment(BaseModel):
    """A large file, which waits in parts in a queue of its own."""

    parcel: str = Field(pattern=r"^[0-9a-f]{32}$")
    parts: int = Field(ge=0)
    sha256: str


class WithFiles(Message):
    files: dict[str, Attachment] = {}


class Submission(WithFiles):
    """Its `files` are the uploads that the request names, by id."""

    type = "job"
    ticket: Ticket
    reply_to: QueueName
    request: dict[str, Any] = Field(repr=False)
    defaults: bool = True
    """Whether the engine's `--default`s fill in what the request leaves out."""
    tenant: str = ""
    warnings: list[str] = []
    takes_files: bool = False
    """Whether a large output may come back among the result's `files`."""
    own_loras: list[OwnLora] = []
    """An engine that lacks one of these sends a `Wanted` to `reply_to`."""


class Wanted(Message):
    type = "wanted"
    upload: str = Field(pattern=r"^[0-9a-f]{32}$")
    reply_to: QueueName


class Supplied(WithFiles):
    """The answer to a `Wanted`. Its `files` have the upload, unless that is gone."""

    type = "supplied"


class OutputInfo(Form):
    seed: int
    workers: list[str]
    bytes: int = Field(ge=0)
    parallel: int = Field(1, ge=1)
    frames: int | None = Field(None, ge=1)
    flagged: bool = False


class Result(WithFiles):
    """The end of a job. Its `data` holds the outputs, one after another.

    An output of no `bytes` is in `files` instead, under its place in the list.
    """

    type = "result"
    ticket: Ticket
    status: Literal["succeeded", "failed", "cancelled"]
    taken_at: float
    step: int = 0
    steps: int | None = None
    outputs: list[OutputInfo] = []
    timings: dict[str, float] = {}
    warnings: list[str] = []
    failovers: list[Failover] = []
    error: Problem | None = None
    device_seconds: float = Field(default=0, ge=0)

    def model_post_init(self, _: Any) -> None:
        if sum(output.bytes for output in self.outputs) != len(self.data):
            raise ValueError("the outputs' bytes do not add up to those that follow")
        if (self.status == "succeeded") != bool(self.outputs):
            raise ValueError("a job has outputs if it succeeded, and only then")


# Broadcasts from engines


class TicketProgress(BaseModel):
    running: bool = False
    step: int = 0
    steps: int | None = None
    device_seconds: float = Field(default=0, ge=0)


class EngineHeartbeat(Message):
    type = "pulse"
    engine: str
    connection: str
    """The id of the engine's session. If it changes, broadcasts may have been lost."""
    models: dict[str, State]
    serving: list[str]
    jobs: dict[Ticket, TicketProgress]
    leaving: bool = False


class PreviewMessage(Message, Form):
    type = "preview"
    ticket: Ticket
    sample: int = Field(ge=0)
    step: int
    steps: int


class EngineStatus(BaseModel):
    models: list[dict[str, Any]]
    workers: list[dict[str, Any]]
    nodes: list[dict[str, Any]]
    standby: int
    busy_seconds: float = 0


class Report(Message):
    type = "report"
    engine: str
    questions: list[str]
    """The ids of the questions that this report answers."""
    release: str
    models: list[Description]
    status: EngineStatus
    spans: list[Span] = []


class Answer(Message):
    type = "answer"
    id: str
    body: dict[str, Any] = {}
    error: Problem | None = None


class Claim(Message):
    """The sender still runs these jobs, although the broker has taken their messages back."""

    type = "claim"
    tickets: list[Ticket]


# Broadcasts to engines


class Question(Message):
    """Asks every engine for a `Report`."""

    type = "question"
    id: str
    timeline_seconds: float = 0
    """How far back the report's spans are to go."""


class Cancel(Message):
    type = "cancel"
    ticket: Ticket


class Done(Message):
    """Says that the result of a claimed job is published, so no other engine needs to run it."""

    type = "done"
    ticket: Ticket


class Forget(Message):
    """A tenant has been erased, so its LoRAs are to be dropped."""

    type = "forget"
    tenant: str


class LoraTrial(Message):
    """Asks one engine for an `Answer` with the warnings of a tenant's new LoRA."""

    type = "trial"
    id: str
    tenant: str
    lora: OwnLora
    reply_to: QueueName


class Instruction(Message):
    """An admin's command for one engine. Its `data` is the uploaded file, if there is one."""

    type = "command"
    id: str
    command: Command


# Broadcasts among front ends


class Notice(Message):
    """Tells the other front ends of a shared store that something has happened to a job."""

    type = "notice"
    store: str
    tenant: str
    id: str
    event: Literal["changed", "renewed", "cancelled_early"]
