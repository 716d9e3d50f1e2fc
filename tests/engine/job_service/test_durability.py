"""Jobs across kills, restarts and a full disk."""

import contextlib
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import httpx
import psutil
import pytest
from standardwebhooks import Webhook

from benchmarks.harness.server import free_port
from tests.adapting import as_json, left_half
from tests.families import arguments
from tests.pictures import distance
from tests.serving import (
    ENDLESS_STEPS,
    FUSED,
    Client,
    assert_error,
    events,
    serving,
    survivors,
    until,
    webhook_receiver,
)

REQUEST = arguments("flux")
ENDLESS = arguments("flux", num_inference_steps=ENDLESS_STEPS)


@pytest.fixture
def flags(checkpoint, tmp_path):
    return ["--model", checkpoint("flux"), "--state-dir", tmp_path, "--max-steps", ENDLESS_STEPS]


@pytest.mark.slow
def test_50_accepted_jobs_survive_sigkill_and_no_worker_does(flags, checkpoint, tmp_path):
    port, hook_port = free_port(), free_port()
    flags += ["--webhook-host", f"127.0.0.1:{hook_port}"]
    flags += ["--port", port, "--max-batch-size", 2, "--batch-tokens", 10**6]
    with serving(*flags, *FUSED, forked=False) as client, ThreadPoolExecutor() as threads:
        unanswered = f"http://127.0.0.1:{hook_port}/hook"
        finished = client.ended(client.submit(**REQUEST, webhook_url=unanswered))
        holder = client.submit(**ENDLESS)
        threads.submit(client.post, "/generate", json={**ENDLESS, "request_id": "attached"})
        until(lambda: client.workers("denoiser")[0]["active"] == 2)
        requests = [arguments("flux", prompt=f"cat {number}") for number in range(50)]
        jobs = [client.submit(**request) for request in requests]
        workers = [psutil.Process(worker["pid"]) for worker in client.workers()]
        client.server.process.kill()
    until(lambda: not survivors(workers))

    def meanwhile():
        """While the model loads, stored jobs can be read and cancelled. New ones are refused."""
        early = Client(SimpleNamespace(url=f"http://127.0.0.1:{port}"))

        def listening():
            with contextlib.suppress(httpx.ConnectError):
                return early.get("/live").is_success

        until(listening)
        assert_error(early.get("/health"), 503, "unavailable")
        assert_error(early.post("/jobs", json=REQUEST), 503, "unavailable")
        assert early.job(jobs[0])["status"] == "queued"
        assert early.cancel(holder)["status"] == "cancelled"

    with ThreadPoolExecutor() as threads, webhook_receiver([200], hook_port) as (_, received):
        checks = threads.submit(meanwhile)
        with serving(*flags, "--max-queue", 5) as client:
            checks.result()
            for job, request in zip(jobs, requests, strict=True):
                client.assert_stock(client.ended(job)["outputs"][0], checkpoint("flux"), request)
            assert client.job(finished["id"]) == finished
            client.assert_stock(finished["outputs"][0], checkpoint("flux"), REQUEST)
            assert client.job("attached")["status"] == "cancelled"
            _, headers, body = received.get(timeout=60)
            assert (
                Webhook((tmp_path / "webhook-secret").read_text()).verify(body, headers) == finished
            )


@pytest.mark.thorough
def test_sigterm_lets_running_jobs_finish_and_keeps_the_rest(flags, checkpoint):
    flags += [*FUSED, "--max-batch-size", 2, "--batch-tokens", 10**6]
    long = arguments("flux", num_inference_steps=800)
    with serving(*flags, "--grace", 600) as client, ThreadPoolExecutor() as threads:
        too_long, running = client.submit(**ENDLESS), client.submit(**long)
        client.reached(running, "running")
        queued = client.submit(**REQUEST)
        waiter = threads.submit(client.post, "/generate", json=REQUEST)
        until(lambda: client.json("/status")["queue"]["waiting"] == 2)

        client.server.process.terminate()

        assert_error(waiter.result(), 503, "unavailable")
        assert_error(client.get("/health"), 503, "unavailable")
        assert_error(client.post("/jobs", json=REQUEST), 503, "unavailable")
        assert client.ended(running)["status"] == "succeeded"
        with client.stream("GET", f"/jobs/{queued}/events") as answer:
            client.server.process.terminate()  # a second signal ends the grace period
            assert {name for name, _ in events(answer)} == {"queued", "heartbeat"}
        assert client.server.process.wait(60) == 0

    with serving(*flags, "--grace", 0.5, "--max-wait", 8) as client:
        client.assert_stock(client.job(running)["outputs"][0], checkpoint("flux"), long)
        client.assert_stock(client.ended(queued)["outputs"][0], checkpoint("flux"), REQUEST)
        for job in (too_long, client.submit(**ENDLESS)):
            client.reached(job, "running")

        assert_error(client.post("/generate", json=REQUEST), 503, "queue_expired")
        client.server.process.terminate()
        assert client.server.process.wait(60) == 0


@pytest.fixture
def small_disk(tmp_path):
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=80m", "tmpfs", tmp_path]).returncode:
        pytest.skip("mounting a small file system needs root")
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


def test_a_full_disk_refuses_new_jobs_and_loses_none(flags, small_disk, checkpoint):
    with serving(*flags, *FUSED, "--max-batch-size", 1) as client:
        holder, accepted = client.submit(**ENDLESS), client.submit(**REQUEST)
        filler, disk = small_disk / "filler", os.statvfs(small_disk)
        filler.write_bytes(bytes(disk.f_bavail * disk.f_frsize))

        assert "disk is full" in assert_error(
            client.post("/jobs", json=REQUEST), 503, "unavailable"
        )
        assert "disk is full" in assert_error(client.get("/health"), 503, "unavailable")
        assert client.cancel(holder)["status"] == "cancelled"
        until(lambda: client.workers()[0]["completed"] == 1)
        assert client.job(accepted)["status"] == "running"

        filler.unlink()

        client.assert_stock(client.ended(accepted)["outputs"][0], checkpoint("flux"), REQUEST)
        assert client.generate(**REQUEST)["warnings"] == []
        assert len(list((small_disk / "outputs").iterdir())) == 2

        filler.write_bytes(bytes(os.statvfs(small_disk).f_bavail * disk.f_frsize))
        client.delete("/jobs").raise_for_status()
        assert not list((small_disk / "outputs").iterdir())


@pytest.mark.thorough
def test_a_chain_over_two_models_survives_a_restart_with_its_pictures(flags, checkpoint):
    flags += ["--model", f"other={checkpoint('sd')}", *FUSED, "--max-batch-size", 1, "--grace", 0]
    phase = {"model": "other", "mask_image": as_json(left_half()), "strength": 1}
    with serving(*flags) as client:
        expected = client.generate(**REQUEST, seed=1, then=[phase])
        holder = client.reached(client.submit(**ENDLESS), "running")["id"]
        job = client.submit(**REQUEST, seed=1, then=[phase])

    with serving(*flags) as client:
        client.cancel(holder)
        [output] = client.ended(job)["outputs"]

        assert distance(client.image(output), client.image(expected["outputs"][0])) < 0.1
        assert "mask_image" not in client.job(job)["settings"]["then"][0]
