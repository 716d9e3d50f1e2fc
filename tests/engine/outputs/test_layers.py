"""A model that takes a picture with its transparency, and makes several outputs of each sample."""

import numpy as np
import pytest

from tests.adapting import as_json
from tests.engine.tenants.accounts import ADMIN, Accounts, used
from tests.families import arguments, assert_matches, stock
from tests.serving import assert_error, events, serving

pytestmark = pytest.mark.thorough

FAMILY = "qwen_image_layered"
REQUEST = arguments(FAMILY, num_inference_steps=3)
FIELDS = as_json({name: value for name, value in REQUEST.items() if name != "layers"})
TWO_LAYERS = FIELDS | {"pipeline_args": {"layers": 2}}


@pytest.fixture(scope="module")
def accounts(tmp_path_factory):
    with Accounts(tmp_path_factory.mktemp("keys")) as accounts:
        yield accounts


@pytest.fixture(scope="module")
def client(checkpoint, accounts):
    with serving("--model", checkpoint(FAMILY), *accounts.flags, key=ADMIN) as client:
        yield client


def test_each_layer_is_an_output_with_stocks_colours_and_transparency(client, checkpoint):
    outputs = client.generate(**TWO_LAYERS, n=2, seed=5)["outputs"]

    assert [output["seed"] for output in outputs] == [5, 5, 6, 6]
    layers = [layer for seed in (5, 6) for layer in stock(checkpoint(FAMILY), REQUEST, seed)[0]]
    for output, layer in zip(outputs, layers, strict=True):
        assert_matches(np.asarray(client.image(output)) / 255, layer)


def test_a_quota_of_outputs_counts_the_layers_beforehand(client, accounts):
    tenant = accounts.client(client, max_outputs_per_day=3)

    refused = tenant.post("/jobs", json=FIELDS)
    assert "the job has 4" in assert_error(refused, 429, "quota_exceeded")
    first = tenant.submit(**TWO_LAYERS)
    assert_error(tenant.post("/jobs", json=TWO_LAYERS), 429, "quota_exceeded")

    assert len(tenant.ended(first)["outputs"]) == used(tenant, "outputs") == 2


def test_a_large_photo_is_not_taken_for_one_to_upscale(client):
    photo = as_json(REQUEST["image"].convert("RGB").resize((2000, 500)))

    outputs = client.generate(**TWO_LAYERS | {"image": photo})["outputs"]

    assert [(output["width"], output["height"]) for output in outputs] == [(1280, 320)] * 2


def test_layers_have_previews(client):
    fields = TWO_LAYERS | {"stream": True, "previews": 8, "num_inference_steps": 100}

    with client.stream("POST", "/generate", json=fields) as answer:
        preview = next(data for name, data in events(answer) if name == "preview")

    assert client.image(preview).mode == "RGBA"


@pytest.mark.parametrize(
    ("fields", "param"),
    [({"pipeline_args": {"layers": 0}}, "pipeline_args.layers"), ({"then": [{}]}, "then[0]")],
)
def test_what_layers_cannot_do_is_refused(client, fields, param):
    assert_error(client.post("/jobs", json=FIELDS | fields), 400, "invalid_request", param)
