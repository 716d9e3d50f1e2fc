"""A real server whose workers sit on Ray's logical GPUs, and compute on the simulated device."""

import json
import re
import shlex

import pytest

from dispatch.cluster.placement import CONTEXT_BYTES
from tests import forking
from tests.families import arguments
from tests.launch.commands import launch
from tests.offloading import size_of
from tests.serving import events, serving, until

pytestmark = pytest.mark.thorough

FLOAT32 = ["--dtype", "float32"]


@pytest.fixture
def cards(monkeypatch):
    def cards(count, gigabytes, foreign=0):
        for name, value in forking.environment().items():
            monkeypatch.setenv(name, value)
        monkeypatch.setenv("RAY_OVERRIDE_RESOURCES", json.dumps({"CPU": 1, "GPU": count}))
        monkeypatch.setenv("SIMULATED_GB", str(gigabytes))
        monkeypatch.setenv("SIMULATED_FOREIGN_GB", str(foreign))

    return cards


def refusal(*flags):
    done = launch("serve", "--port", 0, *flags)
    assert done.returncode == 1
    return done.stderr.splitlines()[-1]


def test_what_a_refusal_names_starts_and_gives_stocks_pixels(cards, checkpoint, tmp_path):
    cards(1, 3.5)
    folder, request = checkpoint("flux"), arguments("flux")
    flags = ["--model", folder, "--denoisers", 4, "--state-dir", tmp_path, *FLOAT32]
    flags += ["--encoders", 1, "--decoders", 1]

    advice = re.search(r"would start with `(.*?)`", refusal(*flags))[1]

    assert advice == "--denoisers 2"
    with serving(*flags, *shlex.split(advice), ray=True) as client:
        assert [worker["device"] for worker in client.workers()] == ["sim:0"] * 4
        client.assert_stock(client.generate(**request)["outputs"][0], folder, request)
        body = request | {"num_inference_steps": 300, "previews": 8, "stream": True}
        with client.stream("POST", "/generate", json=body) as answer:
            assert 1 <= [name for name, _ in events(answer)].count("preview") <= 2


def test_another_programs_memory_is_counted_and_named(cards, checkpoint, tmp_path):
    cards(1, 8, foreign=7.9999)

    assert "beside other programs'" in refusal(
        "--model", checkpoint("flux"), "--state-dir", tmp_path
    )


def test_a_gpu_that_torch_cannot_use_stops_the_start(cards, monkeypatch, tmp_path):
    cards(1, 80)
    monkeypatch.delenv("SIMULATED_GB")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "99")

    said = refusal("--state-dir", tmp_path)

    assert re.search(r"torch cannot use the GPU: .*driver.* CUDA.*--device cpu", said)


def test_graphs_pinned_copies_and_a_chosen_attention_give_stocks_pixels(cards, checkpoint):
    cards(3, 80)
    folder, request = checkpoint("flux"), arguments("flux")
    flags = ["--cuda-graphs", "--pinned-copies", "--attention-backend", "auto", *FLOAT32]

    with serving("--model", folder, *flags, ray=True) as client:
        for output in client.generate(**request, n=3)["outputs"]:
            client.assert_stock(output, folder, request)


def test_a_card_that_is_too_small_gets_one_worker_whose_stages_take_turns(cards, checkpoint):
    folder, request = checkpoint("deep_flux"), arguments("flux", num_inference_steps=3)
    cards(1, (CONTEXT_BYTES + 0.6 * size_of(folder)) / 1e9)

    with serving("--model", folder, "--default", "size=32x32", *FLOAT32, ray=True) as client:
        client.assert_stock(client.generate(**request)["outputs"][0], folder, request)

        [worker] = until(lambda: [w for w in client.workers() if w["resident_bytes"]])
        assert worker["resident_bytes"] < 0.6 * size_of(folder) and worker["device"] == "sim:0"
        assert "each pass streams" in client.server.banner


def test_two_cards_serve_a_denoiser_that_fits_neither(cards, checkpoint):
    folder, request = checkpoint("deep_flux"), arguments("flux", num_inference_steps=3)
    cards(2, (CONTEXT_BYTES + 0.95 * size_of(folder)) / 1e9)
    flags = ["--model", folder, "--default", "size=32x32", "--gpus-per-denoiser", 2]

    with serving(*flags, *FLOAT32, ray=True) as client:
        client.assert_stock(client.generate(**request)["outputs"][0], folder, request)

        assert [worker["device"] for worker in client.workers()] == ["sim:0,1"]
        assert "streams" not in client.server.banner
