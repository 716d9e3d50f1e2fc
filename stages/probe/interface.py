"""Finding out what a model can be asked for, from signatures and from small requests."""

import hashlib
import inspect
import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from inspect import Parameter
from typing import Any

import diffusers
import numpy as np
import torch
from PIL import Image

from stages.batching.runner import Runner
from stages.checkpoint import DENOISER, ENCODER, stage_of
from stages.errors import CannotSplit, CheckpointError, one_line
from stages.features.linears import linears_of
from stages.model import derived
from stages.model.interceptors import Interceptors
from stages.probe.results import (
    TASK_INPUTS,
    ControlNetKind,
    DefaultSize,
    Interface,
    Task,
    size_arguments,
)
from stages.recipe import Recipe
from stages.runtime.packing import unpack
from stages.runtime.private import AUTO_RESIZE, missing_packages_of
from stages.work import Work

NOT_PICTURES = "it makes neither images nor videos, which are all that is served"

_PROMPT = "a red circle on a blue background"
_SCHEDULERS = "diffusers.schedulers."
_JSON_TYPES: dict[str, tuple[type, ...]] = {
    "bool": (bool,),
    "int": (int,),
    "float": (int, float),
    "str": (str,),
    "list": (list,),
    "tuple": (list,),
    "dict": (dict,),
}
_FRAME_FACTORS = (
    "vae_scale_factor_temporal",
    "vae_temporal_compression_ratio",
    "vae_temporal_scale_factor",
    "vae_scaling_factor_temporal",
)


def first_work(runner: Runner) -> Work:
    """Give the plainest request of the model's own pipeline, encoded unless it runs whole."""
    return _own_task(runner)[1]


def find_interface(runner: Runner) -> tuple[Interface, dict[str, Work]]:
    """Give the interface, and a small request for each task, which later stages must probe."""
    model = runner.model
    interceptors, own_class = model.interceptors, type(model.interceptors.pipeline).__name__
    own, work = _own_task(runner)
    works, why_not = {own: work}, {}
    kinds = {name: _kind_of(net) for name, net in model.controlnets.by_name.items()}
    for task, inputs in TASK_INPUTS.items():
        recipe = Recipe()
        if "control" in task and kinds:
            suiting = (n for n, kind in kinds.items() if kind.own_pipelines == ("union" in task))
            if first_net := next(suiting, None):
                recipe = Recipe(derived.class_for(own_class, task), controlnets=(first_net,))
        elif "union" in task:
            continue
        elif not (interceptors.parameters.keys() >= set(inputs) >= set(TASK_INPUTS[own])):
            recipe = Recipe(derived.class_for(own_class, task) if "control" not in task else None)
        elif task not in works:
            recipe = Recipe(own_class)
        if task in works or not recipe.pipeline:
            continue
        try:
            recipe = Recipe() if recipe.pipeline == own_class else recipe
            works[task] = _encoded(runner, task, recipe)
        except Exception as error:
            why_not[task] = one_line(error)

    scheduler = getattr(interceptors.pipeline, "scheduler", None)
    classes = [getattr(diffusers, name) for name in dir(diffusers) if name.endswith("Scheduler")]
    # A scheduler that needs a package which is not installed is only a placeholder.
    placeholders = [cls for cls in classes if ".dummy_" in cls.__module__]
    usable = [cls for cls in classes if scheduler and cls.__module__.startswith(_SCHEDULERS)]
    factors = (getattr(interceptors.pipeline, name, None) for name in _FRAME_FACTORS)
    interface = Interface(
        tasks={task: _describe(runner, task, w) for task, w in works.items()},
        size_multiple=_size_multiple(runner, work),
        frame_multiple=next(filter(None, factors), 1),
        scheduler=scheduler and type(scheduler).__name__,
        schedulers={cls.__name__: _plain(inspect.signature(cls).parameters) for cls in usable},
        lora_targets=model.adapters.targets,
        why_not=why_not,
        flow_shift=scheduler and _flow_shift(scheduler),
        lacking={cls.__name__: missing_packages_of(cls)[-1] for cls in placeholders},
        controlnets=kinds,
        layout=_layout(interceptors),
        latents=_latents(runner, works["image"]) if "image" in works else (),
    )
    return interface, works


def _kind_of(controlnet: Any) -> ControlNetKind:
    modes = controlnet.config.get("num_control_type") or controlnet.config.get("num_mode") or 0
    return ControlNetKind(modes, derived.is_union(type(controlnet).__name__))


def _layout(interceptors: Interceptors) -> str:
    sizes = [
        (name, path, layer.in_features, layer.out_features)
        for name, module in sorted(interceptors.modules.items())
        if stage_of(name) == DENOISER and "controlnet" not in name
        for path, layer in linears_of(module).items()
    ]
    return hashlib.sha256(repr(sizes).encode()).hexdigest()[:16]


