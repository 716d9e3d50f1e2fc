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
from engine.requests.pipeline_args import check_arguments
from engine.requests.reader import Inputs
from engine.requests.request import Request, settings_of
from engine.requests.timing import Timing, choose_timing, model_frames
from stages.media.clips import Clip, Recording
from stages.media.containers import SOUND_CODECS
from stages.media.inputs import PictureInput, SoundInput, VideoInput
from stages.media.provenance import SourceType
from stages.media.rendering import OutputSpec
from stages.media.uploads import Upload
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
_NO_INPUTS = Inputs()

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
    task: Task | None = None
    """This is left out if further arguments may change what the pipeline does with its inputs."""
    layers: int = 1
    """Each sample has so many outputs."""

    def unused_on(self, stage: str, sample: int) -> tuple[str, ...]:
        """Name the arguments whose files need not go to a worker with this first stage."""
        if not self.task or (sample and self.task.encodes_by_seed):
            return ()
        return self.task.unused.get(stage, ())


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
    inputs: Inputs = _NO_INPUTS,
    found: Found = _NOTHING,
    shares: tuple[float | None, float | None] = (None, None),
) -> Spec:
    """`shares` of the steps are where it takes latents over, and where it hands them on."""
    assert request.seed is not None, "the request must be settled"
    seed, written, task = request.seed, found.as_written or request, choose_task(request, interface)
    recipe = choose_recipe(request, task, found.loras, interface, config)
    recipe = replace(recipe, embeddings=tuple(found.embeddings), prompts=found.prompts)
    recipe = replace(recipe, gives_latents=bool(shares[1]))
    if request.upscale or (inputs.follows and not shares[0]):
        request, inputs = _following_the_image(request, task, inputs, config.max_pixels)
    if inputs.clip:
        request = _following_the_video(request, task, inputs.clip)
    size = _size_to_make(request, task, inputs, interface.size_multiple, config.max_pixels)
    timing = choose_timing(request, task, interface, config, inputs.further)
    arguments = _plain_arguments(request, task, timing, config, interface)
    for keyword, share in zip(("denoising_start", "denoising_end"), shares, strict=True):
        arguments |= {keyword: share} if share else {}
    arguments = (size_arguments(task.parameters, *size) if size else {}) | arguments
    arguments |= _picture_arguments(request, task, inputs, size, config)
    arguments |= _further_arguments(task, inputs, size, timing, interface, config)
    arguments |= control_arguments(request, interface)

    width, height = size or _default_size(task, inputs) or (1024, 1024)
    frames = model_frames(timing.frames, interface) if timing.frames else None
    pixels = width * height * (frames or task.default_frames or 1)
    if interface.sound_only:
        # A second of sound counts as much as a picture of 128 by 128.
        pixels = math.ceil(128**2 * (timing.seconds or 30))
    layers = arguments.get("layers", task.default_layers) if task.default_layers else 1
    if layers < 1:
        raise invalid("pipeline_args.layers", "must be at least 1")
    pixels *= layers
    steps = request.num_inference_steps or task.default_steps or 1
    start = shares[0] or 1 - arguments.get("strength", task.default_strength or 1)
    taken = max(1, int(steps * ((shares[1] or 1) - start) + 1e-6))
    work, adapters = request.n * pixels * taken, recipe.adapters
    previews = 0 if interface.sound_only else request.previews
    demand = Submitted(
        job, request.n, request.priority, work, pixels, adapters, previews, config.name
    )
    output_spec = _output_spec(request, interface, inputs, arguments, timing)
    if inputs.clip:
        output_spec = replace(output_spec, planned_frames=frames)
    if not output_spec.stretch:
        output_spec = replace(output_spec, planned=size)
    if output_spec.format == "png" and not config.no_png_settings:
        fields = written.model_dump(exclude_defaults=True, exclude={"n"})
        output_spec = replace(output_spec, settings=settings_of(fields, config.name))
    if not config.no_provenance:
        masked = request.mask_image or request.mask_video
        source_type = SourceType.INPAINTED if masked else SourceType.GENERATED
        output_spec = replace(output_spec, source_type=source_type)
    expected = output_spec.width or width, output_spec.height or height
    if "padding_mask_crop" in arguments and "width" in task.parameters and inputs.images:
        expected = inputs.images[0].width, inputs.images[0].height
    as_probed = None if any(shares) or request.pipeline_args else task
    return Spec(demand, arguments, seed, output_spec, recipe, expected, taken, as_probed, layers)


