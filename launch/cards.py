"""How a model would be fitted to cards of a given size, found without its weights."""

import asyncio
import contextlib
import sys
from dataclasses import replace

from dispatch.cluster.placement import Node, Placement
from engine.config.model import ModelConfig
from engine.errors import StartError
from engine.models.preflight import find_checkpoint
from engine.runtime import fitting
from engine.runtime.advice import advise
from engine.runtime.deployment import Deployment, default_size
from engine.runtime.fit_report import describe_fit
from launch.flags import fail
from stages.checkpoint import Checkpoint
from stages.errors import CheckpointError, one_line
from stages.probe.results import Footprint

MOST_GPUS = 1024


def foresee_or_fail(config: ModelConfig, gpus: int, gigabytes: float) -> list[str]:
    if gpus > MOST_GPUS:
        fail(f"argument --gpus: must be at most {MOST_GPUS}")
    try:
        return foresee(config, gpus, gigabytes)
    except StartError as error:
        fail(error)


def as_text(lines: list[str]) -> str:
    return "\n  ".join(lines)


def foresee(config: ModelConfig, gpus: int, gigabytes: float) -> list[str]:
    """Give a heading and the plan, or raise `StartError`. Only the configs are downloaded."""
    config = config.model_copy(update={"device": "cuda"})
    found = find_checkpoint(config, gpus=True, configs_only=True)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            checkpoint, footprint = _sized(found, config)
    except CheckpointError as error:
        raise StartError(str(error)) from error
    except Exception as error:
        problem = f"{type(error).__name__}: {one_line(error)}"
        raise StartError(f"the model cannot be built from its configs: {problem}") from error
    return asyncio.run(plan_for(config, checkpoint, footprint, gpus, gigabytes))


async def plan_for(
    config: ModelConfig, checkpoint: Checkpoint, footprint: Footprint, gpus: int, gigabytes: float
) -> list[str]:
    """A deployment can be made only on an event loop."""
    cards = f"{gpus} GPU{'s' * (gpus > 1)} of {gigabytes:g} GB"
    placement = Placement({})
    placement.set_nodes({"": Node("", "", 1, sys.maxsize, gpus, {"GPU": gpus})})
    placement.memory["", True] = gigabytes * 1e9
    whole = checkpoint.why_not_split()
    model = Deployment(config, checkpoint, {}, whole, best_dtype="bfloat16", footprint=footprint)
    if not fitting.fits(model, placement):
        if config.offload == "none" or not (fitted := fitting.fit(model, placement)):
            raise StartError(f"the model does not fit {cards}; {advise(model, placement)}")
        model = fitted
    unknown = [f"activations are not counted: {footprint.why_unknown}"] * bool(
        footprint.why_unknown
    )
    heading = f"{checkpoint.pipeline} on {cards}, as computed from its configs:"
    return [heading, *describe_fit(model, placement), *unknown]


def _sized(checkpoint: Checkpoint, config: ModelConfig) -> tuple[Checkpoint, Footprint]:
    # These imports come late, so that a mistake in the flags is reported before torch loads.
    from stages.probe.footprint import find_footprint
    from stages.probe.outline import with_sizes
    from stages.runtime.process import quieten_libraries

    quieten_libraries()
    checkpoint, options = with_sizes(checkpoint), replace(config.options, best_dtype="bfloat16")
    return checkpoint, find_footprint(checkpoint, options, default_size(config))
