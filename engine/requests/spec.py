"""From a request to the arguments of the served pipeline."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from dispatch.messages import JobId, Submitted
from engine.config.model import ModelConfig
from engine.errors import invalid
from engine.requests.adapters import control_arguments, one_or_all
from engine.requests.catalog import ListedModel
from engine.requests.choices import choose_recipe, choose_task, class_label
from engine.requests.pictures import Pictures
from engine.requests.pipeline_args import check_arguments
from engine.requests.request import Request, settings_of
from stages.media.rendering import OutputSpec
from stages.media.uploads import Input
from stages.probe.results import Interface, Task, size_arguments
from stages.recipe import Embedding, Lora, Recipe, WeightedPrompt

PASSED_ON = (
    "prompt",
    "negative_prompt",
    "num_inference_steps",
    "guidance_scale",
    "guidance_scale_2",
    "true_cfg_scale",
    "max_sequence_length",
    "strength",
    "clip_skip",
    "num_frames",
)
DEFAULT_FPS = 16
_NO_PICTURES = Pictures()

Size = tuple[int, int]


@dataclass(frozen=True)
class Spec:
    """One phase of a job as it will run."""

    demand: Submitted
    arguments: Mapping[str, Any]
    seed: int
    output_spec: OutputSpec
    recipe: Recipe
    size: Size = (0, 0)
    """The output is expected to have this size, and to take about `steps` steps."""
    steps: int = 1


@dataclass(frozen=True)
class Found:
    """What was looked up for a request, or read from its prompts."""

    loras: Sequence[Lora] = ()
    embeddings: Sequence[Embedding] = ()
    prompts: tuple[WeightedPrompt, ...] = ()
    as_written: Request | None = None


_NOTHING = Found()


def specify(
    request: Request,
    job: JobId,
    interface: Interface,
    config: ModelConfig,
    pictures: Pictures = _NO_PICTURES,
    found: Found = _NOTHING,
    shares: tuple[float | None, float | None] = (None, None),
) -> Spec:
    """`shares` of the steps are where it takes latents over, and where it hands them on."""
    assert request.seed is not None, "the request must be settled"
    seed, written, task = request.seed, found.as_written or request, choose_task(request, interface)
    recipe = choose_recipe(request, task, found.loras, interface, config)
    recipe = replace(recipe, embeddings=tuple(found.embeddings), prompts=found.prompts)
    recipe = replace(recipe, gives_latents=bool(shares[1]))
    if request.upscale or (pictures.follows and not shares[0]):
        request, pictures = _following_the_image(request, task, pictures, config.max_pixels)
    size = _size_to_make(request, task, pictures, interface.size_multiple, config.max_pixels)
    arguments = _plain_arguments(request, task, interface, config)
    for keyword, share in zip(("denoising_start", "denoising_end"), shares, strict=True):
        arguments |= {keyword: share} if share else {}
    arguments = (size_arguments(task.parameters, *size) if size else {}) | arguments
    arguments |= _picture_arguments(request, task, pictures, size, config)
    arguments |= control_arguments(request, interface)

    width, height = size or _default_size(task, pictures) or (1024, 1024)
    pixels = width * height * arguments.get("num_frames", task.default_frames or 1)
    steps = request.num_inference_steps or task.default_steps or 1
    start = shares[0] or 1 - arguments.get("strength", task.default_strength or 1)
    taken = max(1, int(steps * ((shares[1] or 1) - start) + 1e-6))
    work, adapters = request.n * pixels * taken, recipe.adapters
    demand = Submitted(
        job, request.n, request.priority, work, pixels, adapters, request.previews, config.name
    )
    output_spec = _output_spec(request, interface, pictures, arguments)
    if not output_spec.stretch:
        output_spec = replace(output_spec, planned=size)
    if output_spec.format == "png" and not config.no_png_settings:
        fields = written.model_dump(exclude_defaults=True, exclude={"n"})
        output_spec = replace(output_spec, settings=settings_of(fields, config.name))
    expected = output_spec.width or width, output_spec.height or height
    if "padding_mask_crop" in arguments and "width" in task.parameters and pictures.images:
        expected = pictures.images[0].width, pictures.images[0].height
    return Spec(demand, arguments, seed, output_spec, recipe, expected, taken)


def _following_the_image(
    request: Request, task: Task, pictures: Pictures, max_pixels: int
) -> tuple[Request, Pictures]:
    """Enlarge the first image, and give the request its size or at least its proportions."""
    if not pictures.images:
        return request, pictures
    image = pictures.images[0].enlarged(request.upscale or 1)
    if request.upscale and image.width * image.height > max_pixels:
        problem = f"{image.width}x{image.height} is over {max_pixels} pixels (--max-pixels)"
        raise invalid("upscale", problem)
    pictures = replace(pictures, images=(image, *pictures.images[1:]))
    if task.enlarges > 1:
        return request, pictures
    scale = (request.width or 0) / image.width or (request.height or 0) / image.height or 1
    width, height = (max(1, round(side * scale)) for side in (image.width, image.height))
    sides = {"width": request.width or width, "height": request.height or height}
    return request.model_copy(update=sides), pictures


def rough_work(fields: Mapping[str, Any], model: ListedModel | None) -> float:
    """Estimate a stored request's work as `specify` counts it, but without its pictures."""
    own = model.interface.own if model and model.interface else Task("", {}, {})
    width, height = own.default_size or (1024, 1024)
    usual: dict[str, int | None] = {"n": 1, "width": width, "height": height}
    usual |= {"num_frames": own.default_frames, "num_inference_steps": own.default_steps}
    work = math.prod(fields.get(name) or default or 1 for name, default in usual.items())
    return float(work * (1 + len(fields.get("then", ()))))


