"""The requests with which a pipeline is tried."""

from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from PIL import Image

from stages.checkpoint import DENOISER, stage_of
from stages.media.fields import Kind, keyword_for, kind_of
from stages.media.inputs import Waveform
from stages.model.interceptors import Interceptors
from stages.probe.results import DefaultSize, SoundForm, size_arguments
from stages.probe.tasks import keywords_of
from stages.runtime.private import AUTO_RESIZE

_PROMPT = "a red circle on a blue background"
SMALL_FRAMES, SMALL_SECONDS = 9, 1.0
_RATES = ("output_sampling_rate", "sampling_rate", "sample_rate")


def small_request(interceptors: Interceptors, task: str, batched: bool = False) -> dict[str, Any]:
    """With `batched`, a sound has a first axis of length one."""
    parameters, side = interceptors.parameters, small_side(interceptors)
    arguments = conditions(interceptors)
    length = parameters.get("max_sequence_length")
    if length and isinstance(length.default, int):
        arguments["max_sequence_length"] = min(length.default, 64)
    # Durations and inputs are encoded as they will be, so later stages cannot make them smaller.
    if keyword := keyword_for("duration", parameters):
        arguments[keyword] = SMALL_SECONDS
    # A pipeline that takes a video may encode an empty one in its place.
    if task != "text" or keyword_for("video", parameters):
        small = {"num_frames": SMALL_FRAMES, AUTO_RESIZE: False}
        small |= size_arguments(parameters, side, side)
        arguments |= {name: value for name, value in small.items() if name in parameters}
    return arguments | _inputs(interceptors, task, (side, side), SMALL_FRAMES, batched)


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
    frames = wanted.get("num_frames") or number_default(interceptors, "num_frames") or SMALL_FRAMES
    return taken | _inputs(interceptors, task, (width, height), frames, batched=True)


def conditions(interceptors: Interceptors, prompt: str = _PROMPT) -> dict[str, Any]:
    """Give the arguments, apart from files, that tell the pipeline what to make."""
    arguments: dict[str, Any] = {"prompt": prompt} if "prompt" in interceptors.parameters else {}
    if count := classes(interceptors):
        arguments["class_labels"] = [len(prompt) % count]
    return arguments


def classes(interceptors: Interceptors) -> int | None:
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


def small_side(interceptors: Interceptors) -> int:
    names = ("vae_scale_factor_spatial", "vae_scale_factor")
    return 16 * int(next(filter(None, (getattr(interceptors.pipeline, n, 0) for n in names)), 8))


def number_default(interceptors: Interceptors, keyword: str | None) -> Any:
    value = getattr(interceptors.parameters.get(keyword or ""), "default", None)
    return value if isinstance(value, int | float) else None


def sample_rate(interceptors: Interceptors, components: Collection[str]) -> int | None:
    """Give the rate that the first of these components has in its config."""
    configs = (getattr(interceptors.parts.get(name), "config", None) for name in components)
    return next(filter(None, (getattr(c, key, None) for c in configs for key in _RATES)), None)


def heard_as(interceptors: Interceptors) -> SoundForm | None:
    """Give the form in which the model's autoencoder takes sound, if it has such a one."""
    for name in ("audio_vae", "vae"):
        if rate := sample_rate(interceptors, [name]):
            return SoundForm(rate, interceptors.parts[name].config.get("audio_channels", 2))
    return None


def takes_alpha(interceptors: Interceptors) -> bool:
    """Tell whether the model's autoencoder takes a picture with its transparency."""
    config = getattr(interceptors.parts.get("vae"), "config", {})
    return 4 in (config.get("input_channels"), config.get("in_channels"))


def _inputs(
    interceptors: Interceptors, task: str, size: tuple[int, int], frames: int, batched: bool
) -> dict[str, Any]:
    random, arguments = np.random.default_rng(0), dict[str, Any]()
    for field, keyword in keywords_of(task, interceptors.parameters).items():
        if kind_of(field) is Kind.SOUND:
            if not (form := heard_as(interceptors)):
                raise ValueError("the model does not say at which rate it takes sound")
            shape = *[1] * batched, form.channels, int(SMALL_SECONDS * form.rate)
            arguments[keyword] = Waveform(random.uniform(-0.5, 0.5, shape).astype(np.float32))
            arguments |= form.arguments(interceptors.parameters)
            continue
        shape = size[1], size[0], 4 if field == "image" and takes_alpha(interceptors) else 3
        picture = Image.fromarray(random.integers(0, 256, shape, np.uint8))
        picture = Image.linear_gradient("L").resize(size) if "mask" in field else picture
        arguments[keyword] = [picture] * frames if kind_of(field) is Kind.VIDEO else picture
    return arguments
