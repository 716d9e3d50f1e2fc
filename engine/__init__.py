"""Carries out the scheduler's decisions on pools of workers, and serves them over HTTP."""

import importlib
from typing import TYPE_CHECKING, Any

from engine.config import Config
from engine.errors import JobError, StartError
from engine.jobs import Job, Output

if TYPE_CHECKING:
    from engine.async_client import AsyncClient
    from engine.client import Client
    from engine.engine import Engine

__all__ = ["AsyncClient", "Client", "Config", "Engine", "Job", "JobError", "Output", "StartError"]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that a front end and a client do without Ray.
    modules = {"AsyncClient": "async_client", "Client": "client", "Engine": "engine"}
    if name not in modules:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"engine.{modules[name]}"), name)
