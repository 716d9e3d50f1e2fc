"""A job and its outputs, as callers see them."""

import base64
import io
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from PIL import Image

from engine.errors import JobError


class Status(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"


@dataclass(frozen=True)
class Output:
    seed: int
    width: int
    height: int
    content_type: str
    workers: tuple[str, ...]
    data: bytes = field(repr=False)

    @property
    def image(self) -> Image.Image:
        return Image.open(io.BytesIO(self.data))

    def as_json(self) -> dict[str, Any]:
        return {
            "seed": self.seed,
            "width": self.width,
            "height": self.height,
            "content_type": self.content_type,
            "b64_json": base64.b64encode(self.data).decode(),
            "workers": list(self.workers),
        }


@dataclass(frozen=True)
class Job:
    id: str
    status: Status
    model: str
    step: int
    steps: int | None
    outputs: tuple[Output, ...]
    timings: Mapping[str, float]
    warnings: tuple[str, ...]
    metadata: Mapping[str, Any] | None
    position: int | None = None
    error: JobError | None = None

    def as_json(self) -> dict[str, Any]:
        return {
            "id": self.id,
            "status": self.status,
            "model": self.model,
            "position": self.position,
            "progress": {"step": self.step, "steps": self.steps},
            "outputs": [output.as_json() for output in self.outputs],
            "timings": {name: round(seconds, 4) for name, seconds in self.timings.items()},
            "warnings": list(self.warnings),
            "metadata": self.metadata,
            "error": self.error and self.error.as_json(),
        }
