"""The same pools as threads of one process."""

import gc
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from engine import Engine
from stages.model.model import Model
from tests.adapting import stock_with
from tests.families import arguments, assert_image_is_stock, assert_matches
from tests.launch.commands import assert_one_line, launch
from tests.serving import QUICK_PINGS, serving, until

REQUEST = {"prompt": "a cat", "num_inference_steps": 12, "width": 32, "height": 32}
WITHOUT_RAY = """
import sys
sys.modules["ray"] = None
from engine import Engine
with Engine(sys.argv[1], executor="local") as engine:
    print(*engine.generate("a cat", num_inference_steps=2, size=32).outputs[0].workers)
"""


@pytest.fixture(scope="module")
def server(checkpoint):
    flags = ["--model", checkpoint("faulty"), "--trust-remote-code", "--denoisers", 2]
    with serving(*flags, "--stall-timeout", 2, *QUICK_PINGS) as client:
        yield client


@pytest.fixture
def client(server):
    until(server.all_ready)
    return server


@pytest.mark.thorough
def test_it_serves_on_a_machine_without_ray(checkpoint):
    printed = subprocess.check_output([sys.executable, "-c", WITHOUT_RAY, checkpoint("flux")])

    assert printed.split() == [b"encoder-0", b"denoiser-0", b"decoder-0"]


def test_it_cannot_join_a_cluster():
    done = launch("serve", "--port", 0, "--executor", "local", "--ray-address", "auto")

    assert_one_line(done, "--ray-address needs --executor ray")


def test_workers_that_draw_from_the_processs_generator_at_once_each_match_stock(checkpoint):
    """FLUX's scheduler is not given the sample's generator, and draws noise at every step."""
    folder, request = checkpoint("flux"), arguments("flux", num_inference_steps=30)
    scheduler = "FlowMatchEulerDiscreteScheduler", {"stochastic_sampling": True}
    fields = {**request, "scheduler": {"name": scheduler[0], **scheduler[1]}}

    with serving("--model", folder, "--denoisers", 3) as client:
        outputs = client.generate(**fields, n=6, seed=0)["outputs"]

        assert len({output["workers"][1] for output in outputs}) == 3
        for output in outputs:
            [expected] = stock_with(folder, request, output["seed"], scheduler=scheduler)
            assert_matches(np.asarray(client.image(output)) / 255, expected)


def test_a_drained_worker_hands_its_sample_to_another_thread(client, arm, assert_stock):
    gate, request = arm("unet", "wait"), {**REQUEST, "num_inference_steps": 60}
    job = client.submit(**request)
    [drained] = until(lambda: [worker for worker in client.workers("denoiser") if worker["active"]])

    client.post(f"/workers/{drained['id']}/drain").raise_for_status()
    gate.unlink()

    assert_stock(done := client.ended(job), request)
    assert len(done["outputs"][0]["workers"]) == 4 and done["failovers"] == []


def test_only_the_worker_that_hangs_is_blamed_and_its_job_goes_on(client, arm, assert_stock):
    before = {worker["id"]: worker["restarts"] for worker in client.workers()}
    gate, job = arm("unet", "wait"), client.submit(**REQUEST)
    [hung] = until(lambda: [worker for worker in client.workers("denoiser") if worker["active"]])
    behind = client.submit(**{**REQUEST, "prompt": "it waits for the encoder's turn"})

    [failover] = until(lambda: client.job(job)["failovers"])
    gate.unlink()

    assert_stock(client.ended(job), REQUEST)
    assert "did not move" in failover["reason"] and client.ended(behind)["failovers"] == []
    assert [w["id"] for w in client.workers() if w["restarts"] > before[w["id"]]] == [hung["id"]]


@pytest.mark.thorough
def test_a_poisoned_device_ends_the_server_and_its_job_runs_after_a_restart(
    checkpoint, arm, tmp_path
):
    flags = ["--model", checkpoint("faulty"), "--trust-remote-code", "--state-dir", tmp_path]
    with serving(*flags) as client:
        arm("unet", "poison", 5)
        job = client.submit(**REQUEST)

        assert client.server.process.wait(60) == 1

    with serving(*flags) as client:
        client.assert_stock(client.ended(job)["outputs"][0], checkpoint("sd"), REQUEST)


def test_an_engine_leaves_no_thread_no_model_and_the_programs_own_noise(checkpoint):
    def models():
        gc.collect()
        return sum(type(thing) is Model for thing in gc.get_objects())

    folder, request = checkpoint("flux"), arguments("flux")
    threads, before = set(threading.enumerate()), models()

    with Engine(folder, executor="local", denoisers=2) as engine:
        until(lambda: all(worker["state"] == "ready" for worker in engine.status()["workers"]))
        torch.manual_seed(5)
        noise = torch.get_rng_state()
        with ThreadPoolExecutor() as callers:
            jobs = list(callers.map(lambda seed: engine.generate(**request, seed=seed), range(4)))
        until(lambda: torch.get_rng_state().equal(noise), seconds=10)
        assert models() == before + 4

    until(lambda: not {t.name for t in set(threading.enumerate()) - threads} & {"model", "worker"})
    assert models() <= before
    assert_image_is_stock(jobs[3].outputs[0].image, folder, request, 3)
