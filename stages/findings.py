"""What the trials at load time find out about a model."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Interface:
    """What the pipeline can be asked for."""

    pipeline: str
    parameters: frozenset[str]
    size_multiple: int


@dataclass(frozen=True)
class Abilities:
    """What the denoiser can safely do with the pipeline. A reason says why it cannot."""

    why_not_resume: str | None = None
    why_not_interleave: str | None = None
