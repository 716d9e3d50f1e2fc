"""What the coordinator and a worker say to each other. Tensors travel beside it, by reference."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from engine.errors import JobError
from stages.findings import Abilities, Interface
from stages.media import Rendition


@dataclass(frozen=True)
class Identity:
    pid: int
    node: str
    device: str
    """`cpu`, or `cuda:N` as the machine numbers its GPUs."""
    memory: int
    automatic_dtype: str


@dataclass(frozen=True)
class Findings:
    """From a worker's warm-up. Each part is there if the worker holds the stage that finds it."""

    interface: Interface | None = None
    abilities: Abilities | None = None


@dataclass(frozen=True)
class Assignment:
    attempt: int
    arguments: Mapping[str, Any]
    seed: int
    rendition: Rendition


@dataclass(frozen=True)
class Progress:
    attempt: int
    step: int
    steps: int
    tokens: int


@dataclass(frozen=True)
class Header:
    """The small half of a hand-out's result, and the only half that the coordinator reads."""

    error: JobError | None = None
    paused: bool = False
    seconds: float = 0.0
    step: int = 0
    steps: int = 0
    tokens: int | None = None
    warnings: tuple[str, ...] = ()
