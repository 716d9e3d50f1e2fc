"""Workers that die, freeze, hang or run out of memory, on one server that lives through it all."""

import os
import signal
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest
import torch

from benchmarks.harness.server import family_of
from tests.families import stock_pipeline
from tests.faulty_pipeline import SLOW_SECONDS
from tests.serving import FUSED, QUICK_PINGS, assert_error, serving, survivors, until

REQUEST = {"prompt": "a cat", "num_inference_steps": 12, "width": 32, "height": 32}
LONG = {**REQUEST, "num_inference_steps": 200}


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return tmp_path_factory.mktemp("log") / "log"


@pytest.fixture(scope="module")
def server(checkpoint, log):
    flags = ["--model", checkpoint("faulty"), "--trust-remote-code", "--denoisers", 2]
    flags += ["--batch-tokens", 10**6, "--stall-timeout", 3, *QUICK_PINGS]
    with log.open("w") as stderr, serving(*flags, ray=True, stderr=stderr) as client:
        yield client


@pytest.fixture
def client(server):
    """The pools are whole and of their first size, whatever the last test did to them."""
    server.patch("/pools", json={"denoisers": 2}).raise_for_status()
    until(lambda: len(server.workers()) == 4 and server.all_ready())
    return server


def pids(client):
    return {worker["id"]: worker["pid"] for worker in client.workers()}


def test_a_denoiser_killed_at_step_150_of_200_costs_only_some_steps(client, arm, assert_stock):
    arm("unet", "die", 150)

    job = client.generate(**LONG)

    assert_stock(job, LONG)
    [failover] = job["failovers"]
    _, first, second, _ = job["outputs"][0]["workers"]
    assert failover["worker"] == first != second and "died" in failover["reason"]
    assert failover["steps_lost"] < 100 and failover["resumed_after"] > 0
    assert client.job(job["id"])["failovers"] == [failover]
    until(client.all_ready)
    assert first in {o["workers"][1] for o in client.generate(**REQUEST, n=2)["outputs"]}


def test_jobs_wait_while_a_pool_is_empty_and_a_worker_that_cannot_start_says_why(
    client, arm, assert_stock
):
    arm("encoder", "die")
    fire, request = arm("load", "fails"), {**REQUEST, "prompt": "not in the prompt cache"}

    job = client.submit(**request)

    until(lambda: "the disk is on fire" in (client.workers("encoder")[0]["error"] or ""))
    assert_error(client.get("/health"), 503, "unavailable")
    assert client.get("/live").is_success and client.job(job)["status"] == "queued"
    fire.unlink()
    assert_stock(client.ended(job), request)
    assert client.get("/health").is_success and client.workers("encoder")[0]["error"] is None


def test_a_poisoned_device_costs_its_worker_and_not_the_job(client, arm, assert_stock):
    before = pids(client)
    arm("unet", "poison", 5)
    arm("vae", "poison")

    job = client.generate(**REQUEST)

    assert_stock(job, REQUEST)
    assert [failover["worker"][:7] for failover in job["failovers"]] == ["denoise", "decoder"]
    for failover in job["failovers"]:
        assert "illegal memory access" in failover["reason"]
        until(lambda failover=failover: not psutil.pid_exists(before[failover["worker"]]))


def test_a_frozen_worker_becomes_suspect_and_is_then_replaced(client, arm, assert_stock):
    arm("unet", "freeze", 5)

    job = client.submit(**REQUEST)

    [frozen] = until(lambda: [w for w in client.workers() if w["state"] == "suspect"])
    assert frozen["id"] not in str(client.generate(**REQUEST, n=2)["outputs"])
    assert_stock(client.ended(job), REQUEST)
    assert "stopped answering" in client.job(job)["failovers"][0]["reason"]
    until(lambda: not psutil.pid_exists(frozen["pid"]))


def test_a_worker_that_answers_while_its_model_hangs_is_replaced(client, arm, assert_stock):
    before = pids(client)
    arm("unet", "hang", 5)

    job = client.generate(**REQUEST)

    assert_stock(job, REQUEST)
    [failover] = job["failovers"]
    assert "did not move for 3 s" in failover["reason"]
    until(lambda: not psutil.pid_exists(before[failover["worker"]]))


@pytest.mark.thorough
def test_a_long_step_and_a_compilation_are_no_stalls(client, arm, assert_stock):
    before, jobs = pids(client), []
    for component, fault in [("unet", "crawl"), ("encoder", "compile")]:
        file = arm(component, fault)
        jobs.append(client.submit(**{**REQUEST, "prompt": fault}))
        until(lambda file=file: not file.exists())

    for job, prompt in zip(jobs, ["crawl", "compile"], strict=True):
        assert_stock(client.ended(job), {**REQUEST, "prompt": prompt})
        assert client.job(job)["timings"]["total"] > SLOW_SECONDS
    assert pids(client) == before


@pytest.mark.thorough
def test_a_cursor_that_cannot_be_saved_costs_no_worker(client, arm, assert_stock, log):
    before = pids(client)
    arm("unet", "die", 10**6)  # which only slows it down

    request = {**LONG, "prompt": "unpicklable"}

    assert_stock(client.generate(**request), request)
    assert "could not save a cursor" in log.read_text() and pids(client) == before


@pytest.mark.slow
def test_a_job_that_kills_its_workers_fails_and_its_batch_mates_do_not(client, assert_stock):
    mates = client.submit(**LONG, n=2)
    client.reached(mates, "running")

    answer = client.post("/generate", json={**REQUEST, "prompt": "die"})

    assert "3 workers were lost" in assert_error(answer, 500, "generation_failed")
    assert_stock(client.ended(mates), LONG)
    assert client.job(mates)["failovers"]


