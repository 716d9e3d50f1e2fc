"""What was at one place in an upload is at the same place in the output, on the demo model."""

import random

import numpy as np
import pytest
import torch
from diffusers import StableDiffusionInpaintPipeline
from PIL import Image, ImageDraw

from stages.demo import CHECKPOINT, scenes
from tests.adapting import as_json, left_half, picture
from tests.pictures import distance
from tests.serving import FUSED, assert_error, serving

REQUEST = {"prompt": "a red square on a blue background", "num_inference_steps": 10, "seed": 1}


@pytest.fixture(scope="module")
def client():
    with serving(*FUSED) as client:
        yield client


def made(client, **fields):
    return client.image(client.generate(**as_json(REQUEST | fields))["outputs"][0])


def square_at(size, x, y):
    image = Image.new("RGB", size, scenes.COLOURS["blue"])
    box = [
        side * (at + end) for end in (-0.13, 0.13) for side, at in zip(size, (x, y), strict=True)
    ]
    ImageDraw.Draw(image).rectangle(box, scenes.COLOURS["red"])
    return image


def centre_of_red(image):
    """As shares of the width and the height."""
    levels = np.asarray(image, int)
    rows, columns = np.nonzero(levels[..., 0] > levels[..., 2])
    return (np.array([columns.mean(), rows.mean()]) + 0.5) / image.size


@pytest.mark.parametrize("seed", range(24))
def test_a_square_keeps_its_place_in_every_task_and_at_any_size(client, seed):
    rng = random.Random(seed)
    size = rng.randint(49, 90), rng.randint(49, 90)
    upload = square_at(size, rng.choice([0.2, 0.8]), rng.choice([0.2, 0.8]))
    width, height = rng.randint(49, 90), rng.randint(49, 90)
    sides = rng.choice(
        [{}, {"size": size}, {"size": size}, {"size": (width, height)}, {"width": width}]
    )
    # The mask is of another size than the image, and repaints a speck in the middle.
    mask = Image.new("L", (32, 32))
    mask.paste(255, (15, 15, 17, 17))
    task = {"mask_image": mask} if seed % 2 else {}

    output = made(client, image=upload, strength=0.1, **task, **sides)

    assert output.size == sides.get("size", (sides.get("width", output.width), output.height))
    moved = (centre_of_red(output) - centre_of_red(upload)) * output.size
    # The demo's VAE, which has one latent for four pixels, moves an edge by about one.
    assert np.abs(moved).max() < 1.25


def test_the_source_survives_a_low_strength_and_the_unpainted_half_an_inpainting(client):
    upload = square_at((64, 64), 0.75, 0.5)
    right = (36, 0, 64, 64)

    assert distance(made(client, image=upload, strength=0.1), upload) < 6
    inpainted = made(client, image=upload, mask_image=left_half((64, 64)))
    assert distance(inpainted.crop(right), upload.crop(right)) < 10


def test_keep_unmasked_pastes_the_upload_back_exactly(client):
    fields = {"image": picture(0, (58, 75)), "mask_image": left_half((58, 75)), "size": "58x75"}

    plain, kept = (np.asarray(made(client, **fields, keep_unmasked=on)) for on in (False, True))

    assert (kept[:, 29:] == np.asarray(fields["image"])[:, 29:]).all()
    assert (kept[:, :29] == plain[:, :29]).all() and (kept != plain).any()
    answer = client.post("/generate", json=REQUEST | {"keep_unmasked": True})
    assert_error(answer, 400, "invalid_request", "keep_unmasked")


@pytest.mark.parametrize("sides", [{}, {"width": 48, "height": 48}])
def test_padding_mask_crop_gives_stocks_picture_at_the_uploads_size(client, sides):
    upload, mask = picture(0, (150, 101)), Image.new("L", (150, 101))
    mask.paste(255, (90, 20, 120, 60))
    stock = StableDiffusionInpaintPipeline.from_pretrained(CHECKPOINT)
    settings = {"num_inference_steps": 10, "generator": torch.Generator().manual_seed(1), **sides}
    [expected] = stock(REQUEST["prompt"], upload, mask, padding_mask_crop=8, **settings).images

    output = made(
        client, image=upload, mask_image=mask, pipeline_args={"padding_mask_crop": 8}, **sides
    )

    assert output.size == upload.size
    np.testing.assert_allclose(np.asarray(output, int), np.asarray(expected, int), atol=1)