def _latents(runner: Runner, work: Work) -> tuple[float, ...]:
    """Encode a smooth picture as the pipeline does, and give a coarse copy of its latents."""
    interceptors = runner.model.interceptors_for(work.recipe)
    if "denoising_start" not in interceptors.parameters or runner.whole:
        return ()
    ramp = Image.linear_gradient("L")
    colours = [ramp, ramp.rotate(90), Image.radial_gradient("L")]
    picture = Image.merge("RGB", colours).resize(work.arguments["image"].size)
    work = replace(work, arguments={**work.arguments, "image": picture}, records=())
    for record in runner.complete([work], {ENCODER})[0].work().records:
        result = unpack(record.result, torch.device("cpu"))[0]
        if distribution := getattr(result, "latent_dist", None):
            latents = distribution.mean.float() * interceptors.pipeline.vae.config.scaling_factor
            coarse = torch.nn.functional.adaptive_avg_pool2d(latents, 4)
            return tuple(round(value, 4) for value in coarse.nan_to_num().flatten().tolist())
    return ()


def _own_task(runner: Runner) -> tuple[str, Work]:
    parameters, errors = runner.model.interceptors.parameters, []
    _require_servable(runner.model.interceptors)
    for task, inputs in TASK_INPUTS.items():
        try:
            if parameters.keys() >= set(inputs):
                return task, _encoded(runner, task, Recipe())
        except CannotSplit:
            raise
        except Exception as error:
            errors.append(error)
    raise errors[-1]


def _require_servable(interceptors: Interceptors) -> None:
    name, parameters = type(interceptors.pipeline).__name__, interceptors.parameters.values()
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    offered = {"prompt", "class_labels", "generator", "output_type", *TASK_INPUTS["control+mask"]}
    if needed := [p.name for p in named if p.default is p.empty and p.name not in offered]:
        raise CheckpointError(f"{name} needs {' and '.join(needed)}, which no request can give")
    if len(named) == len(parameters) and "output_type" not in interceptors.parameters:
        raise CheckpointError(NOT_PICTURES)


def _classes(interceptors: Interceptors) -> int | None:
    """Give the length of the table in which the denoiser looks up a class label."""
    if "class_labels" not in interceptors.parameters:
        return None
    tables = (
        layer.num_embeddings
        for name, module in interceptors.modules.items()
        for path, layer in module.named_modules()
        if stage_of(name) == DENOISER and "class" in path and isinstance(layer, torch.nn.Embedding)
    )
    return min(tables, default=None)


def conditions(interceptors: Interceptors, prompt: str = _PROMPT) -> dict[str, Any]:
    """Give the arguments, apart from pictures, that tell the pipeline what to draw."""
    arguments: dict[str, Any] = {"prompt": prompt} if "prompt" in interceptors.parameters else {}
    if classes := _classes(interceptors):
        arguments["class_labels"] = [len(prompt) % classes]
    return arguments


def _encoded(runner: Runner, task: str, recipe: Recipe) -> Work:
    interceptors = runner.model.interceptors_for(recipe)
    parameters, side = interceptors.parameters, small_side(interceptors)
    arguments = conditions(interceptors)
    length = parameters.get("max_sequence_length")
    if length and isinstance(length.default, int):
        arguments["max_sequence_length"] = min(length.default, 64)
    if task != "text":
        arguments |= _pictures(parameters, task, (side, side))
        # Pictures are encoded at their final size, so later stages cannot make these smaller.
        small = {"num_frames": 9, AUTO_RESIZE: False, **size_arguments(parameters, side, side)}
        arguments |= {name: value for name, value in small.items() if name in parameters}
    nets = runner.model.controlnets.by_name
    if any(_kind_of(nets[name]).modes for name in recipe.controlnets):
        arguments["control_mode"] = 0
    work = Work(arguments, seed=0, recipe=recipe)
    if not runner.whole:
        return runner.complete([work], {ENCODER})[0].work()
    runner.complete([work], steps=0)
    return work


def default_request(
    interceptors: Interceptors,
    task: str,
    size: DefaultSize,
    steps: int | None = None,
    size_multiple: int = 16,
    frame_multiple: int = 4,
) -> dict[str, Any]:
    """Give the arguments of a request that leaves its size to the defaults."""
    parameters, wanted = interceptors.parameters, conditions(interceptors)
    # Where the size follows the picture there is no default, and a modest one stands in.
    width = height = small_side(interceptors) * (4 if "width" in parameters else 2)
    if side := size.width or size.height:
        sides = size.width or side, size.height or side
        width, height = (side + -side % size_multiple for side in sides)
        wanted |= size_arguments(parameters, width, height)
    if size.frames:
        wanted["num_frames"] = size.frames + (1 - size.frames) % frame_multiple
    if steps:
        wanted |= {"num_inference_steps": steps, "strength": 1.0}
    taken = {name: value for name, value in wanted.items() if name in parameters}
    return taken | _pictures(parameters, task, (width, height))


