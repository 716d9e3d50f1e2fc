"""A real server whose model is larger than its memory budget."""

import os
import signal

import pytest

from tests.families import arguments
from tests.launch.commands import launch
from tests.offloading import size_of
from tests.serving import QUICK_PINGS, serving, until

pytestmark = pytest.mark.thorough

REQUEST = arguments("flux", num_inference_steps=4)
LONG = arguments("flux", num_inference_steps=60)


@pytest.fixture(scope="module")
def folder(checkpoint):
    return checkpoint("deep_flux")


@pytest.fixture(scope="module")
def budget(folder):
    return size_of(folder) / 2.5


@pytest.fixture(scope="module")
def client(folder, budget):
    flags = ["--model", folder, "--memory-budget", budget / 1e9, "--max-batch-size", 2]
    with serving(*flags, *QUICK_PINGS, ray=True) as client:
        yield client


def past_step(client, job, step):
    until(lambda: client.job(job)["progress"]["step"] > step)


def test_it_starts_with_no_further_flag_and_prints_its_plan(client, folder, budget):
    for output in client.generate(**REQUEST, n=2)["outputs"]:
        client.assert_stock(output, folder, REQUEST)

    [worker] = until(lambda: [w for w in client.workers() if w["resident_bytes"]])
    assert worker["resident_bytes"] <= budget < worker["weight_bytes"] / 2.5
    assert "2" in until(lambda: (sizes := client.workers()[0]["batches"]).get("2") and sizes)
    denoiser, encoders, vae = client.json("/status")["models"][0]["fit"]
    assert "each pass streams" in denoiser and "takes turns" in encoders and "takes turns" in vae
    assert denoiser in client.server.banner


def test_a_preempted_sample_and_an_urgent_one_are_both_stocks(client, folder):
    job = client.submit(**LONG, n=2)
    past_step(client, job, 2)

    urgent = client.generate(**REQUEST, priority=5)

    client.assert_stock(urgent["outputs"][0], folder, REQUEST)
    for output in client.reached(job, "succeeded")["outputs"]:
        client.assert_stock(output, folder, LONG)
    assert client.workers()[0]["preemptions"]


def test_a_killed_worker_is_replaced_within_the_same_budget(client, folder, budget):
    job = client.submit(**LONG)
    past_step(client, job, 5)

    os.kill(client.workers()[0]["pid"], signal.SIGKILL)

    ended = client.reached(job, "succeeded")
    client.assert_stock(ended["outputs"][0], folder, LONG)
    assert len(ended["failovers"]) == 1
    assert until(lambda: client.workers()[0]["resident_bytes"]) <= budget


def test_pools_that_were_asked_for_stay_and_share_the_budget(folder, budget):
    flags = ["--model", folder, "--encoders", 1, "--decoders", 1, "--memory-budget", budget / 1e9]

    with serving(*flags, *QUICK_PINGS) as client:
        client.assert_stock(client.generate(**REQUEST)["outputs"][0], folder, REQUEST)

        held = until(
            lambda: all(sizes := [w["resident_bytes"] for w in client.workers()]) and sizes
        )
        assert len(held) == 3 and sum(held) <= budget


def test_without_offloading_it_is_refused(folder, budget, tmp_path):
    flags = ["--model", folder, "--memory-budget", budget / 1e9, "--executor", "local"]

    done = launch("serve", "--port", 0, "--state-dir", tmp_path, *flags, "--offload", "None")

    assert done.returncode == 1 and "but --memory-budget is" in done.stderr.splitlines()[-1]