def test_an_image_too_large_for_the_vae_is_decoded_in_tiles(client, arm, assert_stock, checkpoint):
    large = {**REQUEST, "width": 80, "height": 80}
    vae = stock_pipeline(checkpoint("sd"), torch.float32, "cpu").vae
    arm("vae", "memory", 4 * vae.tile_latent_min_size**2)

    job, small = client.generate(**large), client.generate(**REQUEST)

    assert "tiles" in job["warnings"][0] and small["warnings"] == []
    assert_stock(small, REQUEST)
    vae.enable_tiling()
    try:
        assert_stock(job, large)
    finally:
        vae.disable_tiling()


@pytest.mark.thorough
def test_out_of_memory_splits_the_batch_and_fails_only_what_cannot_fit_alone(
    client, arm, assert_stock
):
    before, request = pids(client), {**REQUEST, "num_inference_steps": 50}
    two_samples = 2 * 2 * 4 * 16 * 16
    arm("unet", "memory", two_samples)
    crowd = client.submit(**request, n=8)
    client.reached(crowd, "running")

    answer = client.post("/generate", json={**REQUEST, "width": 64, "height": 64})

    assert_error(answer, 500, "out_of_memory")
    assert_stock(client.ended(crowd), request)
    assert_stock(client.generate(**REQUEST), REQUEST)
    until(lambda: all(w["batch_tokens"] < 2000 for w in client.workers("denoiser")))
    assert pids(client) == before
    for worker in client.workers("denoiser"):  # Their replacements have the usual limit.
        client.post(f"/workers/{worker['id']}/drain").raise_for_status()


def test_a_drained_workers_sample_moves_without_losing_a_step(client, arm, assert_stock):
    gate, request = arm("unet", "wait"), {**REQUEST, "num_inference_steps": 60}
    job = client.submit(**request)
    [drained] = until(lambda: [worker for worker in client.workers("denoiser") if worker["active"]])

    status = client.post(f"/workers/{drained['id']}/drain").raise_for_status().json()

    assert [w["id"] for w in status["workers"] if w["state"] == "draining"] == [drained["id"]]
    gate.unlink()
    assert_stock(done := client.ended(job), request)
    assert done["outputs"][0]["workers"][1] == drained["id"] and done["failovers"] == []
    assert len(done["outputs"][0]["workers"]) == 4
    until(lambda: client.all_ready() and not psutil.pid_exists(drained["pid"]))
    assert len(client.workers("denoiser")) == 2


@pytest.mark.parametrize(
    ("body", "param", "says"),
    [
        ({"denoisers": 0}, "denoisers", "1"),
        ({"denoisers": True}, "denoisers", "whole number"),
        ({"denoisers": 10**9}, "denoisers", "1024"),
        ({"encoders": 2, "denoisers": 1024}, "denoisers", "memory"),
        ({"denoiser": 2}, "denoiser", "did you mean denoisers?"),
        ({}, None, "at least one"),
        ([], None, "object"),
    ],
)
def test_a_bad_resize_names_its_field_and_changes_nothing(client, body, param, says):
    assert says in assert_error(client.patch("/pools", json=body), 400, "invalid_request", param)
    assert len(client.workers()) == 4


def test_admin_routes_know_only_their_own_workers_and_model(client):
    assert_error(client.post("/workers/denoiser-9/drain"), 404, "not_found")
    answer = client.patch("/pools", json={"model": "other", "denoisers": 1})
    assert_error(answer, 404, "model_not_found", "model")


@pytest.mark.thorough
def test_pools_grow_and_shrink_under_load_and_lose_nothing(client, assert_stock):
    request, jobs, over = {**REQUEST, "num_inference_steps": 60}, [], []

    def load():
        while not over:
            jobs.append(client.generate(**request, n=3, seed=0))

    with ThreadPoolExecutor() as threads:
        loading = threads.submit(load)
        try:
            client.patch("/pools", json={"denoisers": 3}).raise_for_status()
            until(lambda: any("denoiser-2" in str(job["outputs"]) for job in jobs))
            processes = [psutil.Process(worker["pid"]) for worker in client.workers("denoiser")]
            until(lambda: client.workers("denoiser")[2]["active"])
            client.patch("/pools", json={"model": "default", "denoisers": 1}).raise_for_status()
            until(lambda: len(survivors(processes)) == len(client.workers("denoiser")) == 1)
        finally:
            over.append(True)
        loading.result()

    assert client.json("/status")["models"][0]["pools"]["denoisers"] == 1
    for job in jobs:
        assert_stock(job, request)
        assert job["failovers"] == []


@pytest.mark.thorough
def test_the_server_exits_with_its_jobs_stored_when_ray_dies(checkpoint, arm, tmp_path):
    flags = ["--model", checkpoint("faulty"), "--trust-remote-code", "--state-dir", tmp_path]
    with serving(*flags, *FUSED, forked=False) as client:
        arm("unet", "freeze")
        job, processes = client.submit(**REQUEST), family_of(client.server.process)
        workers = [psutil.Process(worker["pid"]) for worker in client.workers()]
        until(lambda: any(worker.status() == psutil.STATUS_STOPPED for worker in workers))
        names = {process.pid: process.name() for process in survivors(processes)}
        for pid in (pid for pid, name in names.items() if name in ("gcs_server", "raylet")):
            os.kill(pid, signal.SIGKILL)

        assert client.server.process.wait(120) == 1
        with closing(sqlite3.connect(tmp_path / "jobs.sqlite3")) as store:
            assert store.execute("SELECT id FROM jobs WHERE status = 'queued'").fetchall() == [
                (job,)
            ]
        until(lambda: not survivors(workers))
