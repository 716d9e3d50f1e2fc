"""What the trials at load time find out about a model."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Interface:
    """What the pipeline can be asked for."""

    pipeline: str
    parameters: Mapping[str, tuple[type, ...]]
    """The keywords that take plain values, each with the Python types of JSON that it accepts."""
    size_multiple: int
    default_size: tuple[int, int] | None
    """Width and height."""
    default_steps: int | None


@dataclass(frozen=True)
class Abilities:
    """What the denoiser can safely do with the pipeline. A reason says why it cannot."""

    why_not_resume: str | None = None
    why_not_interleave: str | None = None


@dataclass(frozen=True)
class Findings:
    """Each part is there once a worker that holds the stage to find it has warmed up."""

    interface: Interface | None = None
    abilities: Abilities | None = None
