"""A checkpoint as its authors published it, served by its hub id.

`make test` has it downloaded before the tests start, which need no network.
"""

import os
import signal

import diffusers
import numpy as np
import pytest
import torch
from huggingface_hub import try_to_load_from_cache
from PIL import Image

from benchmarks.harness.workloads import PUBLISHED
from tests.launch.commands import launch
from tests.serving import serving, until

pytestmark = pytest.mark.slow

OFFLINE = {"HF_HUB_OFFLINE": "1"}


@pytest.fixture(scope="module")
def stock():
    if not try_to_load_from_cache(PUBLISHED, "diffusion_pytorch_model.safetensors"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{PUBLISHED} is not downloaded")
    pipeline = diffusers.DiffusionPipeline.from_pretrained(PUBLISHED, local_files_only=True)
    pipeline.set_progress_bar_config(disable=True)
    config = pipeline.scheduler.config

    def generate(steps, seed, scheduler="DDPMScheduler"):
        pipeline.scheduler = getattr(diffusers, scheduler).from_config(config)
        generator = torch.Generator("cpu").manual_seed(seed)
        return pipeline(num_inference_steps=steps, generator=generator).images[0]

    return generate


@pytest.fixture(scope="module")
def client(stock):
    pools = ["--encoders", 1, "--denoisers", 2, "--decoders", 1]
    with serving("--model", PUBLISHED, *pools, env=OFFLINE, ray=True) as client:
        yield client


def assert_same(image, expected):
    assert np.asarray(expected).std() > 2
    np.testing.assert_allclose(np.asarray(image, float), np.asarray(expected, float), atol=1)


@pytest.mark.thorough
def test_it_splits_resumes_and_takes_turns(client):
    [model] = client.json("/status")["models"]

    assert (model["pipeline"], model["split"]) == ("DDPMPipeline", True)
    assert not (model["why_not_resume"] or model["why_not_interleave"])
    assert (model["default_size"], model["default_steps"]) == ([32, 32], 1000)


@pytest.mark.parametrize("scheduler", [None, "DDIMScheduler"])
def test_it_gives_stocks_pixels(client, stock, scheduler):
    job = client.generate(num_inference_steps=4, seed=7, n=2, scheduler=scheduler)

    for seed, output in enumerate(job["outputs"], 7):
        assert_same(client.image(output), stock(4, seed, scheduler or "DDPMScheduler"))


@pytest.mark.thorough
def test_it_gives_stocks_pixels_across_a_killed_denoiser(client, stock):
    job = client.submit(num_inference_steps=60, seed=3)
    until(lambda: (client.job(job)["progress"] or {}).get("step", 0) >= 30)
    [busy] = [worker for worker in client.workers("denoiser") if worker["active"]]

    os.kill(busy["pid"], signal.SIGKILL)

    done = client.ended(job)
    [failover] = done["failovers"]
    assert failover["worker"] == busy["id"] and failover["steps_lost"] < 30
    assert_same(client.image(done["outputs"][0]), stock(60, 3))


def test_generate_needs_no_prompt(client, stock, tmp_path):
    file = tmp_path / "out.png"

    done = launch("generate", "--url", client.server.url, "--steps", 2, "--seed", 1, "-o", file)

    assert done.returncode == 0, done.stderr
    assert_same(Image.open(file), stock(2, 1))
