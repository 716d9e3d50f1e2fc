"""A real head and two nodes, each in a network namespace. The tests follow on from one another."""

import psutil
import pytest

from benchmarks import cluster as namespaces
from tests.families import arguments
from tests.serving import serving, survivors, until

pytestmark = pytest.mark.skipif(not namespaces.possible(), reason="network namespaces need root")

# Large enough that its tensors stay in the object store of the node that made them.
REQUEST = arguments("flux", num_inference_steps=40, max_sequence_length=512)
REQUEST |= {"negative_prompt": "blur", "true_cfg_scale": 2}
OTHER = {**REQUEST, "prompt": "a dog", "num_inference_steps": 3}
FIRST, SECOND = (namespaces.Cluster.address(node) for node in (1, 2))


@pytest.fixture(scope="module")
def cluster():
    with namespaces.cluster() as cluster:
        cluster.start_head()
        yield cluster


@pytest.fixture(scope="module")
def client(cluster, checkpoint):
    folder = checkpoint("flux")
    cluster.start(1, {"text": 1})
    cluster.run(2, "mount", "-t", "tmpfs", "nothing", folder)
    cluster.start(2)
    flags = ["--model", folder, "--ray-address", namespaces.ADDRESS, "--max-batch-size", 1]
    flags += ["--denoisers", 2, "--decoders", 0, "--encoder-resources", "text"]
    with serving(*flags, env=cluster.environment) as client:
        yield client


@pytest.fixture
def assert_stock(client, checkpoint):
    def assert_stock(job, request=REQUEST):
        assert job["status"] == "succeeded", job["error"]
        for output in job["outputs"]:
            client.assert_stock(output, checkpoint("flux"), request)

    return assert_stock


def nodes_of(client, stage):
    return sorted(w["node"] for w in client.workers(stage) if w["state"] == "ready")


def spread(client):
    return nodes_of(client, "denoiser") == [FIRST, SECOND] and client.all_ready()


def busy_on_both(client):
    until(lambda: spread(client), seconds=300)
    job = client.submit(**REQUEST, n=2)
    until(lambda: all(worker["active"] for worker in client.workers("denoiser")))
    return job


def test_a_node_that_lacks_the_model_says_so_and_is_used_once_it_has_it(
    cluster, client, checkpoint, assert_stock
):
    errors = {node["address"]: node["error"] for node in client.json("/status")["nodes"]}

    assert f"no model at {checkpoint('flux')}" in errors.pop(SECOND)
    assert errors == {namespaces.HEAD: None, FIRST: None}
    assert nodes_of(client, None) == [FIRST] * 3

    cluster.run(2, "umount", checkpoint("flux"))

    assert_stock(client.ended(busy_on_both(client)))
    assert nodes_of(client, "encoder") == [FIRST]
    assert not any(node["error"] for node in client.json("/status")["nodes"])


def test_a_cut_link_loses_nothing_and_the_node_is_used_again(cluster, client, assert_stock):
    job = busy_on_both(client)
    [cut_off] = [psutil.Process(w["pid"]) for w in client.workers() if w["node"] == SECOND]

    cluster.link(2, up=False)

    assert_stock(done := client.ended(job))
    assert "stopped answering" in done["failovers"][0]["reason"]

    cluster.link(2, up=True)

    until(lambda: not survivors([cut_off]))
    assert_stock(client.ended(busy_on_both(client)))
    assert client.job(job) == done


def test_a_killed_node_takes_its_tensors_but_no_job_with_it(cluster, client, assert_stock):
    """The first node has the only encoder, and no other may have one."""
    until(lambda: spread(client))
    # More than the denoisers have slots for, so that one waits with its encoding on that node.
    jobs = [client.submit(**REQUEST, n=2), client.submit(**OTHER, n=2)]
    until(
        lambda: (
            not client.workers("encoder")[0]["active"] and client.job(jobs[0])["progress"]["step"]
        )
    )

    cluster.kill(1)

    until(lambda: "text=0.001" in (client.workers("encoder")[0]["error"] or ""))
    assert client.get("/health").status_code == 503

    cluster.start(1, {"text": 1})

    assert_stock(client.ended(jobs[0]))
    assert_stock(waited := client.ended(jobs[1]), OTHER)
    assert "tensors were lost" in str(waited["failovers"])
    assert_stock(client.ended(busy_on_both(client)))


def test_workers_on_other_nodes_exit_when_the_server_is_killed(client):
    workers = [psutil.Process(worker["pid"]) for worker in client.workers()]

    client.server.process.kill()

    until(lambda: not survivors(workers))
