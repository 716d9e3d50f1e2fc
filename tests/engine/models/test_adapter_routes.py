"""Naming, adding and refusing adapters, and previews, on the demo model."""

import shutil

import numpy as np
import pytest

from engine import Config, StartError
from engine.models.loras import Loras
from launch import generate
from stages.demo import CHECKPOINT
from tests.adapting import as_json, picture, stock_with, write_lora
from tests.serving import assert_error, events, serving, until

REQUEST = {"prompt": "a red circle on a blue background", "num_inference_steps": 8}
KEYS = '[tenants.shop]\nkeys = ["shop"]\nadapters = ["own"]'


@pytest.fixture(scope="module")
def files(tmp_path_factory, door):
    files = tmp_path_factory.mktemp("files")
    (files / "dir").mkdir()
    (files / "keys.toml").write_text(KEYS)
    for seed, name in enumerate(["one", "two"]):
        write_lora(CHECKPOINT, files / f"{name}.safetensors", ["unet"], seed=seed)
    return files


@pytest.fixture(scope="module")
def client(files, door):
    flags = [*door, "--lora-dir", files / "dir", "--lora", f"own={files}/one.safetensors"]
    flags += ["--admin-api-key", "admin", "--keys-file", files / "keys.toml"]
    with serving(*flags, "--state-dir", files / "state", "--max-lora-mb", 8, key="admin") as client:
        yield client


def assert_has_lora(client, name, file):
    [output] = client.generate(**REQUEST, seed=1, lora=name)["outputs"]
    expected = stock_with(CHECKPOINT, REQUEST, 1, loras=[(file, 1, {})])[0] * 255
    np.testing.assert_allclose(np.asarray(client.image(output), float), expected.round(), atol=1)


def test_a_file_that_is_put_into_the_folder_can_be_named_at_once(client, files):
    shutil.copy(files / "one.safetensors", files / "dir" / "My Style v1.5.SAFETENSORS")
    assert_has_lora(client, "My Style v1.5", files / "one.safetensors")

    shutil.copy(files / "two.safetensors", files / "dir" / "My Style v1.5.SAFETENSORS")
    assert_has_lora(client, "My Style v1.5", files / "two.safetensors")
    assert_has_lora(client, "own", files / "one.safetensors")
    until(lambda: client.workers("denoiser")[0]["loras"] == 2)


def test_an_admin_adds_replaces_and_removes_one_and_it_outlives_the_server(client, files):
    route = "/models/demo/loras/new"
    client.put(route, content=(files / "one.safetensors").read_bytes()).raise_for_status()
    assert_has_lora(client, "new", files / "one.safetensors")
    client.put(route, json={"path": str(files / "two.safetensors")}).raise_for_status()
    assert_has_lora(client, "new", files / "two.safetensors")

    restarted = Loras(Config().served[0], files / "state").find("new")
    assert restarted.path.read_bytes() == (files / "two.safetensors").read_bytes()
    assert {"name": "new"} in client.json("/models/demo/loras")["data"]
    with pytest.raises(Exception, match="there is none called 'new'"):
        Loras(Config(model=f"other={CHECKPOINT}").served[0], files / "state").find("new")

    client.delete(route).raise_for_status()
    answer = client.post("/generate", json={**REQUEST, "lora": "new"})
    assert_error(answer, 400, "invalid_request", "lora")
    assert not list((files / "state" / "loras").glob("*/*.safetensors"))


def test_what_cannot_be_added_or_removed_says_why(client, files):
    route, model = "/models/demo/loras/bad", next((CHECKPOINT / "vae").glob("*.safetensors"))
    for body, says in [(b"text", "not a whole safetensors"), (model.read_bytes(), "no LoRA")]:
        assert says in assert_error(client.put(route, content=body), 400, "invalid_request")
    for path in ("/etc/passwd", "/none.safetensors", 7):
        assert_error(client.put(route, json={"path": path}), 400, "invalid_request", "path")
    assert_error(client.put(route, content=bytes(9 * 2**20)), 413, "too_large")
    assert_error(client.put("/models/other/loras/x"), 404, "model_not_found", "model")
    assert_error(client.delete(route), 404, "not_found")
    assert "--lora" in assert_error(client.delete("/models/demo/loras/own"), 400, "invalid_request")
    assert not list((files / "state" / "loras").glob("*/*.part"))
    with pytest.raises(StartError, match=r"--lora x: .* holds no LoRA"):
        Loras(Config(lora={"x": model}).served[0], files / "state")


