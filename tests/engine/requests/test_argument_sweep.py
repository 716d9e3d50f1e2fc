"""Every plain keyword of every architecture's pipelines, and each field at its limits, over HTTP.

Each gives stock's picture, with stock's warnings. Only what stock fails on may be a 400.
"""

import contextlib
import copy
import inspect
import logging
import re
from logging.handlers import BufferingHandler

import diffusers
import numpy as np
import pytest
import torch

from engine.requests.request import Request
from stages.media import rendering
from stages.media.fields import field_for
from stages.media.made import Made
from stages.probe.tasks import PICTURE_TASKS
from stages.runtime.notices import OF_NO_REQUEST
from tests.adapting import as_json, left_half, picture
from tests.architectures import ARCHITECTURES
from tests.architectures.parts import film
from tests.clips import as_text, filmed, heard, seen
from tests.families import arguments, stock_pipeline
from tests.serving import FUSED, serving

pytestmark = pytest.mark.thorough

NOT_PLAIN = re.compile(r"Tensor|Image|Call|Generator")
SERVERS_OWN = re.compile(
    r"output_type|return_\w+|num_\w+_per_prompt|batch_size|callback\w*|device|dtype|generator|"
    r"latents|\w*embeds\w*|width|height|num_frames|class_labels|image|mask_image|kwargs"
)
VALUES = {
    r"sigmas": [1.0, 0.7, 0.2],
    r"timesteps": [900, 500, 100],
    r"\w*(original|target)_size": [256, 128],
    r"\w*crops_coords_top_left": [8, 16],
    r"layers": 1,
    r"\w*layers|\w*out_layers": [1],
    r"denoising_(start|end)": 0.5,
    r"\w*kwargs": {"unheard_of": 1},
    r"(?!use_)\w*prompt(_\d)?": "a green square",
    r"clip_skip|padding_mask_crop": 1,
    r"max_sequence_length": 40,
    r"max_area": 48 * 48,
}
LIMITS = {
    "prompt": [""],
    "negative_prompt": [""],
    "num_inference_steps": [1],
    "guidance_scale": [0.0, 1.0, -100.0, 100.0],
    "true_cfg_scale": [0.0, 100.0],
    "max_sequence_length": [1, 4096],
    "strength": [0, 0.01, 1],
    "seed": [0, 2**63 - 1],
}


def another_value(parameter):
    """None if the keyword is not plain."""
    text, default = str(parameter.annotation), parameter.default
    if SERVERS_OWN.fullmatch(parameter.name) or NOT_PLAIN.search(text):
        return None
    for pattern, value in VALUES.items():
        if re.fullmatch(pattern, parameter.name):
            return value
    match default:
        case bool():
            return not default
        case int() | float():
            return default + 1 if "float" not in text else default / 2 or 0.5
        case tuple() | list():
            return list(default[::-1])
        case str():
            return default + " please"
    by_type = {"List[str]": ["a"], "bool": True, "float": 0.5, "int": 2, "str": "a"}
    return next((value for kind, value in by_type.items() if kind in text), None)


def changes_for(pipeline, tried):
    yield {}
    if isinstance(pipeline, diffusers.ModularPipeline):
        parameters = {
            i.name: inspect.Parameter(i.name, 3, default=i.default, annotation=i.type_hint)
            for i in pipeline.blocks.inputs
            if i.name
        }
    else:
        parameters = inspect.signature(pipeline.__call__).parameters
    for name in sorted({*parameters, "seed"} - tried):
        tried.add(name)
        value = another_value(parameters[name]) if name in parameters else None
        values = [] if value is None or name == "num_inference_steps" else [value]
        yield from ({name: value} for value in values + LIMITS.get(name, []))


def pipelines_of(folder, tasks):
    """Each task's, with the pictures and the video that it takes."""
    own = stock_pipeline(folder)
    for task, name in tasks.items():
        # Further inputs go to these same pipelines, and have tests of their own.
        if task != "video" and task not in PICTURE_TASKS:
            continue
        inputs = {"image": picture(1)} if task not in ("text", "video") else {}
        inputs |= {"mask_image": left_half()} if task == "mask" else {}
        inputs |= {"video": film(32, 32, 5)} if task == "video" else {}
        same = name == type(own).__name__
        yield (own if same else getattr(diffusers, name).from_pretrained(folder)), inputs


@contextlib.contextmanager
def warnings_of_diffusers():
    logging.getLogger("diffusers").addHandler(handler := BufferingHandler(10**6))
    try:
        yield handler.buffer
    finally:
        logging.getLogger("diffusers").removeHandler(handler)