def _following_the_image(
    request: Request, task: Task, inputs: Inputs, max_pixels: int
) -> tuple[Request, Inputs]:
    """Enlarge the first image, and give the request its size or at least its proportions."""
    if not inputs.images:
        return request, inputs
    image = inputs.images[0].enlarged(request.upscale or 1)
    if request.upscale and image.width * image.height > max_pixels:
        problem = f"{image.width}x{image.height} is over {max_pixels} pixels (--max-pixels)"
        raise invalid("upscale", problem)
    inputs = replace(inputs, images=(image, *inputs.images[1:]))
    if task.enlarges > 1:
        return request, inputs
    scale = (request.width or 0) / image.width or (request.height or 0) / image.height or 1
    width, height = (max(1, round(side * scale)) for side in (image.width, image.height))
    sides = {"width": request.width or width, "height": request.height or height}
    return request.model_copy(update=sides), inputs


def _following_the_video(request: Request, task: Task, clip: Clip) -> Request:
    """Give the request the video's proportions, and by default no more than the model's area."""
    scale = (request.width or 0) / clip.width or (request.height or 0) / clip.height
    usual = math.prod(task.default_size or (clip.width, clip.height))
    scale = scale or min(1, math.sqrt(usual / (clip.width * clip.height)))
    # Not every player can show a video with an odd side.
    width, height = (max(2, 2 * round(side * scale / 2)) for side in (clip.width, clip.height))
    sides = {"width": request.width or width, "height": request.height or height}
    return request.model_copy(update=sides)


def rough_work(fields: Mapping[str, Any], model: ListedModel | None) -> float:
    """Estimate a stored request's work as `specify` counts it, but without its files."""
    own = model.interface.own if model and model.interface else Task("", {}, {})
    width, height = own.default_size or (1024, 1024)
    usual: dict[str, int | None] = {"n": 1, "width": width, "height": height}
    usual |= {"num_frames": own.default_frames, "num_inference_steps": own.default_steps}
    work = math.prod(fields.get(name) or default or 1 for name, default in usual.items())
    return float(work * (1 + len(fields.get("then", ()))))


def _plain_arguments(
    request: Request, task: Task, timing: Timing, config: ModelConfig, interface: Interface
) -> dict[str, Any]:
    if (request.num_inference_steps or 0) > config.max_steps:
        raise invalid("num_inference_steps", f"must be at most {config.max_steps} (--max-steps)")
    arguments = request.model_dump(include={*PASSED_ON} - {"num_frames"}, exclude_none=True)
    arguments |= timing.arguments
    # OpenAI's clients cannot leave the prompt out, so an empty one stands for none.
    if "prompt" not in task.parameters and not (request.prompt or "").strip():
        arguments.pop("prompt", None)
    for field in arguments:
        if field not in task.parameters:
            elsewhere = any(field in other.parameters for other in interface.tasks.values())
            hint = " for a request with these inputs" if elsewhere else ""
            raise invalid(field, f"{task.pipeline} does not take this{hint}")
    steps, strength = request.num_inference_steps, task.default_strength
    if steps and strength and steps * strength < 1:
        # The default would leave no step at all, at which stock diffusers raises.
        arguments.setdefault("strength", min(1, 1.001 / steps))
    _require_a_step(request, task)

    # These two are accepted as a field or in `pipeline_args`, but not in both.
    own = Request.model_fields.keys() - ({"clip_skip", "duration"} - arguments.keys())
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
    request: Request, task: Task, inputs: Inputs, size: Size | None, config: ModelConfig
) -> dict[str, Any]:
    if len(inputs.images) > 1 and "strength" in task.parameters:
        raise invalid("image", f"{task.pipeline} takes only one")
    # A pipeline that takes no size makes an output of its input picture's size.
    fitted = None if "width" in task.parameters else size
    masks = [inputs.mask] if inputs.mask else []
    given = {"image": inputs.images, "mask_image": masks, "control_image": inputs.controls}
    arguments: dict[str, Any] = {
        keyword: one_or_all(
            [
                PictureInput(upload, fitted, task.takes_alpha and field == "image")
                for upload in given[field]
            ]
        )
        for field, keyword in task.keywords.items()
        if field in given
    }
    if inputs.mask and request.pipeline_args.get("padding_mask_crop") is not None:
        # The pipeline finds the crop in the mask's coordinates and applies it to the image, so both
        # must have the same size.
        whole = fitted or (inputs.images[0].width, inputs.images[0].height)
        if whole[0] * whole[1] > config.max_pixels:
            problem = f"the output has the image's size, which is over {config.max_pixels} pixels"
            raise invalid("pipeline_args.padding_mask_crop", f"{problem} (--max-pixels)")
        arguments[task.keywords["mask_image"]] = PictureInput(inputs.mask, whole)
    if inputs.prompts:
        arguments["ip_adapter_image"] = one_or_all([PictureInput(p, None) for p in inputs.prompts])
    return arguments


