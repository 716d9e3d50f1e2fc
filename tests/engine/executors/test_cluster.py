"""A real head and two nodes, each in a network namespace."""

import os
import re
import subprocess
import sys

import numpy as np
import psutil
import pytest
import torch

from benchmarks.harness import cluster as namespaces
from tests.adapting import stock_with, write_lora
from tests.architectures.sounds import RATE
from tests.clips import recorded, tone
from tests.engine.media.expecting import SMALL, assert_samples, data_of, stock, upload
from tests.families import assert_matches
from tests.serving import FUSED, serving, survivors, until

pytestmark = [
    pytest.mark.thorough,
    pytest.mark.skipif(not namespaces.possible(), reason="network namespaces need root"),
]

REQUEST = {"prompt": "a cat", "num_inference_steps": 12, "width": 32, "height": 32}
FIRST, SECOND = (namespaces.Cluster.address(node) for node in (1, 2))


@pytest.fixture(scope="module")
def cluster():
    with namespaces.cluster() as cluster:
        # So that even these small tensors stay on the node that made them, as real ones do.
        cluster.environment["RAY_max_direct_call_object_size"] = "4096"
        cluster.start_head()
        yield cluster


@pytest.fixture(scope="module")
def client(cluster, checkpoint):
    folder = checkpoint("faulty")
    cluster.start(1, {"text": 1})
    cluster.run(2, "mount", "-t", "tmpfs", "nothing", folder)
    cluster.start(2)
    flags = ["--model", folder, "--trust-remote-code", "--ray-address", namespaces.ADDRESS]
    flags += ["--denoisers", 2, "--decoders", 0, "--encoder-resources", "text"]
    with serving(*flags, "--max-batch-size", 1, forked=False, env=cluster.environment) as client:
        client.first_status = client.json("/status")
        cluster.run(2, "umount", folder)
        yield client


@pytest.fixture
def assert_both_nodes_work(client, assert_stock):
    def check():
        until(lambda: nodes_of(client, "denoiser") == [FIRST, SECOND] and client.all_ready())
        assert_stock(job := client.generate(**REQUEST, n=2), REQUEST)
        assert len({output["workers"][1] for output in job["outputs"]}) == 2

    return check


def nodes_of(client, stage):
    return sorted(w["node"] for w in client.workers(stage) if w["state"] == "ready")


def autoscalers_view(cluster):
    command = [sys.executable, "-m", "ray.scripts.scripts", "status", "--address"]
    environment = {**os.environ, **cluster.environment}
    return subprocess.check_output([*command, namespaces.ADDRESS], env=environment, text=True)


def busy_on_both(client):
    job = client.submit(**REQUEST, n=2)
    until(lambda: all(worker["active"] for worker in client.workers("denoiser")))
    return job


def test_a_node_that_lacks_the_model_says_so_and_is_used_once_it_has_it(
    client, checkpoint, assert_both_nodes_work
):
    """The second node has the model only from just after the server's start."""
    errors = {node["address"]: node["error"] for node in client.first_status["nodes"]}
    assert f"no model at {checkpoint('faulty')}" in errors.pop(SECOND)
    assert errors == {namespaces.HEAD: None, FIRST: None}
    assert [w["node"] for w in client.first_status["workers"] if w["state"] == "ready"] == [
        FIRST
    ] * 3

    assert_both_nodes_work()
    assert nodes_of(client, "encoder") == [FIRST]
    assert not any(node["error"] for node in client.json("/status")["nodes"])


def test_a_cut_link_loses_nothing_and_the_node_is_used_again(
    cluster, client, arm, assert_stock, assert_both_nodes_work
):
    assert_both_nodes_work()
    gate = arm("unet", "wait")
    job = busy_on_both(client)
    [cut_off] = [psutil.Process(w["pid"]) for w in client.workers() if w["node"] == SECOND]

    cluster.link(2, up=False)
    gate.unlink()  # so the worker there finishes, and its result comes once the link is back
    done = client.ended(job)
    cluster.link(2, up=True)

    assert_stock(done, REQUEST)
    assert "stopped answering" in done["failovers"][0]["reason"]
    until(lambda: not survivors([cut_off]))
    assert_both_nodes_work()
    assert client.job(job) == done


