"""Carries out the scheduler's decisions on pools of Ray actors, and serves them over HTTP."""

from typing import TYPE_CHECKING, Any

from engine.config import Config
from engine.errors import JobError, StartError
from engine.jobs import Job, Output

if TYPE_CHECKING:
    from engine.engine import Engine

__all__ = ["Config", "Engine", "Job", "JobError", "Output", "StartError"]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that a front end does without Ray.
    if name != "Engine":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from engine.engine import Engine

    return Engine
