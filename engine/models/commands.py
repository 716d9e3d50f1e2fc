"""What an admin can ask of an engine."""

from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from dispatch.cluster.sizing import Size
from dispatch.messages import Stage
from engine.config.model import PoolSize
from engine.errors import JobError, invalid
from engine.validation import refuse_unknown, validated

Action = Literal[
    "resize", "add_model", "remove_model", "drain", "list_loras", "add_lora", "remove_lora"
]


class Command(BaseModel):
    action: Action
    model: str | None = None
    name: str = ""
    """The name of the worker, the LoRA or the new model, depending on the action."""
    fields: dict[str, Any] = {}
    engine: str | None = None
    """Behind a broker, the id of the only engine that is to get the command."""


@dataclass(frozen=True)
class LoraFile:
    """An upload that is either a LoRA's file or JSON with the file's path."""

    chunks: AsyncIterator[bytes]
    max_mb: int

    def check(self, size: int) -> None:
        if size > self.max_mb * 2**20:
            raise JobError("too_large", f"a LoRA can be {self.max_mb} MB (--max-lora-mb)")


class PoolSizes(BaseModel):
    model_config = ConfigDict(strict=True)

    model: str | None = None
    encoders: PoolSize | None = Field(None, description='a number, or "MIN:MAX"')
    denoisers: PoolSize | None = None
    decoders: PoolSize | None = None

    @classmethod
    def parse(cls, fields: dict[str, Any]) -> "PoolSizes":
        refuse_unknown(sorted(fields), cls)
        return validated(cls, fields)

    def by_stage(self) -> dict[Stage, Size]:
        given = {stage: getattr(self, f"{stage}s") for stage in Stage}
        sizes = {stage: Size.parse(size) for stage, size in given.items() if size is not None}
        if not sizes:
            raise invalid(None, "give at least one of encoders, denoisers and decoders")
        for stage in (stage for stage, size in sizes.items() if not size.most):
            raise invalid(f"{stage}s", 'must be greater than or equal to 1, or like "0:1"')
        return sizes