def test_a_killed_node_takes_its_tensors_but_no_job_with_it(
    cluster, client, arm, assert_stock, assert_both_nodes_work
):
    """The first node has the only encoder, and no other may have one."""
    assert_both_nodes_work()
    gate = arm("unet", "wait")
    running, encoded = busy_on_both(client), client.submit(**REQUEST)
    until(lambda: client.job(encoded)["timings"]["encode"])

    cluster.kill(1)
    gate.unlink()

    until(lambda: "no node has text" in (client.workers("encoder")[0]["error"] or ""))
    assert client.get("/health").status_code == 503
    until(lambda: re.search(r"'text': 0\.001.*request_resources", autoscalers_view(cluster)))

    cluster.start(1, {"text": 1})

    for job in (running, encoded):
        assert_stock(client.ended(job), REQUEST)
    assert "tensors were lost" in str(client.job(encoded)["failovers"])
    assert_both_nodes_work()


def test_workers_on_other_nodes_exit_when_the_server_is_killed(cluster, client):
    flags = [*FUSED, "--ray-address", namespaces.ADDRESS]
    with serving(*flags, forked=False, env=cluster.environment) as doomed:
        [worker] = doomed.workers()
        process = psutil.Process(worker["pid"])

        doomed.server.process.kill()

        assert worker["node"] != namespaces.HEAD
        until(lambda: not survivors([process]))


def test_a_node_without_the_state_folder_gets_uploads_and_gives_large_outputs(
    cluster, client, checkpoint, tmp_path
):
    samples, request = tone(70, RATE), SMALL | {"num_inference_steps": 2}
    for node in (1, 2):
        cluster.run(node, "mount", "-t", "tmpfs", "nothing", tmp_path)
    flags = [
        "--model",
        checkpoint("ace"),
        "--state-dir",
        tmp_path,
        "--ray-address",
        namespaces.ADDRESS,
    ]

    with serving(*flags, forked=False, env=cluster.environment) as own:
        job = own.ended(own.submit(**request, audio=upload(own, recorded(samples, RATE))))
        data = data_of(own, job["outputs"][0])
        assert namespaces.HEAD not in {worker["node"] for worker in own.workers()}

    given = {"src_audio": torch.from_numpy(samples), "audio_duration": 70.0}
    assert_samples(data, stock(checkpoint("ace"), request, **given))


def test_a_tenants_lora_reaches_nodes_without_the_state_folder(
    cluster, client, checkpoint, tmp_path
):
    (state := tmp_path / "state").mkdir()
    for node in (1, 2):
        cluster.run(node, "mount", "-t", "tmpfs", "nothing", state)
    (keys := tmp_path / "keys.toml").write_text('[tenants.a]\nkeys = ["a"]\nown_loras = 1')
    lora = write_lora(checkpoint("sd"), tmp_path / "ink.safetensors", ["unet", "text_encoder"])
    flags = ["--model", checkpoint("sd"), "--state-dir", state, "--keys-file", keys]
    flags += ["--ray-address", namespaces.ADDRESS]

    with serving(*flags, key="a", forked=False, env=cluster.environment) as own:
        assert own.put("/loras/ink", content=lora.read_bytes()).json()["warnings"] == []
        outputs = [own.generate(**REQUEST, lora="ink", seed=1)["outputs"][0] for _ in range(2)]
        assert namespaces.HEAD not in {worker["node"] for worker in own.workers()}

    [expected] = stock_with(checkpoint("sd"), REQUEST, 1, loras=[(lora, 1, {})])
    for output in outputs:
        assert_matches(np.asarray(own.image(output)) / 255, expected)
