"""Finding out what a model can be asked for, from signatures and from small requests."""

import contextlib
import functools
import hashlib
import inspect
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from inspect import Parameter
from typing import Any

import diffusers
import torch
from PIL import Image

from stages.batching.runner import Runner
from stages.checkpoint import DENOISER, ENCODER, stage_of
from stages.errors import CannotSplit, CheckpointError, one_line
from stages.features.linears import linears_of
from stages.media.fields import FURTHER_INPUTS, INPUTS, Kind, keyword_for, kind_of
from stages.media.inputs import Waveform, blank_like
from stages.model import derived
from stages.model.interceptors import Interceptors
from stages.probe import examples
from stages.probe.results import ControlNetKind, Interface, Task, size_arguments
from stages.probe.tasks import PICTURE_TASKS, inputs_of, keywords_of, tasks_in
from stages.recipe import Recipe
from stages.runtime.packing import unpack
from stages.runtime.private import missing_packages_of
from stages.runtime.tensors import agree
from stages.work import Work

NOT_MEDIA = "it makes neither images, videos nor sound, which are all that is served"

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
    works, why_not = {own: work}, dict[str, str]()
    kinds = {name: _kind_of(net) for name, net in model.controlnets.by_name.items()}
    for task, recipe in _candidates(runner, own, kinds):
        if task in works:
            continue
        try:
            recipe = Recipe() if recipe.pipeline == own_class else recipe
            works[task] = _heeded(runner, task, _encoded(runner, task, recipe))
            why_not.pop(task, None)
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
        hears=examples.heard_as(interceptors),
    )
    return interface, works


def _candidates(
    runner: Runner, own: str, nets: Mapping[str, ControlNetKind]
) -> Iterator[tuple[str, Recipe]]:
    """Name the tasks to try, each with the model's own pipeline or with another of its family."""
    interceptors = runner.model.interceptors
    own_class, offered = type(interceptors.pipeline).__name__, [*tasks_in(interceptors.parameters)]
    for task, inputs in PICTURE_TASKS.items():
        if "control" in task and nets:
            suiting = (n for n, kind in nets.items() if kind.own_pipelines == ("union" in task))
            if (first := next(suiting, None)) and (cls := derived.class_for(own_class, task)):
                yield task, Recipe(cls, controlnets=(first,))
        elif task in offered and set(inputs) >= set(inputs_of(own)):
            yield task, Recipe(own_class)
        elif "control" not in task and (cls := derived.class_for(own_class, task)):
            yield task, Recipe(cls)

    relatives = (derived.class_for(own_class, task) for task in ("image", "video", "audio"))
    for cls in dict.fromkeys(filter(None, (own_class, *relatives))):
        parameters = (
            interceptors.parameters
            if cls == own_class
            else inspect.signature(getattr(diffusers, cls).__call__).parameters
        )
        for task in tasks_in(parameters):
            if task not in PICTURE_TASKS:
                yield task, Recipe(cls)


def _heeded(runner: Runner, task: str, work: Work) -> Work:
    """Raise if the pipeline takes one of the further inputs and does nothing with it."""

    def effects(request: Work) -> list[Any]:
        [run] = runner.complete([request], {ENCODER})
        records = (unpack(record.result, runner.model.device)[0] for record in run.work().records)
        encodings = [getattr(result, "latent_dist", result) for result in records]
        return [run.result, [getattr(result, "parameters", result) for result in encodings]]

    keywords = keywords_of(task, runner.model.interceptors_for(work.recipe).parameters)
    for field in () if runner.whole else keywords.keys() & set(FURTHER_INPUTS):
        blank = {keywords[field]: blank_like(work.arguments[keywords[field]])}
        other = replace(work, arguments={**work.arguments, **blank}, records=())
        if agree(effects(other), effects(work), 0):
            raise ValueError(f"with this model, the pipeline ignores {field}")
    return work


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
    for task in tasks_in(parameters):
        try:
            return task, _encoded(runner, task, Recipe())
        except CannotSplit:
            raise
        except Exception as error:
            errors.append(error)
    raise errors[-1]


def _require_servable(interceptors: Interceptors) -> None:
    name, parameters = type(interceptors.pipeline).__name__, interceptors.parameters.values()
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    offered = {"prompt", "class_labels", "generator", "output_type"}
    offered.update(keyword for field in INPUTS.values() for keyword in field.keywords)
    if needed := [p.name for p in named if p.default is p.empty and p.name not in offered]:
        raise CheckpointError(f"{name} needs {' and '.join(needed)}, which no request can give")
    if len(named) == len(parameters) and "output_type" not in interceptors.parameters:
        raise CheckpointError(NOT_MEDIA)


def _encoded(runner: Runner, task: str, recipe: Recipe) -> Work:
    def encoded(batched: bool) -> Work:
        arguments = examples.small_request(runner.model.interceptors_for(recipe), task, batched)
        nets = runner.model.controlnets.by_name
        if any(_kind_of(nets[name]).modes for name in recipe.controlnets):
            arguments["control_mode"] = 0
        work = Work(arguments, seed=0, recipe=recipe)
        if not runner.whole:
            return runner.complete([work], {ENCODER})[0].work()
        runner.complete([work], steps=0)
        return work

    # Some pipelines take a sound only in a batch, and some only by itself.
    if Kind.SOUND in map(kind_of, inputs_of(task)):
        with contextlib.suppress(ValueError, RuntimeError):
            return encoded(batched=True)
    return encoded(batched=False)


def _describe(runner: Runner, task: str, work: Work) -> Task:
    interceptors = runner.model.interceptors_for(work.recipe)
    default = functools.partial(examples.number_default, interceptors)
    sounds = [value.samples for value in work.arguments.values() if isinstance(value, Waveform)]
    form = examples.heard_as(interceptors) if sounds else None
    plain = _plain(interceptors.parameters)
    sized = "width" in plain and "height" in plain
    unsized = {k: v for k, v in work.arguments.items() if k not in size_arguments(plain, 0, 0)}
    size = interceptors.default_size(unsized) if sized else None
    return Task(
        pipeline=type(interceptors.pipeline).__name__,
        parameters=plain,
        keywords=keywords_of(task, interceptors.parameters),
        needs_controlnet=bool(work.recipe.controlnets),
        default_size=size,
        default_steps=default("num_inference_steps"),
        default_frames=default("num_frames"),
        default_strength=default("strength"),
        classes=examples.classes(interceptors),
        strength_rounding=_strength_rounding(runner, work) if default("strength") else None,
        takes_image_prompts="ip_adapter_image" in interceptors.parameters
        and hasattr(interceptors.pipeline, "load_ip_adapter"),
        default_fps=default("frame_rate") or default("fps"),
        default_duration=default(keyword_for("duration", plain)),
        sound_arguments=form.arguments(interceptors.parameters) if form else {},
        batches_sound=any(sound.ndim == 3 for sound in sounds),
        encodes_by_seed=any(record.seed is not None for record in work.records),
        default_layers=default("layers"),
        takes_alpha=examples.takes_alpha(interceptors),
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
        return examples.small_side(interceptors) // 16

    def tokens(side: int) -> int | None:
        arguments = {**work.arguments, **size_arguments(interceptors.parameters, side, side)}
        run = runner.start(replace(work, arguments=arguments, records=()))
        runner.drop(run)
        return None if run.error else run.tokens

    base = tokens(256)
    changes = (2**power for power in range(8))
    return next((change for change in changes if tokens(256 + change) not in (None, base)), 1)
