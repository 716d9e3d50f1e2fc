"""From a request to the arguments of the served pipeline."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from dispatch.messages import JobId, Submitted
from engine.config import Config
from engine.errors import JobError, invalid
from engine.request import MAX_TEXT, Request, suggest
from stages.findings import Interface
from stages.media import Rendition

PASSED_ON = (
    "prompt",
    "negative_prompt",
    "num_inference_steps",
    "guidance_scale",
    "true_cfg_scale",
    "max_sequence_length",
    "strength",
    "num_frames",
)
_ENGINES_OWN = re.compile(r"output_type|return_dict|num_\w+_per_prompt|batch_size|callback\w*")
_DEFAULT_MODEL = re.compile(r"default|dall-e-\d|gpt-image-[\w.-]+|chatgpt-image-[\w.-]+")


@dataclass(frozen=True)
class Spec:
    """A job as it will run."""

    demand: Submitted
    model: str
    arguments: Mapping[str, Any]
    seed: int
    rendition: Rendition


def specify(request: Request, job: JobId, interface: Interface, config: Config) -> Spec:
    assert request.seed is not None, "the request must be settled"
    name = served_name(request.model, config)
    if (request.num_inference_steps or 0) > config.max_steps:
        raise invalid("num_inference_steps", f"must be at most {config.max_steps} (--max-steps)")

    arguments = request.model_dump(include=set(PASSED_ON), exclude_none=True)
    arguments |= _size_to_make(request, interface, config.max_pixels)
    for field in arguments:
        if field not in interface.parameters:
            raise invalid(field, f"{interface.pipeline} does not take this")
    for key, value in request.pipeline_args.items():
        _check_pipeline_argument(key, value, interface, config.max_steps)
        if value is not None:
            arguments[key] = value

    width, height = interface.default_size or (1024, 1024)
    pixels = arguments.get("width", width) * arguments.get("height", height)
    work = request.n * pixels * (request.num_inference_steps or interface.default_steps or 1)
    demand = Submitted(job, request.n, request.priority, work, pixels)
    return Spec(
        demand,
        name,
        arguments,
        request.seed,
        Rendition(request.output_format, request.width, request.height),
    )


def served_name(asked: str | None, config: Config) -> str:
    name, source = config.named_model
    if asked not in (None, name, source) and not _DEFAULT_MODEL.fullmatch(asked):
        raise JobError("model_not_found", f"model: this server has only {name!r}", "model")
    return name


def _size_to_make(request: Request, interface: Interface, max_pixels: int) -> dict[str, int]:
    """The next size up that the model can make. The decoder crops it to the one asked for."""
    if not (request.width or request.height):
        return {}
    # Both sides are given, because some pipelines ignore one without the other.
    width, height = interface.default_size or (None, None)
    sides = {"width": request.width or width, "height": request.height or height}
    multiple = interface.size_multiple
    made = {name: -(-side // multiple) * multiple for name, side in sides.items() if side}
    side = max(made.values())
    if made.get("width", side) * made.get("height", side) > max_pixels:
        field = "size" if request.size else max(made, key=lambda name: made[name])
        raise invalid(field, f"an image can have at most {max_pixels} pixels (--max-pixels)")
    return made


def _check_pipeline_argument(key: str, value: Any, interface: Interface, max_steps: int) -> None:
    param = f"pipeline_args.{key[:100]}"
    if key in Request.model_fields:
        raise invalid(param, f"give this as the request's own field {key}")
    allowed = [name for name in interface.parameters if not _ENGINES_OWN.fullmatch(name)]
    if key not in allowed:
        raise invalid(param, f"cannot be given to {interface.pipeline}{suggest(key, allowed)}")
    types = interface.parameters[key]
    if value is not None and type(value) not in types:
        names = dict.fromkeys(kind.__name__ for kind in types)
        raise invalid(param, f"must be of type {' or '.join(names)}")
    if isinstance(value, str) and len(value) > MAX_TEXT:
        raise invalid(param, f"must have at most {MAX_TEXT} characters")
    # A list of sigmas or timesteps sets the number of steps, and one of prompts the batch size.
    if isinstance(value, list) and str in types:
        raise invalid(param, "must be one string")
    if isinstance(value, list) and len(value) > max_steps:
        raise invalid(param, f"must have at most {max_steps} items (--max-steps)")