def _plain_arguments(
    request: Request, task: Task, interface: Interface, config: ModelConfig
) -> dict[str, Any]:
    if (request.num_inference_steps or 0) > config.max_steps:
        raise invalid("num_inference_steps", f"must be at most {config.max_steps} (--max-steps)")
    if (request.num_frames or 0) > config.max_frames:
        raise invalid("num_frames", f"must be at most {config.max_frames} (--max-frames)")
    arguments = request.model_dump(include=set(PASSED_ON), exclude_none=True)
    if "num_frames" not in task.parameters and request.num_frames == 1:
        del arguments["num_frames"]
    # OpenAI's clients cannot leave the prompt out, so an empty one stands for none.
    if "prompt" not in task.parameters and not (request.prompt or "").strip():
        arguments.pop("prompt", None)
    for field in arguments:
        if field not in task.parameters:
            elsewhere = any(field in other.parameters for other in interface.tasks.values())
            hint = " for a request with these pictures" if elsewhere else ""
            raise invalid(field, f"{task.pipeline} does not take this{hint}")
    steps, strength = request.num_inference_steps, task.default_strength
    if steps and strength and steps * strength < 1:
        # The default would leave no step at all, at which stock diffusers raises.
        arguments.setdefault("strength", min(1, 1.001 / steps))
    _require_a_step(request, task)
    if request.fps and "fps" in task.parameters:
        arguments["fps"] = request.fps
    if "num_frames" in arguments:
        # The count is rounded up for the model, and the decoder drops the extra frames.
        after_the_first = _round_up(arguments["num_frames"] - 1, interface.frame_multiple)
        arguments["num_frames"] = 1 + after_the_first

    # `clip_skip` is accepted as a field or in `pipeline_args`, but not in both.
    own = Request.model_fields.keys() - ({"clip_skip"} - arguments.keys())
    for key in request.pipeline_args.keys() & own:
        raise invalid(f"pipeline_args.{key}", f"give this as the request's own field {key}")
    others = dict(request.pipeline_args)
    if (label := class_label(request, task)) is not None:
        arguments["class_labels"] = [label]
        others.pop("class_labels", None)
    check_arguments("pipeline_args", others, task.parameters, task.pipeline, config)
    return arguments | {key: value for key, value in others.items() if value is not None}


def _require_a_step(request: Request, task: Task) -> None:
    steps, strength = request.num_inference_steps or task.default_steps, request.strength
    overruled = request.pipeline_args.keys() & {"timesteps", "sigmas", "denoising_start"}
    if strength is None or not (steps and task.strength_rounding) or overruled:
        return
    if not strength:
        raise invalid("strength", "must be above 0, which would leave no step to take")
    if task.strength_rounding == "down" and steps * strength < 1:
        least = math.ceil(1000 / steps) / 1000
        problem = f"{strength:g} of {steps} steps leaves none to take"
        raise invalid("strength", f"{problem}; give at least {least:g}, or more steps")


