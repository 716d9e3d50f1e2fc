"""Models that take no prompt, over HTTP."""

import re
import subprocess

import openai
import pytest
from PIL import Image

from tests.adapting import as_json, picture
from tests.families import assert_image_is_stock
from tests.serving import FUSED, assert_error, serving

pytestmark = pytest.mark.thorough

STEPS = {"num_inference_steps": 4}


@pytest.fixture(scope="module")
def client(checkpoint):
    models = [f"--model={name}={checkpoint(name)}" for name in ("dit", "ddpm", "super_resolution")]
    with serving(*models, *FUSED) as client:
        yield client


@pytest.mark.parametrize(
    "fields", [{"class_label": 7}, {"pipeline_args": {"class_labels": [7]}}], ids=str
)
def test_a_class_conditional_model_gives_stocks_picture(client, checkpoint, fields):
    for output in client.generate(**fields, **STEPS, n=2)["outputs"]:
        client.assert_stock(output, checkpoint("dit"), {"class_labels": [7], **STEPS})


def test_an_upscaler_makes_its_multiple_of_the_picture(client, checkpoint):
    request = {"image": picture(0), **STEPS}

    [output] = client.generate(model="super_resolution", **as_json(request))["outputs"]

    assert (output["width"], output["height"]) == (64, 64)
    client.assert_stock(output, checkpoint("super_resolution"), request)


def test_openais_client_asks_with_an_empty_prompt_and_the_models_own_size(api):
    made = api.images.generate(model="ddpm", prompt="", size="16x16", extra_body=STEPS)

    assert len(made.data) == 1
    with pytest.raises(openai.BadRequestError, match="DDPMPipeline does not take this"):
        api.images.generate(model="ddpm", prompt="a cat")


@pytest.mark.parametrize(
    ("fields", "param", "says"),
    [
        ({}, "class_label", "needs one, from 0 to 1000"),
        ({"class_label": 1001}, "class_label", "from 0 to 1000"),
        ({"pipeline_args": {"class_labels": [-1]}}, "pipeline_args.class_labels", "from 0 to"),
        ({"pipeline_args": {"class_labels": [1, 2]}}, "pipeline_args.class_labels", "one whole"),
        ({"class_label": 1, "prompt": "a cat"}, "prompt", "does not take this"),
        ({"model": "ddpm", "class_label": 1}, "class_label", "does not take this"),
        ({"model": "ddpm", "size": "64x64"}, "size", "can only make 16x16"),
        ({"model": "super_resolution"}, "image", "needs one"),
        (
            {"model": "super_resolution", "image": as_json(picture(0)), "size": "32x32"},
            "size",
            "can only make 64x64",
        ),
    ],
)
def test_what_such_a_model_cannot_do_is_refused_by_field(client, fields, param, says):
    assert says in assert_error(
        client.post("/generate", json=fields), 400, "invalid_request", param
    )


def test_the_banner_gives_the_defaults_and_a_request_that_works(client, checkpoint, tmp_path):
    banner = client.server.banner
    command = re.search(r"curl .*", banner)[0].replace("}", ', "seed": 0}')

    subprocess.run(f"{command} --fail --noproxy '*'", shell=True, check=True, cwd=tmp_path)

    assert "ddpm takes 1000 steps at 16x16" in banner and "dit takes 50 steps at 32x32" in banner
    made = Image.open(tmp_path / "out.png")
    assert_image_is_stock(made, checkpoint("dit"), {"class_labels": [0]}, 0)
