"""Requests as people bring them from other tools and from Python, on the demo model."""

import base64
import importlib.util
import io

import numpy as np
import pytest
import torch
from diffusers import DPMSolverMultistepScheduler, StableDiffusionPipeline
from safetensors.torch import load_file, save_file

from engine import Client, Engine, JobError
from stages.demo import CHECKPOINT
from tests.adapting import as_json, picture, stock_with, write_kohya_lora, write_lora
from tests.families import assert_matches
from tests.pictures import saved
from tests.serving import assert_error, serving

REQUEST = {"prompt": "a red circle on a blue background", "num_inference_steps": 6}


@pytest.fixture(scope="module")
def loras(tmp_path_factory):
    return tmp_path_factory.mktemp("loras")


@pytest.fixture(scope="module")
def client(loras):
    with serving("--lora-dir", loras, "--allowed-host", "Host.Docker.Internal:8000") as client:
        yield client


def pixels(client, **fields):
    [output] = client.generate(**REQUEST | fields, seed=1)["outputs"]
    return np.asarray(client.image(output))[None] / 255


def refusal(client, param, **fields):
    """At `/jobs`, where a request that only fails later is a 202."""
    answer = client.post("/jobs", json=as_json(REQUEST | fields))
    return assert_error(answer, 400, "invalid_request", param)


@pytest.mark.parametrize(
    ("name", "scheduler", "options"),
    [
        ("Euler", "EulerDiscrete", {}),
        ("Euler a", "EulerAncestralDiscrete", {}),
        ("euler_ancestral", "EulerAncestralDiscrete", {}),
        ("dpmpp_2m", "DPMSolverMultistep", {}),
        ("dpmpp_2m_sde_gpu", "DPMSolverMultistep", {"algorithm_type": "sde-dpmsolver++"}),
        ("uni_pc", "UniPCMultistep", {}),
    ],
)
def test_a_samplers_usual_name_gives_that_sampler(client, name, scheduler, options):
    expected = stock_with(CHECKPOINT, REQUEST, 1, scheduler=(f"{scheduler}Scheduler", options))

    assert_matches(pixels(client, scheduler=name), expected)


def test_karras_sigmas_work_even_where_stock_runs_past_their_end(client, monkeypatch):
    karras = "DPMSolverMultistepScheduler", {"use_karras_sigmas": True}
    with pytest.raises(IndexError):
        stock_with(CHECKPOINT, REQUEST, 1, scheduler=karras)
    monkeypatch.setattr(DPMSolverMultistepScheduler, "index_for_timestep", lambda *_: 0)

    expected = stock_with(CHECKPOINT, REQUEST, 1, scheduler=karras)

    assert_matches(pixels(client, scheduler="DPM++ 2M Karras"), expected)


def test_a_scheduler_that_is_not_there_says_what_would_help(client):
    assert "did you mean Euler a?" in refusal(client, "scheduler", scheduler="Eular a")
    assert "no Euler a with karras" in refusal(client, "scheduler", scheduler="Euler a Karras")
    for name in () if importlib.util.find_spec("torchsde") else ("DPMSolverSDE", "DPM++ SDE"):
        assert "pip install torchsde" in refusal(client, "scheduler", scheduler=name)


def test_another_tools_name_for_a_field_points_to_ours(client):
    assert "did you mean guidance_scale?" in refusal(client, "cfg_scale", cfg_scale=7)
    assert "did you mean scheduler?" in refusal(client, "sampler_name", sampler_name="Euler")


@pytest.mark.parametrize("strength", [0, 0.1])
def test_a_strength_that_leaves_no_step_is_refused_before_it_is_queued(client, strength):
    refusal(client, "strength", image=picture(0), strength=strength)


def test_clip_skip_gives_the_picture_of_an_earlier_layer(client):
    stock = StableDiffusionPipeline.from_pretrained(CHECKPOINT)
    # Stock itself looks for this under transformers 4's name.
    vars(stock.text_encoder)["text_model"] = stock.text_encoder
    generator = torch.Generator().manual_seed(1)
    expected = stock(**REQUEST, clip_skip=1, generator=generator, output_type="np")[0]

    assert_matches(pixels(client, clip_skip=1), expected)
    assert_matches(pixels(client, pipeline_args={"clip_skip": 1}), expected)
    assert np.abs(pixels(client) - expected).max() > 2 / 255
    answer = client.post("/generate", json=REQUEST | {"clip_skip": 30})
    assert_error(answer, 400, "invalid_request", "clip_skip")


