"""What a request's fields choose: the task, the scheduler and the adapters."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from engine.config.model import ModelSettings
from engine.errors import invalid
from engine.requests.pipeline_args import check_arguments
from engine.requests.request import PICTURE_FIELDS, Request
from engine.requests.samplers import find_scheduler
from engine.validation import suggest
from stages.probe.results import TASK_INPUTS, Interface, Task
from stages.recipe import Lora, Recipe


def choose_task(request: Request, interface: Interface) -> Task:
    given = tuple(field for field in PICTURE_FIELDS if getattr(request, field) is not None)
    if request.controlnet and "control_image" not in given:
        raise invalid("control_image", "is needed for a controlnet")
    if "mask_image" in given and "image" not in given:
        raise invalid("image", "is needed with a mask")
    name = next(name for name, inputs in TASK_INPUTS.items() if inputs == given)
    if task := interface.tasks.get(name):
        return task
    needed = TASK_INPUTS[next(iter(interface.tasks))]
    if missing := [field for field in needed if field not in given]:
        raise invalid(missing[0], f"{interface.pipeline} needs one")
    problem = f"{interface.pipeline} cannot work from {' with '.join(given)}"
    hint = "see --controlnet" if given[-1] == "control_image" else "diffusers has no such pipeline"
    raise invalid(given[-1], f"{problem}: {interface.why_not.get(name, hint)}")


def require_conditions(request: Request, task: Task) -> None:
    """Refuse a request that lacks the prompt, the class label or the mask which it needs."""
    if request.keep_unmasked and request.mask_image is None:
        raise invalid("keep_unmasked", "needs a mask_image")
    if "prompt" in task.parameters and request.prompt is None:
        raise invalid("prompt", "field required")
    if task.classes and class_label(request, task) is None:
        raise invalid("class_label", f"{task.pipeline} needs one, from 0 to {task.classes - 1}")


def class_label(request: Request, task: Task) -> int | None:
    """Give the class label, which may also come as the pipeline's `class_labels` with one item."""
    field, label = "class_label", request.class_label
    if task.classes and (labels := request.pipeline_args.get("class_labels")) is not None:
        field = "pipeline_args.class_labels"
        only = labels[0] if isinstance(labels, list) and len(labels) == 1 else labels
        if type(only) is not int:
            raise invalid(field, "must be one whole number; n makes several outputs of a class")
        label = only
    if label is not None and not task.classes:
        raise invalid(field, f"{task.pipeline} does not take this")
    # On a GPU, a label beyond the model's table would make the worker's device unusable.
    if label is not None and task.classes and not 0 <= label < task.classes:
        raise invalid(field, f"must be from 0 to {task.classes - 1}")
    return label


def choose_recipe(
    request: Request, task: Task, loras: Sequence[Lora], interface: Interface, config: ModelSettings
) -> Recipe:
    scheduler, options = _scheduler(request, interface, config)
    return Recipe(
        pipeline=None if task.pipeline == interface.pipeline else task.pipeline,
        scheduler=scheduler,
        scheduler_options=tuple(sorted(options.items())),
        controlnets=_controlnets(request, task, config),
        loras=_loras(request, loras, interface),
        generator_device=request.generator_device or "cpu",
    )


def _scheduler(
    request: Request, interface: Interface, config: ModelSettings
) -> tuple[str | None, Mapping[str, Any]]:
    if request.scheduler is None and request.flow_shift is None:
        return None, {}
    options = {key: value for key, value in (request.scheduler or {}).items() if value is not None}
    asked = str(options.pop("name", interface.scheduler))
    field = "scheduler" if request.scheduler else "flow_shift"
    name, implied = find_scheduler(asked, interface, field)
    options = implied | options
    # Lists are left out. They hold a model's own betas, and would make a recipe unhashable.
    offered = interface.schedulers[name].items()
    parameters = {key: types for key, types in offered if not {list, dict} & set(types)}
    check_arguments("scheduler", options, parameters, name, config)
    if request.flow_shift is not None:
        if not (keys := [key for key in ("flow_shift", "shift") if key in parameters]):
            raise invalid("flow_shift", f"{name} does not take this")
        options[keys[0]] = request.flow_shift
    return name, options


def _controlnets(request: Request, task: Task, config: ModelSettings) -> tuple[str, ...]:
    known, chosen = dict(config.named("controlnet")), request.controlnet or []
    for choice in chosen:
        if choice.name not in known or not task.needs_controlnet:
            problem = f"there is none called {choice.name[:100]!r}{suggest(choice.name, known)}"
            raise invalid("controlnet", problem)
        if choice.target is not None:
            raise invalid("controlnet", "takes no target")
    if task.needs_controlnet and not chosen:
        raise invalid("controlnet", f"is needed for a control_image: {', '.join(known)}")
    if chosen and len(chosen) != len(request.control_image or ()):
        raise invalid("control_image", "give one for each controlnet")
    return tuple(choice.name for choice in chosen)


def _loras(request: Request, found: Sequence[Lora], interface: Interface) -> tuple[Lora, ...]:
    if not request.lora:
        return ()
    if not interface.lora_targets:
        raise invalid("lora", f"{interface.pipeline} takes none")
    if any(choice.target not in (None, *interface.lora_targets) for choice in request.lora):
        raise invalid("lora", f"a target must be one of {', '.join(interface.lora_targets)}")
    for key, value in request.pipeline_args.items():
        # The pipeline would apply this scale to layers that other samples are using too.
        if key.endswith("attention_kwargs") and isinstance(value, dict) and "scale" in value:
            raise invalid(f"pipeline_args.{key}", "give the scale in the field lora")
    pairs = zip(found, request.lora, strict=True)
    return tuple(replace(lora, scale=choice.scale, target=choice.target) for lora, choice in pairs)
