"""Comparing a server's videos and sounds with stock's."""

import base64

import numpy as np
import torch
from PIL import Image

from stages.media.made import Made
from stages.media.rendering import OutputSpec, render
from tests import families
from tests.clips import heard, seen
from tests.pictures import distance

SMALL = {"prompt": "a cat", "num_inference_steps": 3, "seed": 5}
SHORT = SMALL | {"max_sequence_length": 24}


def stock(folder, request, pipeline=None, **arguments):
    """`pipeline` is another class, for the same components."""
    loaded = families.stock_pipeline(folder)
    if pipeline:
        loaded = pipeline.from_pretrained(folder)
    arguments = {name: value for name, value in request.items() if name != "seed"} | arguments
    torch.manual_seed(request["seed"])
    generator = torch.Generator("cpu").manual_seed(request["seed"])
    return Made.of(loaded(**arguments, generator=generator, output_type="np"))


def images(frames, mode="RGB"):
    return [Image.fromarray(frame).convert(mode) for frame in frames]


def data_of(client, output):
    inline = output.get("b64_json")
    return base64.b64decode(inline) if inline else client.get(output["url"]).content


def assert_frames(data, made, count=None):
    """Both are compressed alike, which takes away far more than they may differ by."""
    ours, fps = seen(data)
    theirs, _ = seen(render(made.pictures[0][:count], OutputSpec("mp4", fps=fps)).data)
    assert theirs.std() > 5 and distance(ours, theirs) < 1


def assert_samples(data, made):
    samples, _ = heard(data)
    assert made.sound.std() > 0.01
    np.testing.assert_allclose(samples, made.sound.clip(-1, 1), rtol=0, atol=2e-4)


def upload(client, data):
    return {"upload": client.post("/uploads", content=data).raise_for_status().json()["id"]}
