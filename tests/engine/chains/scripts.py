"""What the plain-diffusers scripts of these tests have in common."""

import functools

import numpy as np
from PIL import Image

from tests.adapting import called, loaded

FIRST = {"prompt": "a photo of a cat", "num_inference_steps": 4}
SIZE = {"width": 32, "height": 32}
TO_IMAGE, INPAINT = "StableDiffusionXLImg2ImgPipeline", "StableDiffusionXLInpaintPipeline"

pipeline = functools.cache(loaded)


def make(pipeline, seed, **arguments):
    return called(pipeline, seed, "pil", **arguments)[0]


def enlarged(image, factor):
    return image.resize((round(image.width * factor), round(image.height * factor)), Image.LANCZOS)


def assert_same(image, expected, within=1):
    assert np.asarray(expected).std() > 2
    np.testing.assert_allclose(np.asarray(image, int), np.asarray(expected), rtol=0, atol=within)