def test_a_key_uses_only_its_own_adapters_and_adds_none(client):
    shop = {"Authorization": "Bearer shop"}

    assert client.post("/generate", json={**REQUEST, "lora": "own"}, headers=shop).is_success
    answer = client.post("/generate", json={**REQUEST, "lora": "secret"}, headers=shop)
    assert_error(answer, 403, "forbidden", "lora")
    assert_error(client.put("/models/demo/loras/x", headers=shop), 403, "forbidden")


def test_a_lora_for_another_model_is_an_error_and_never_the_base_image(client, files, checkpoint):
    write_lora(checkpoint("flux"), files / "dir" / "flux.safetensors", ["transformer"])

    answer = client.post("/generate", json={**REQUEST, "lora": "flux"})

    assert "match no layer" in assert_error(answer, 400, "invalid_request", "lora")


def test_a_lora_for_another_model_is_refused_at_its_upload(client, checkpoint, tmp_path):
    for family, component in [("flux", "transformer"), ("sdxl", "unet")]:
        file = write_lora(checkpoint(family), tmp_path / "other.safetensors", [component])

        answer = client.put("/models/demo/loras/other", content=file.read_bytes())

        assert "does not suit this model" in assert_error(answer, 400, "invalid_request")
    assert {"name": "other"} not in client.json("/models/demo/loras")["data"]


def test_a_prompts_file_is_made_again_after_its_lora_was_overwritten(client, files, tmp_path):
    (prompts := tmp_path / "prompts.csv").write_text("prompt,lora\na circle,ink\na square,\n")
    flags = ["--url", client.server.url, "--api-key", "admin", "--steps", 2, "--out", tmp_path]
    counts = []
    for name in ("one", "one", "two"):
        shutil.copy(files / f"{name}.safetensors", files / "dir" / "ink.safetensors")
        generate.main(["--prompts", str(prompts), *map(str, flags)])
        counts.append(len(list(tmp_path.glob("*.png"))))

    assert counts == [2, 2, 3]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"lora": "../one"}, "lora"),
        ({"lora": {"name": "own", "target": "vae"}}, "lora"),
        (
            {"lora": "own", "pipeline_args": {"cross_attention_kwargs": {"scale": 2}}},
            "pipeline_args.cross_attention_kwargs",
        ),
        ({"controlnet": "edges"}, "control_image"),
        ({"control_image": picture(0)}, "control_image"),
        ({"mask_image": picture(0)}, "image"),
        ({"image": [picture(0), picture(1)]}, "image"),
        ({"image": picture(0, (1, 1))}, "image"),
        ({"image": picture(0, (64, 64)), "strength": 0.01}, "strength"),
        ({"strength": 0.5}, "strength"),
        ({"pipeline_args": {"clip_skip": 99}}, "clip_skip"),
        ({"pipeline_args": {"timesteps": ["x"]}}, "pipeline_args"),
        ({"scheduler": "Eulr"}, "scheduler"),
        ({"scheduler": "FlowMatchEulerDiscrete"}, "scheduler"),
        ({"scheduler": {"name": "DDIM", "beta_schedule": "odd"}}, "scheduler"),
        (
            {"scheduler": {"name": "DDIM", "num_train_timesteps": 10**9}},
            "scheduler.num_train_timesteps",
        ),
        ({"generator_device": "cuda"}, "generator_device"),
        ({"output_format": "mp4"}, "output_format"),
    ],
)
def test_a_choice_that_does_not_suit_the_model_names_its_field(client, fields, param):
    answer = client.post("/generate", json=as_json(REQUEST | fields))

    assert_error(answer, 400, "invalid_request", param)


@pytest.mark.parametrize("steps", [1, 8])
def test_a_picture_is_fitted_to_the_size_that_is_asked_for(client, steps):
    fields = {**REQUEST, "image": as_json(picture(0, (200, 120))), "size": "50x30"}
    fields["num_inference_steps"] = steps

    assert client.image(client.generate(**fields)["outputs"][0]).size == (50, 30)


@pytest.mark.thorough
def test_previews_show_the_picture_long_before_it_is_done_and_leave_it_as_it_is(client):
    request = {**REQUEST, "num_inference_steps": 200, "seed": 1}

    fields = {**request, "previews": 3, "stream": True}
    with client.stream("POST", "/generate", json=fields) as answer:
        told = list(events(answer))

    previews, [output] = [data for name, data in told if name == "preview"], told[-1][1]["outputs"]
    client.assert_stock(output, CHECKPOINT, request)
    assert 1 <= len(previews) <= 3 and 50 <= previews[0]["step"] < 200
    final = np.asarray(client.image(output), float)
    assert 0 < np.abs(np.asarray(client.image(previews[0]), float) - final).mean() < 25
