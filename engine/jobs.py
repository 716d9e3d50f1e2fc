"""A job and its outputs, as callers see them."""

import base64
import html
import io
import secrets
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from typing import Any

from PIL import Image

from engine.errors import JobError
from stages.media.files import LocalFile
from stages.media.rendering import FORMAT_OF

_PLAIN_OUTPUT_FIELDS = ("seed", "width", "height", "content_type")


class Status(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"

    @property
    def final(self) -> bool:
        return self not in (Status.QUEUED, Status.RUNNING)


@dataclass(frozen=True)
class Output:
    seed: int
    width: int
    height: int
    content_type: str
    workers: tuple[str, ...]
    file: str
    """The file's name. It is random, and nothing else protects the file."""
    data: bytes = field(default=b"", repr=False)
    """This is empty when the job is read back from the store."""
    parallel: int = 1
    """This is the most denoisers that shared one of its steps."""
    duration: float | None = None
    """This is the length of a video or a sound, in seconds. A sound's width and height are 0."""
    spooled: LocalFile | None = field(default=None, repr=False, compare=False)
    """Within the server, a large output is in this file and not in `data`."""
    frames: int | None = None
    flagged: bool = False
    """A moderator has objected to it, or the pipeline's own safety checker."""

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "Output":
        return cls(
            **{name: fields[name] for name in _PLAIN_OUTPUT_FIELDS},
            workers=tuple(fields["workers"]),
            file=fields["url"].rpartition("/")[2],
            data=base64.b64decode(fields.get("b64_json", "")),
            parallel=fields.get("parallel", 1),
            duration=fields.get("duration"),
            frames=fields.get("frames"),
            flagged=fields.get("flagged", False),
        )

    @property
    def suffix(self) -> str:
        return f".{FORMAT_OF[self.content_type]}"

    @property
    def image(self) -> Image.Image:
        return Image.open(io.BytesIO(self.data))

    def _repr_html_(self) -> str | None:
        """A notebook shows this."""
        if not self.data:
            return None
        source = f"data:{self.content_type};base64,{base64.b64encode(self.data).decode()}"
        if self.content_type.startswith("video/"):
            return f'<video controls loop src="{html.escape(source)}"></video>'
        if self.content_type.startswith("audio/"):
            return f'<audio controls src="{html.escape(source)}"></audio>'
        return f'<img alt="seed {self.seed}" title="seed {self.seed}" src="{html.escape(source)}">'

    def _repr_png_(self) -> bytes | None:
        """This is for viewers that show no HTML."""
        return self.data if self.data and self.content_type == "image/png" else None

    def as_json(self, base_url: str, inline: bool) -> dict[str, Any]:
        return {
            **{name: getattr(self, name) for name in _PLAIN_OUTPUT_FIELDS},
            "url": f"{base_url}/files/{self.file}",
            **({"b64_json": base64.b64encode(self.data).decode()} if inline else {}),
            "workers": list(self.workers),
            "parallel": self.parallel,
            "duration": self.duration,
            "frames": self.frames,
            "flagged": self.flagged,
        }


def new_file_name(content_type: str) -> str:
    return f"{secrets.token_hex(16)}.{FORMAT_OF[content_type]}"


@dataclass(frozen=True)
class Failover:
    """A time when a sample had to be handed out again."""

    sample: int
    worker: str
    reason: str
    at: float
    steps_lost: int
    """How many steps the sample is known to have taken since its last saved cursor."""
    resumed_after: float | None = None
    """How many seconds passed until the sample made progress again."""


@dataclass(frozen=True)
class Usage:
    """What a job has taken."""

    outputs: int
    pixels: int
    """Those of its outputs, in all their frames."""
    steps: int
    """Those of all its samples. A step that was taken again counts once."""
    device_seconds: float
    """Its share of the time that workers computed, whatever came of it."""


@dataclass(frozen=True)
class Job:
    id: str
    status: Status
    model: str
    created_at: float
    metadata: Mapping[str, Any] | None = None
    position: int | None = None
    estimated_wait: float | None = None
    step: int = 0
    steps: int | None = None
    outputs: tuple[Output, ...] = ()
    timings: Mapping[str, float] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    error: JobError | None = None
    failovers: tuple[Failover, ...] = ()
    settings: Mapping[str, Any] = field(default_factory=dict, repr=False)
    """The fields that, with the same pictures, would make the same outputs again."""
    device_seconds: float = 0.0

    @property
    def usage(self) -> Usage:
        pixels = sum(o.width * o.height * (o.frames or 1) for o in self.outputs)
        steps = self.step * self.settings.get("n", 1)
        return Usage(len(self.outputs), pixels, steps, round(self.device_seconds, 6))

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "Job":
        same = ("id", "model", "created_at", "metadata", "position", "estimated_wait", "timings")
        return cls(
            **{name: fields[name] for name in (*same, "settings")},
            **{name: fields["progress"][name] for name in ("step", "steps")},
            status=Status(fields["status"]),
            outputs=tuple(map(Output.from_json, fields["outputs"])),
            warnings=tuple(fields["warnings"]),
            error=fields["error"] and JobError.from_json(fields["error"]),
            failovers=tuple(Failover(**failover) for failover in fields["failovers"]),
            device_seconds=fields.get("usage", {}).get("device_seconds", 0.0),
        )

    def _repr_html_(self) -> str:
        """A notebook shows the outputs, above the job's state and warnings."""
        lines = [f"{self.id}: {self.error or self.status}", *self.warnings]
        shown = " ".join(filter(None, map(Output._repr_html_, self.outputs)))
        return shown + "".join(f"<div>{html.escape(line)}</div>" for line in lines)

    def as_json(self, base_url: str, inline: bool = False) -> dict[str, Any]:
        timings = ("queue", "encode", "denoise", "decode", "total")
        return {
            "id": self.id,
            "status": self.status,
            "model": self.model,
            "created_at": round(self.created_at, 3),
            "position": self.position,
            "estimated_wait": self.estimated_wait,
            "progress": {"step": self.step, "steps": self.steps},
            "outputs": [output.as_json(base_url, inline) for output in self.outputs],
            "timings": {name: round(self.timings.get(name, 0.0), 4) for name in timings},
            "warnings": list(self.warnings),
            "failovers": [asdict(failover) for failover in self.failovers],
            "usage": vars(self.usage),
            "settings": self.settings,
            "metadata": self.metadata,
            "error": self.error and self.error.as_json(),
        }
