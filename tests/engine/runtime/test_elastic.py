"""Pools that sleep, wake, grow and give way."""

from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from stages.checkpoint import Checkpoint
from tests.serving import ENDLESS_STEPS, FUSED, serving, survivors, until
from tests.tuning import fine_tune

REQUEST = {"prompt": "a cat", "num_inference_steps": 12, "width": 32, "height": 32}


def stages_of(client):
    return {worker["stage"] for worker in client.workers()}


@pytest.mark.thorough
class TestEveryPoolElastic:
    @pytest.fixture(scope="class")
    @classmethod
    def client(cls, checkpoint):
        sizes = [f"--{stage}=0:2" for stage in ("encoders", "denoisers", "decoders")]
        flags = ["--model", checkpoint("faulty"), "--trust-remote-code", "--idle-timeout", 2]
        flags += ["--max-batch-size", 1, "--max-steps", ENDLESS_STEPS, "--max-wait", 600]
        with serving(*sizes, *flags, ray=True) as client:
            yield client

    def test_an_idle_server_has_no_workers_and_a_request_wakes_them_a_stage_ahead(
        self, client, arm, assert_stock
    ):
        until(lambda: not client.workers() and client.json("/status")["standby"] == 3)
        before = psutil.pids()
        assert client.get("/health").is_success
        gate = arm("encoder", "wait")

        job = client.submit(**REQUEST)

        until(lambda: [w["state"] for w in client.workers()] == ["starting", "ready"])
        assert stages_of(client) == {"encoder", "denoiser"}
        workers = client.workers()
        assert {worker["pid"] for worker in workers} <= set(before)
        gate.unlink()
        assert_stock(done := client.ended(job), REQUEST)
        assert done["outputs"][0]["workers"] == ["encoder-0", "denoiser-0", "decoder-0"]

    @pytest.mark.slow
    def test_a_backlog_adds_a_denoiser_and_the_decoder_waits_for_it_past_its_timeout(self, client):
        job = client.submit(**{**REQUEST, "num_inference_steps": ENDLESS_STEPS}, n=3)
        [decoder] = until(lambda: [w for w in client.workers("decoder") if w["state"] == "ready"])

        until(lambda: [worker["active"] for worker in client.workers("denoiser")] == [1, 1])
        until(lambda: not client.workers("encoder"))

        assert client.workers("decoder")[0]["pid"] == decoder["pid"]
        processes = [psutil.Process(worker["pid"]) for worker in client.workers()]
        client.cancel(job)
        until(lambda: not client.workers() and not survivors(processes))

    def test_an_admin_changes_a_range(self, client):
        answer = client.patch("/pools", json={"decoders": "1 : 3"}).raise_for_status().json()

        assert answer["models"][0]["pools"]["decoders"] == "1:3"
        until(lambda: stages_of(client) == {"decoder"} and client.all_ready())
        client.patch("/pools", json={"decoders": "0:2"}).raise_for_status()


@pytest.fixture(scope="module")
def tunes(checkpoint, tmp_path_factory):
    base = checkpoint("sd")
    return {"a": base, "b": fine_tune(base, tmp_path_factory.mktemp("tunes") / "b", "unet")}


@pytest.mark.thorough
def test_with_a_reserve_of_one_and_two_models_exactly_one_worker_outlives_the_timeout(tunes):
    flags = [f"--model={name}={folder}" for name, folder in tunes.items()]
    flags += ["--encoders=0", "--denoisers=0:2", "--decoders=0:1", "--standby=0"]
    with serving(*flags, "--idle-timeout", 4, "--reserve", 1, ray=True) as client:
        with ThreadPoolExecutor() as threads:
            list(threads.map(lambda m, n: client.generate(**REQUEST, model=m, n=n), "ab", (1, 12)))

        def only_worker():
            return len(workers := client.workers()) == 1 and workers[0]

        kept = until(only_worker)
        # Workers that come and go meanwhile show that another whole timeout has passed.
        client.generate(**REQUEST, model="a")

        assert until(only_worker)["pid"] == kept["pid"]
        assert (kept["stage"], kept["model"], kept["state"]) == ("denoiser", "b", "ready")


@pytest.mark.thorough
def test_models_take_turns_within_the_budget_and_an_added_one_is_back_after_a_restart(
    tunes, tmp_path
):
    weights = 4e-9 * sum(
        part.parameters for part in Checkpoint.find(tunes["a"]).components.values()
    )
    flags = [*FUSED, "--model", f"a={tunes['a']}", "--memory-budget", 1.5 * weights]
    flags += ["--state-dir", tmp_path, "--grace", 0]
    with serving(*flags) as client:
        client.put("/models/b", json={"model": str(tunes["b"])}).raise_for_status()
        assert [worker["model"] for worker in client.workers()] == ["b"]

        [output] = client.generate(**REQUEST)["outputs"]

        client.assert_stock(output, tunes["a"], REQUEST)
        assert [worker["model"] for worker in client.workers()] == ["a"]
        job = client.submit(**REQUEST, model="b")
    with serving(*flags) as client:
        client.assert_stock(client.ended(job)["outputs"][0], tunes["b"], REQUEST)
