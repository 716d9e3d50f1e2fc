"""A real server whose workers share steps and tiles, and lose their peers in the middle."""

import os
import signal

import psutil
import pytest
import torch

from benchmarks.harness.server import family_of
from tests.families import stock_pipeline
from tests.serving import QUICK_PINGS, serving, until

REQUEST = {"prompt": "a cat", "num_inference_steps": 12, "width": 32, "height": 32}


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return tmp_path_factory.mktemp("log") / "log"


@pytest.fixture(scope="module")
def server(checkpoint, log):
    flags = ["--model", checkpoint("faulty"), "--trust-remote-code", "--parallel", "3:3"]
    flags += ["--denoisers", 3, "--decoders", 2, *QUICK_PINGS]
    with log.open("w") as stderr, serving(*flags, ray=True, stderr=stderr) as client:
        yield client


@pytest.fixture
def client(server):
    until(lambda: len(server.workers()) == 6 and server.all_ready())
    return server


def helpers_of(client, job):
    spans = client.json("/timeline")["spans"]
    return [span for span in spans if span["job"] == job and span["leader"]]


def test_a_lone_request_has_the_whole_pool_and_its_previews(client, assert_stock):
    job = client.generate(**REQUEST | {"num_inference_steps": 30}, previews=2)

    assert_stock(job, REQUEST | {"num_inference_steps": 30})
    [output], [model] = job["outputs"], client.json("/status")["models"]
    assert output["parallel"] == client.job(job["id"])["outputs"][0]["parallel"] == 3
    assert (model["parallel"], model["why_not_parallel"]) == (["ulysses", "rows"], None)
    spans = helpers_of(client, job["id"])
    assert {span["leader"] for span in spans} == {output["workers"][1]}
    assert len({span["worker"] for span in spans}) == 2 and all(s["ended"] for s in spans)


def test_the_workers_listen_on_loopback_alone(client):
    client.generate(**REQUEST)

    processes = [psutil.Process(worker["pid"]) for worker in client.workers()]
    processes += family_of(client.server.process)
    sockets = [s for process in processes for s in process.net_connections()]
    addresses = {end.ip for s in sockets for end in (s.laddr, s.raddr) if end}
    assert addresses and addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


def test_idle_decoders_share_a_tiled_decode(client, arm, assert_stock, checkpoint):
    large = {**REQUEST, "width": 80, "height": 80, "num_inference_steps": 2}
    vae = stock_pipeline(checkpoint("sd"), torch.float32, "cpu").vae
    arm("vae", "memory", 4 * vae.tile_latent_min_size**2)

    job = client.generate(**large)

    assert [span for span in helpers_of(client, job["id"]) if span["stage"] == "decoder"]
    vae.enable_tiling()
    try:
        assert_stock(job, large)
    finally:
        vae.disable_tiling()


@pytest.mark.thorough
@pytest.mark.parametrize("fault", [signal.SIGSTOP, signal.SIGKILL], ids=lambda fault: fault.name)
def test_a_peer_that_is_lost_costs_the_job_no_failover(client, assert_stock, log, fault):
    request, before = REQUEST | {"num_inference_steps": 100}, client.workers("denoiser")
    job, pids = client.submit(**request), {worker["id"]: worker["pid"] for worker in before}
    peer = until(lambda: [s["worker"] for s in helpers_of(client, job) if not s["ended"]])[0]

    os.kill(pids[peer], fault)

    ended = client.ended(job)
    assert_stock(ended, request)
    assert ended["failovers"] == []
    until(lambda: client.all_ready() and pids[peer] not in {w["pid"] for w in client.workers()})
    assert len({worker["pid"] for worker in client.workers("denoiser")} & {*pids.values()}) == 2
    until(lambda: client.generate(**REQUEST)["outputs"][0]["parallel"] == 3)


@pytest.mark.thorough
def test_the_peers_of_a_frozen_leader_take_its_job_over(client, assert_stock):
    request = REQUEST | {"num_inference_steps": 60}
    job = client.submit(**request)
    leader = until(lambda: helpers_of(client, job))[0]["leader"]

    os.kill(next(w["pid"] for w in client.workers() if w["id"] == leader), signal.SIGSTOP)

    ended = client.ended(job)
    assert_stock(ended, request)
    assert [failover["worker"] for failover in ended["failovers"]] == [leader]