def _pictures(parameters: Collection[str], task: str, size: tuple[int, int]) -> dict[str, Any]:
    noise = np.random.default_rng(0).integers(0, 256, (size[1], size[0], 3), np.uint8)
    picture, mask = Image.fromarray(noise), Image.linear_gradient("L").resize(size)
    keywords = _keywords(parameters, task).items()
    return {keyword: mask if field == "mask_image" else picture for field, keyword in keywords}


def small_side(interceptors: Interceptors) -> int:
    scale = getattr(interceptors.pipeline, "vae_scale_factor_spatial", None)
    return 16 * int(scale or getattr(interceptors.pipeline, "vae_scale_factor", 8))


def _keywords(parameters: Collection[str], task: str) -> dict[str, str]:
    """A pipeline whose only picture is for its ControlNet may call that `image`."""
    return {field: field if field in parameters else "image" for field in TASK_INPUTS[task]}


def _describe(runner: Runner, task: str, work: Work) -> Task:
    interceptors = runner.model.interceptors_for(work.recipe)

    def default(name: str) -> Any:
        value = getattr(interceptors.parameters.get(name), "default", None)
        return value if isinstance(value, int | float) else None

    plain = _plain(interceptors.parameters)
    sized = "width" in plain and "height" in plain
    unsized = {k: v for k, v in work.arguments.items() if k not in size_arguments(plain, 0, 0)}
    size = interceptors.default_size(unsized) if sized else None
    return Task(
        pipeline=type(interceptors.pipeline).__name__,
        parameters=plain,
        keywords=_keywords(interceptors.parameters, task),
        needs_controlnet=bool(work.recipe.controlnets),
        default_size=size,
        default_steps=default("num_inference_steps"),
        default_frames=default("num_frames"),
        default_strength=default("strength"),
        classes=_classes(interceptors),
        strength_rounding=_strength_rounding(runner, work) if default("strength") else None,
        takes_image_prompts="ip_adapter_image" in interceptors.parameters
        and hasattr(interceptors.pipeline, "load_ip_adapter"),
    )


def _strength_rounding(runner: Runner, work: Work) -> str | None:
    """Say how strength times steps is rounded, or give None if any strength takes steps."""

    def takes_a_step(strength: float) -> bool:
        arguments = {**work.arguments, "num_inference_steps": 4, "strength": strength}
        runner.drop(run := runner.start(replace(work, arguments=arguments, records=())))
        return bool(run.tokens)

    if takes_a_step(0) or not takes_a_step(0.25):
        return None
    return "up" if takes_a_step(0.2) else "down"


def _plain(parameters: Mapping[str, Parameter]) -> dict[str, tuple[type, ...]]:
    return {name: types for name, p in parameters.items() if (types := _plain_types(p))}


def _plain_types(parameter: Parameter) -> tuple[type, ...]:
    """Read the JSON types from the annotation's text, which also works if that is only a string."""
    text = f"{parameter.annotation} {type(parameter.default).__name__}".lower()
    if parameter.kind is parameter.VAR_KEYWORD or re.search(r"tensor|image|call|generator", text):
        return ()
    # What a container holds is for the pipeline to judge.
    text = re.sub(r"(list|tuple|dict)\[[^|]*\]", r"\1", text).replace("literal", "str")
    return tuple(t for word, types in _JSON_TYPES.items() if word in text for t in types)


def _flow_shift(scheduler: Any) -> float | None:
    config = getattr(scheduler, "config", {})
    if "FlowMatch" in type(scheduler).__name__:
        return float(config.get("shift", 1))
    return float(config.get("flow_shift", 1)) if config.get("use_flow_sigmas") else None


def _size_multiple(runner: Runner, work: Work) -> int:
    """Find the smallest change of size that the pipeline neither refuses nor rounds away."""
    interceptors = runner.model.interceptors
    if "width" not in interceptors.parameters:
        return small_side(interceptors) // 16

    def tokens(side: int) -> int | None:
        arguments = {**work.arguments, **size_arguments(interceptors.parameters, side, side)}
        run = runner.start(replace(work, arguments=arguments, records=()))
        runner.drop(run)
        return None if run.error else run.tokens

    base = tokens(256)
    changes = (2**power for power in range(8))
    return next((change for change in changes if tokens(256 + change) not in (None, base)), 1)
