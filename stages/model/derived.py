"""Derived pipelines, which use the loaded components for another task or with another scheduler."""

import copy
import inspect
import re
from collections.abc import Mapping
from typing import Any

import diffusers

from stages.errors import BadRequest, one_line
from stages.model.interceptors import InterceptedCall
from stages.recipe import Recipe

_WORDS = {
    "control": "ControlNet",
    "union": "Union",
    "image": "Img2Img|ImageToVideo|Image2Video",
    "mask": "Inpainting|Inpaint",
    "video": "VideoToVideo",
    "audio": "AudioToAudio",
}
"""Diffusers puts these words into the name of a pipeline's class for each kind of task."""


def class_for(own: str, task: str) -> str | None:
    """Name the pipeline class of the same family as `own` that is for this task."""
    wanted = _take_apart(own)[0], set(task.split("+")) - {"text"}
    names = (name for name in dir(diffusers) if name.endswith("Pipeline"))
    return next((name for name in names if _take_apart(name) == wanted), None)


def is_union(class_name: str) -> bool:
    """Say whether this ControlNet has pipelines of its own, or this pipeline is one of those."""
    return _WORDS["union"] in class_name


def _take_apart(name: str) -> tuple[str, set[str]]:
    kinds = {kind for kind, words in _WORDS.items() if re.search(words, name)}
    return re.sub("|".join(_WORDS.values()), "", name), kinds


def build(pipeline: Any, recipe: Recipe, controlnets: Mapping[str, Any]) -> Any:
    """Build the recipe's pipeline. `from_pipe` is avoided, as it converts shared components."""
    if recipe.pipeline:
        cls, nets = getattr(diffusers, recipe.pipeline), map(controlnets.get, recipe.controlnets)
        offered = {**pipeline.config, **pipeline.components}
        if recipe.controlnets:
            # A union ControlNet takes all its pictures in one call.
            names = set(recipe.controlnets) if is_union(recipe.pipeline) else recipe.controlnets
            offered["controlnet"] = next(nets) if len(names) == 1 else list(nets)
        _, *parameters = inspect.signature(cls.__init__).parameters.values()
        unused = pipeline.components.keys() - {parameter.name for parameter in parameters}
        for name in sorted(unused):
            if re.search("transformer|unet", name) and pipeline.components[name] is not None:
                raise ValueError(f"{recipe.pipeline} would leave out the model's {name}")
        needed = (p.name for p in parameters if p.name in offered or p.default is p.empty)
        pipeline = cls(**{name: offered.get(name) for name in needed})
        pipeline.set_progress_bar_config(disable=True)
    else:
        pipeline = copy.copy(pipeline)
    if recipe.scheduler:
        cls, options = getattr(diffusers, recipe.scheduler), dict(recipe.scheduler_options)
        try:
            vars(pipeline)["scheduler"] = cls.from_config(pipeline.scheduler.config, **options)
        except Exception as error:
            raise BadRequest("scheduler", one_line(error)) from None
    return pipeline


def plan_from_the_start(plan: InterceptedCall) -> Any:
    """Make the call of `set_timesteps`, for a pipeline that takes all the steps.

    Karras sigmas can round the first two timesteps to the same value. A scheduler then takes the
    second for its start, and runs past its end.
    """
    result, scheduler = plan.proceed(), plan.owner
    first = scheduler.timesteps[:2].tolist() if hasattr(scheduler, "set_begin_index") else []
    if len(first) == 2 and first[0] == first[1] and scheduler.order == 1:
        scheduler.set_begin_index(0)
    return result