def _further_arguments(
    task: Task,
    inputs: Inputs,
    size: Size | None,
    timing: Timing,
    interface: Interface,
    config: ModelConfig,
) -> dict[str, Any]:
    arguments: dict[str, Any] = dict(task.sound_arguments)
    for field, file in inputs.further.items():
        match file:
            case Upload():
                given: object = PictureInput(file, None if "width" in task.parameters else size)
            case Clip():
                # A face is not laid over the output, and has a size of its own.
                own = _shrunk(file, 512) if field == "face_video" or not size else size
                frames = timing.times[field], config.max_pixels, field == "mask_video"
                given = VideoInput(replace(file, times=()), own, *frames)
            case Recording():
                form = interface.hears
                assert form
                given = SoundInput(file, form.rate, form.channels, task.batches_sound)
        arguments[task.keywords[field]] = given
    return arguments


def _shrunk(clip: Clip, side: int) -> Size:
    scale = min(1, side / min(clip.width, clip.height))
    return round(clip.width * scale), round(clip.height * scale)


def _default_size(task: Task, inputs: Inputs) -> Size | None:
    first = next(iter((*inputs.images, *inputs.controls)), None)
    size = (first.width * task.enlarges, first.height * task.enlarges) if first else None
    return task.default_size or size


def _size_to_make(
    request: Request, task: Task, inputs: Inputs, multiple: int, max_pixels: int
) -> Size | None:
    """Round the requested size up to one that the model can make, or give None for its default.

    The decoder then fits the output to the requested size.
    """
    width, height = _default_size(task, inputs) or (request.height, request.width)
    if not (request.width or request.height):
        if task.enlarges > 1 and (width or 0) * (height or 0) > max_pixels:
            raise invalid("image", f"enlarged, it would exceed {max_pixels} pixels (--max-pixels)")
        if not task.default_size and (width or 0) * (height or 0) > max_pixels:
            problem = f"is needed for a picture of over {max_pixels} pixels (--max-pixels)"
            raise invalid("size", problem)
        return None
    if task.enlarges > 1 or not (
        size_arguments(task.parameters, 0, 0) or inputs.images or inputs.clip
    ):
        known = _default_size(task, inputs)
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


def _output_format(request: Request, interface: Interface, frames: int | None) -> str:
    usual = "wav" if interface.sound_only else "mp4" if interface.video else "png"
    chosen, makes = request.output_format or usual, f"{interface.pipeline} makes {interface.makes}"
    if chosen in SOUND_CODECS:
        if not interface.sample_rate:
            raise invalid("output_format", f"{makes}, and no sound")
    elif interface.sound_only:
        raise invalid("output_format", f"must be {' or '.join(SOUND_CODECS)}, as {makes}")
    elif chosen == "mp4" and not interface.video:
        raise invalid("output_format", f"{makes}, not video")
    elif chosen != "mp4" and interface.video and frames != 1:
        raise invalid("output_format", "must be mp4 for a video; num_frames: 1 makes an image")
    return chosen


def _output_spec(
    request: Request,
    interface: Interface,
    inputs: Inputs,
    arguments: Mapping[str, Any],
    timing: Timing,
) -> OutputSpec:
    chosen = _output_format(request, interface, timing.frames)
    # With `padding_mask_crop`, the size only says how large the cropped part is painted.
    pasted = "padding_mask_crop" in arguments
    width, height = (None, None) if pasted else (request.width, request.height)
    uploaded = bool(inputs.images or inputs.controls or inputs.clip)
    output_spec = OutputSpec(chosen, width, height, timing.frames, timing.fps, stretch=uploaded)
    output_spec = replace(output_spec, sample_rate=interface.sample_rate or 0)
    if request.keep_unmasked and inputs.mask:
        return replace(output_spec, unmasked=(inputs.images[0], inputs.mask))
    return output_spec