def stock_result(pipeline, keywords):
    """The pixels, or a sound's samples, or None if it fails. Also what it warned of."""
    keywords = copy.deepcopy(keywords)
    seed, modular = keywords.pop("seed"), isinstance(pipeline, diffusers.ModularPipeline)
    keywords |= {
        k: tuple(v)
        for k, v in keywords.items()
        if re.search("_size$|coords", k) and isinstance(v, list)
    }
    kind = "pil" if "padding_mask_crop" in keywords else "np"
    # Each call gets a scheduler that no failed call has left halfway.
    pipeline = pipeline if modular else copy.copy(pipeline)
    vars(pipeline)["scheduler"] = copy.deepcopy(pipeline.scheduler)
    pipeline.set_progress_bar_config(disable=True)
    torch.manual_seed(seed)
    with warnings_of_diffusers() as said:
        try:
            generator = torch.Generator().manual_seed(seed)
            output = pipeline(**keywords, generator=generator, output_type=kind)
        except Exception:
            return None, []
    if hasattr(output, "audios"):
        array = Made.of(output).sound
    else:
        array = np.asarray(output.get("images") if modular else output[0])[0]
        array = array[-1] if "layers" in keywords else array
        array = array / (255 if kind == "pil" else 1)
    return array if np.isfinite(array).all() else None, [record.getMessage() for record in said]


def request_for(keywords):
    fields, others = {}, {}
    for name, value in keywords.items():
        if name in ("video", "mask"):
            frames = [np.asarray(frame.convert("RGB")) for frame in value]
            fields[field_for(name)] = as_text(filmed(frames, fps=16))
        elif name == "reference_images":
            fields[field_for(name)] = value
        else:
            (fields if name in Request.model_fields else others)[name] = value
    return as_json(fields | {"pipeline_args": others})


def fault_in(client, pipeline, keywords):
    if not isinstance(pipeline, diffusers.ModularPipeline):
        taken = inspect.signature(pipeline.__call__).parameters
        optional = "width", "height", "num_frames", "video"
        keywords = {k: v for k, v in keywords.items() if k in taken or k not in optional}
        # Stock's default would leave no step to take, so the server raises it.
        if "strength" in taken and keywords["num_inference_steps"] == 1:
            keywords["strength"] = 1.0
        if "image" in keywords and "reference_images" in taken:
            keywords["reference_images"] = keywords.pop("image")
    answer = client.post("/generate", json=request_for(keywords))
    expected, said = stock_result(pipeline, keywords)
    if not answer.is_success:
        error = answer.json()["error"]
        excused = expected is None and (answer.status_code == 400 or "NaN" in error["message"])
        return None if excused else f"{answer.status_code} {error['message']}"
    if expected is None:
        return None if "clip_skip" in keywords else "a picture, where stock fails"

    (*others, output), told = answer.json()["outputs"], " ".join(answer.json()["warnings"])
    assert len(others) + 1 == keywords.get("layers", 1)
    for text in (text for text in said if not OF_NO_REQUEST.search(text)):
        if " ".join(text.split())[:60] not in told and not ("truncated" in text and "cut" in told):
            return f"no warning of: {text}"
    data = client.get(output["url"]).content
    if expected.ndim == 2:
        samples = heard(data)[0]
        if samples.shape != expected.shape:
            return f"the shape {samples.shape}, not {expected.shape}"
        error = np.abs(samples - expected.clip(-1, 1)).max()
        return None if error <= 1 / 255 else f"another sound, by up to {error:.3f}"
    size, made = (output["width"], output["height"]), (expected.shape[-2], expected.shape[-3])
    # A picture of another size than stock's is all of stock's, scaled.
    if size != made and "image" not in keywords and "scaled" not in told:
        return f"the size {size}, with no warning"
    if expected.ndim == 4:
        # H.264 is lossy, so stock's frames go through it too.
        frames, (ours, fps) = keywords.get("num_frames"), seen(data)
        output_spec = rendering.OutputSpec("mp4", *size, frames, fps, stretch=True)
        theirs = seen(rendering.render(expected, output_spec).data)[0]
    else:
        ours = np.asarray(client.image(output))
        theirs = rendering.render(expected, rendering.OutputSpec("png", *size, stretch=True))
        theirs = np.asarray(client.image({"b64_json": as_text(theirs.data)}))
    if ours.shape != theirs.shape:
        return f"the shape {ours.shape}, not {theirs.shape}"
    errors = np.abs(ours.astype(int) - theirs)
    right = errors.max() <= 1
    if expected.ndim == 4:
        # A few levels that round the other way can change the codec's choices throughout.
        loss = np.abs(theirs - expected[: len(theirs)] * 255).mean() if size == made else 0
        right = errors.mean() < max(2, loss / 4)
    return None if right else f"another picture, by {errors.mean():.1f} and up to {errors.max()}"


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_every_keyword_gives_stocks_picture_or_says_why_not(checkpoint, name):
    folder, faults, tried = checkpoint(name), [], set()
    with serving("--model", folder, *FUSED) as client:
        for pipeline, pictures in pipelines_of(
            folder, client.json("/status")["models"][0]["tasks"]
        ):
            plain = pictures | arguments(name, num_inference_steps=4, seed=1)
            if "mask_image" in plain:
                plain["mask_image"] = left_half(plain["image"].size)
            for change in changes_for(pipeline, tried):
                if fault := fault_in(client, pipeline, plain | change):
                    faults.append(f"{type(pipeline).__name__} {change}: {fault}")

    assert len(tried) > 3
    assert not faults, "\n".join(faults)