def assert_takes_python_values(maker, tmp_path):
    def made(**fields):
        return maker.generate(**REQUEST | {"seed": 1} | fields).outputs[0]

    first = made()
    (path := tmp_path / "first.png").write_bytes(first.data)
    expected = made(image=base64.b64encode(first.data).decode(), strength=0.5).data
    array = np.asarray(first.image)
    ways = first, first.image, first.data, path, io.BytesIO(saved(first.image)), array, array / 255

    for image in (*ways, [first], base64.b64encode(first.data)):
        assert made(image=image, strength=np.float32(0.5), seed=np.int64(1)).data == expected
    for bad in (tmp_path / "none.png", object()):
        with pytest.raises(JobError) as error:
            made(image=bad)
        assert (error.value.code, error.value.param) == ("invalid_request", "image")


def test_the_client_takes_pictures_and_numbers_as_python_has_them(client, tmp_path):
    with Client(client.server.url) as maker:
        assert_takes_python_values(maker, tmp_path)


@pytest.mark.thorough
@pytest.mark.usefixtures("forked")
def test_so_does_an_engine(tmp_path):
    with Engine(encoders=0, decoders=0) as engine:
        assert_takes_python_values(engine, tmp_path)


def test_what_diffusers_warns_of_reaches_that_job_every_time_and_no_other(client):
    ignored = {"cross_attention_kwargs": {"unheard_of": 1}}
    for _ in range(2):
        [warning] = client.generate(**REQUEST, pipeline_args=ignored)["warnings"]
        assert "unheard_of" in warning and "will be ignored" in warning
        assert client.generate(**REQUEST)["warnings"] == []
    [once] = client.generate(prompt="a red circle " * 20, num_inference_steps=1)["warnings"]
    assert "cut short" in once


def test_what_is_left_out_of_a_lora_is_named_on_every_job_and_at_its_upload(client, loras):
    file = write_kohya_lora(CHECKPOINT, loras / "odd.safetensors", {"unet": "lora_unet"})
    weights = {key: value.clone() for key, value in load_file(file).items()}
    alphas = (key for key in weights if key.endswith(".alpha"))
    strange = {key.replace("alpha", "oft_blocks"): torch.ones(2) for key in alphas}
    cores = {k.replace("lora_up", "lora_mid"): torch.eye(4) for k in weights if "lora_up" in k}
    save_file(weights | cores | strange, file)

    uploaded = client.put("/models/demo/loras/again", content=file.read_bytes()).json()

    assert "oft_blocks, are of another kind, and were left out" in uploaded["warnings"][0]
    for name in ("odd", "odd", "again"):
        first, *_ = client.generate(**REQUEST, lora=name)["warnings"]
        assert first == f"lora: {name!r}: {uploaded['warnings'][0]}"
    write_lora(CHECKPOINT, loras / "whole.safetensors", ["unet", "text_encoder"])
    assert client.generate(**REQUEST, lora="whole")["warnings"] == []
    assert client.generate(**REQUEST, lora=["whole", "whole"])["warnings"] == []


def test_an_adapter_that_is_not_served_is_named_for_what_it_is(client, loras):
    save_file({"lora_unet_mid.oft_blocks": torch.ones(2, 2)}, loras / "oft.safetensors")

    assert "holds OFT weights" in refusal(client, "lora", lora="oft")


@pytest.mark.parametrize("route", ["/jobs", "/v1/images/generations"])
def test_a_body_of_very_many_parts_is_refused_on_its_size(client, route):
    many = {str(number): 0 for number in range(200_000)}
    for fields in ({"metadata": many}, {"pipeline_args": {"sigmas": [1] * 200_000}}, many):
        answer = client.post(route, json=REQUEST | fields)

        assert "more than 100000 parts" in assert_error(answer, 400, "invalid_request")


def test_a_host_that_was_allowed_is_let_in_and_the_refusal_of_another_says_how(client):
    assert client.get("/status", headers={"Host": "host.docker.internal:8000"}).is_success

    answer = client.get("/status", headers={"Host": "webui.lan"})

    assert "--allowed-host webui.lan" in assert_error(answer, 403, "forbidden")


def test_paging_goes_on_from_a_job_that_was_deleted(client):
    oldest, newest = (client.generate(**REQUEST)["id"] for _ in range(2))
    client.delete(f"/jobs/{newest}")

    assert client.json("/jobs", after=newest, limit=1)["data"][0]["id"] == oldest
