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
from stages.checkpoint.single_file import size_on_hub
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
    files = _files_to_download(config)
    others = tuple(f"{name}={at}" for name, at in config.named("component") if name not in files)
    config = config.model_copy(update={"device": "cuda", "component": others})
    found = find_checkpoint(config, gpus=True, configs_only=True)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            checkpoint, footprint = _sized(found, config, files)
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


def _files_to_download(config: ModelConfig) -> dict[str, int]:
    """Give the bytes of each component's single file, if that is still on the hub."""
    sizes = {}
    for name, source in config.replaced.items():
        try:
            if (size := size_on_hub(source.name)) is not None:
                sizes[name] = size
        except CheckpointError as error:
            raise StartError(f"--component {name}: {error}") from error
    return sizes


def _sized(
    checkpoint: Checkpoint, config: ModelConfig, files: dict[str, int]
) -> tuple[Checkpoint, Footprint]:
    # These imports come late, so that a mistake in the flags is reported before torch loads.
    from stages.probe.footprint import find_footprint
    from stages.probe.outline import with_file_size, with_sizes
    from stages.runtime.process import quieten_libraries

    quieten_libraries()
    checkpoint, options = with_sizes(checkpoint), replace(config.options, best_dtype="bfloat16")
    for name, size in files.items():
        checkpoint = with_file_size(checkpoint, name, size)
    return checkpoint, find_footprint(checkpoint, options, default_size(config))
