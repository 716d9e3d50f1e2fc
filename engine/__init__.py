"""Carries out the scheduler's decisions on pools of Ray actors, and serves them over HTTP."""

from engine.config import Config
from engine.engine import Engine
from engine.errors import JobError, StartError
from engine.jobs import Job, Output

__all__ = ["Config", "Engine", "Job", "JobError", "Output", "StartError"]
