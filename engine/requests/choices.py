"""What a request's fields choose: the task, the scheduler and the adapters."""

from collections.abc import Mapping, Sequence
from typing import Any

from engine.config.model import ModelSettings
from engine.errors import invalid
from engine.requests import adapters
from engine.requests.pipeline_args import check_arguments
from engine.requests.request import Request
from engine.requests.samplers import find_scheduler
from stages.media.fields import INPUTS
from stages.probe.results import Interface, Task
from stages.probe.tasks import inputs_of, task_of
from stages.recipe import Lora, Recipe


def choose_task(request: Request, interface: Interface) -> Task:
    given = tuple(field for field in INPUTS if getattr(request, field) is not None)
    if request.controlnet and "control_image" not in given:
        raise invalid("control_image", "is needed for a controlnet")
    if "mask_image" in given and "image" not in given:
        if "video" in given:
            raise invalid("mask_image", "is for an image; a video takes a mask_video")
        raise invalid("image", "is needed with a mask")
    for field in given:
        if (needed := INPUTS[field].needs) and needed not in given:
            raise invalid(needed, f"is needed with {field}")
    name = task_of(given)
    if adapters.needs_union_pipeline(request, interface):
        name = name.replace("control", "control+union")
    elif name not in interface.tasks and not _names_plain_controlnet(request, interface):
        # The ControlNet is missing or unknown, which a later check says.
        name = next((n for n in interface.tasks if inputs_of(n) == given), name)
    if task := interface.tasks.get(name):
        return task
    if missing := [field for field in interface.own.keywords if field not in given]:
        raise invalid(missing[0], f"{interface.pipeline} needs one")
    problem = f"{interface.pipeline} cannot work from {' with '.join(given)}"
    taken = {field for other in interface.tasks for field in inputs_of(other)}
    field = next((field for field in reversed(given) if field not in taken), given[-1])
    hint = "see --controlnet" if field == "control_image" else "diffusers has no such pipeline"
    raise invalid(field, f"{problem}: {interface.why_not.get(name, hint)}")


def _names_plain_controlnet(request: Request, interface: Interface) -> bool:
    return any(choice.name in interface.controlnets for choice in request.controlnet or ())


def require_conditions(request: Request, task: Task) -> None:
    """Refuse a request that lacks the prompt, the class label or the mask which it needs."""
    if request.keep_unmasked and request.mask_image is None:
        raise invalid("keep_unmasked", "needs a mask_image")
    if request.upscale and not request.image:
        raise invalid("upscale", "needs an image, or belongs in a phase of then")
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
        controlnets=adapters.choose_controlnets(request, task, config),
        loras=adapters.choose_loras(request, loras, interface),
        generator_device=request.generator_device or "cpu",
        ip_adapters=adapters.choose_ip_adapters(request, task, config),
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
