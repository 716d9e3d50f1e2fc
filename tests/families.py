"""Miniature checkpoints of real architectures, with random weights, and the stock oracle."""

import functools
from pathlib import Path

import diffusers
import numpy as np
import torch

from tests.architectures import ARCHITECTURES

IMAGE_FAMILIES = ["sd", "sdxl", "sd3", "flux", "qwen_image", "pixart", "z_image", "pag"]
FAMILIES = [*IMAGE_FAMILIES, "wan"]


def arguments(family, **changes):
    """A small request that this family accepts."""
    common = {"prompt": "a photo of a cat", "num_inference_steps": 12, "width": 32, "height": 32}
    family = family.removeprefix("keen_")
    own = ARCHITECTURES[family].arguments if family in ARCHITECTURES else {}
    taken = {name: value for name, value in {**common, **own}.items() if value is not None}
    return {**taken, **changes}


def build(family, folder):
    torch.manual_seed(0)
    ARCHITECTURES[family].build().save_pretrained(str(folder))
    return folder


@functools.cache
def stock_pipeline(folder, dtype=torch.float32, device="cpu"):
    if (Path(folder) / "model_index.json").exists():
        pipeline = diffusers.DiffusionPipeline.from_pretrained(
            folder, dtype=dtype, trust_remote_code=True
        )
    else:
        pipeline = diffusers.ModularPipeline.from_pretrained(str(folder))
        pipeline.load_components(dtype=dtype)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline.to(device)


def stock(folder, arguments, seed, dtype=torch.float32, device="cpu"):
    generator = torch.Generator("cpu").manual_seed(seed)
    pipeline = stock_pipeline(folder, dtype, device)
    torch.manual_seed(seed)
    output = pipeline(**arguments, generator=generator, output_type="np")
    return output.get("images") if isinstance(pipeline, diffusers.ModularPipeline) else output[0]


def assert_matches(array, expected):
    """Within 1 of 255, against a picture that has something in it."""
    expected = np.asarray(expected)
    assert array.shape == expected.shape
    assert expected.std() > 0.01
    assert np.abs(array - expected).max() <= 1 / 255


def assert_image_is_stock(image, folder, arguments, seed):
    expected = (stock(folder, arguments, seed)[0] * 255).round()
    assert expected.std() > 2
    np.testing.assert_allclose(np.asarray(image, float), expected, rtol=0, atol=1)