def _picture_arguments(
    request: Request, task: Task, pictures: Pictures, size: Size | None, config: ModelConfig
) -> dict[str, Any]:
    if len(pictures.images) > 1 and "strength" in task.parameters:
        raise invalid("image", f"{task.pipeline} takes only one")
    # A pipeline that takes no size makes an output of its input picture's size.
    fitted = None if "width" in task.parameters else size
    masks = [pictures.mask] if pictures.mask else []
    given = {"image": pictures.images, "mask_image": masks, "control_image": pictures.controls}
    arguments: dict[str, Any] = {
        keyword: one_or_all([Input(upload, fitted) for upload in given[field]])
        for field, keyword in task.keywords.items()
    }
    if pictures.mask and request.pipeline_args.get("padding_mask_crop") is not None:
        # The pipeline finds the crop in the mask's coordinates and applies it to the image, so both
        # must have the same size.
        whole = fitted or (pictures.images[0].width, pictures.images[0].height)
        if whole[0] * whole[1] > config.max_pixels:
            problem = f"the output has the image's size, which is over {config.max_pixels} pixels"
            raise invalid("pipeline_args.padding_mask_crop", f"{problem} (--max-pixels)")
        arguments[task.keywords["mask_image"]] = Input(pictures.mask, whole)
    if pictures.prompts:
        arguments["ip_adapter_image"] = one_or_all([Input(p, None) for p in pictures.prompts])
    return arguments


def _default_size(task: Task, pictures: Pictures) -> Size | None:
    first = next(iter((*pictures.images, *pictures.controls)), None)
    size = (first.width * task.enlarges, first.height * task.enlarges) if first else None
    return task.default_size or size


def _size_to_make(
    request: Request, task: Task, pictures: Pictures, multiple: int, max_pixels: int
) -> Size | None:
    """Round the requested size up to one that the model can make, or give None for its default.

    The decoder then fits the output to the requested size.
    """
    width, height = _default_size(task, pictures) or (request.height, request.width)
    if not (request.width or request.height):
        if task.enlarges > 1 and (width or 0) * (height or 0) > max_pixels:
            raise invalid("image", f"enlarged, it would exceed {max_pixels} pixels (--max-pixels)")
        if not task.default_size and (width or 0) * (height or 0) > max_pixels:
            problem = f"is needed for a picture of over {max_pixels} pixels (--max-pixels)"
            raise invalid("size", problem)
        return None
    if task.enlarges > 1 or not (size_arguments(task.parameters, 0, 0) or pictures.images):
        known = _default_size(task, pictures)
        if (request.width or width, request.height or height) != known:
            only = f"can only make {width}x{height} here" if known else "does not take this"
            raise invalid("size" if request.size else "width", f"{task.pipeline} {only}")
        return None
    # Both sides are given, because some pipelines ignore one without the other.
    width = _round_up(request.width or width or 1, multiple)
    height = _round_up(request.height or height or 1, multiple)
    if width * height > max_pixels:
        field = "size" if request.size else "width" if width >= height else "height"
        raise invalid(field, f"an image can have at most {max_pixels} pixels (--max-pixels)")
    return width, height


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def _output_spec(
    request: Request, interface: Interface, pictures: Pictures, arguments: Mapping[str, Any]
) -> OutputSpec:
    chosen = request.output_format or ("mp4" if interface.video else "png")
    if chosen == "mp4" and not interface.video:
        raise invalid("output_format", f"{interface.pipeline} makes images, not video")
    if chosen != "mp4" and interface.video and request.num_frames != 1:
        raise invalid("output_format", "must be mp4 for a video; num_frames: 1 makes an image")
    fps = request.fps or DEFAULT_FPS
    # With `padding_mask_crop`, the size only says how large the cropped part is painted.
    pasted = "padding_mask_crop" in arguments
    width, height = (None, None) if pasted else (request.width, request.height)
    uploaded = bool(pictures.images or pictures.controls)
    output_spec = OutputSpec(chosen, width, height, request.num_frames, fps, stretch=uploaded)
    if request.keep_unmasked and pictures.mask:
        return replace(output_spec, unmasked=(pictures.images[0], pictures.mask))
    return output_spec
