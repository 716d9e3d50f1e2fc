"""What a release has stored or sent opens whole."""

import json
import pickle
import secrets
import shutil
from pathlib import Path

import numpy as np
import psycopg
import pytest
import torch

from engine.broker.transport import messages
from engine.broker.transport.envelope import Envelope
from stages import Decoder, Denoiser
from stages.demo import CHECKPOINT
from stages.runtime.packing import unpack
from tests.adapting import picture, stock_with
from tests.engine.broker.stranger import stranger
from tests.families import assert_matches
from tests.serving import FUSED, serving

ROOT = Path(__file__).parents[2]
"""The stored models name their folder relative to this."""

REQUEST = {"prompt": "a green square on a white background", "num_inference_steps": 8}
FROM_A_PICTURE = {**REQUEST, "image": picture(1, (64, 64)), "strength": 0.5}
FOR_EVER = ("--keep-hours", 10**7)


def assert_jobs_are_whole(client, **lora):
    done = client.job("succeeded")
    assert (done["status"], done["metadata"]) == ("succeeded", {"note": "été"})
    assert [output["seed"] for output in done["outputs"]] == [5, 6]
    client.assert_stock(done["outputs"][1], CHECKPOINT, REQUEST)
    assert [output["duration"] for output in done["outputs"]] == [None, None]
    sent = client.post("/uploads", content=b"The tables for uploads have been added.").json()
    assert client.json(f"/uploads/{sent['id']}") == sent
    assert client.job("cancelled")["status"] == "cancelled"

    [output] = client.ended("queued")["outputs"]
    expected = stock_with(CHECKPOINT, FROM_A_PICTURE, 7, "StableDiffusionImg2ImgPipeline", **lora)
    assert_matches(np.asarray(client.image(output)) / 255, expected[0])
    assert [output["flagged"] for output in done["outputs"]] == [False, False]
    assert done["usage"] == {"outputs": 2, "pixels": 2 * 64 * 64, "steps": 16, "device_seconds": 0}
    [usage] = client.json("/usage")["data"]
    assert (usage["outputs"], usage["pixels"]) == (1, 64 * 64) and usage["device_seconds"] > 0
    assert client.json("/loras") == {"data": []}


def test_a_state_folder_has_its_jobs_models_and_loras(release, tmp_path):
    state = shutil.copytree(release / "state", tmp_path / "state")
    [lora] = state.glob("loras/*/*.safetensors")

    with serving(*FUSED, *FOR_EVER, "--state-dir", state, cwd=ROOT) as client:
        assert_jobs_are_whole(client, loras=[(lora, 1.0, {})])
        assert client.job("interrupted")["error"]["code"] == "unavailable"
        assert client.json("/models/demo/loras")["data"] == [{"name": "ink"}]
        assert client.generate(model="second", prompt="a cat")["progress"]["steps"] == 4


def test_a_database_has_its_jobs_and_models(release, tmp_path, postgres, rabbit):
    url, outputs = postgres.new_database(), tmp_path / "outputs"
    shutil.copytree(release / "postgres" / "outputs", outputs)
    with psycopg.connect(url) as database:
        database.execute((release / "postgres" / "dump.sql").read_text())
    # This broker never had the queued job. It is sent again after a few heartbeats.
    broker = ["--broker", f"{rabbit.url}?heartbeat=1", "--queue-name", secrets.token_hex(4)]
    store = ["--database-url", url, "--output-url", outputs, *FOR_EVER]

    with serving(*broker, *store, command="frontend") as client:
        assert [model["id"] for model in client.json("/v1/models")["data"]] == ["demo"]
        with serving(*FUSED, *broker):
            assert_jobs_are_whole(client)


def test_pickled_work_continues_to_the_stock_picture(release):
    def load(name):
        return pickle.loads((release / "work" / f"{name}.pickle").read_bytes())

    encoded, halfway, finished = map(load, ("encoded", "halfway", "finished"))
    scheduler = "DPMSolverMultistepScheduler", {"solver_order": 3}
    expected = stock_with(CHECKPOINT, REQUEST, 5, scheduler=scheduler)
    decoder = Decoder(CHECKPOINT)

    assert [work.step for work in (encoded, halfway, finished)] == [0, 3, 8]
    for work in (*Denoiser(CHECKPOINT).denoise([encoded, halfway]), finished):
        assert_matches(decoder.decode(work), expected)


@pytest.mark.skipif("sys.version_info[:2] != (3, 11)", reason="it holds this Python's bytecode")
def test_a_lambda_and_a_config_within_pickled_work_open(release):
    packed = pickle.loads((release / "work" / "odd_values.pickle").read_bytes())

    function, config = unpack(packed, torch.device("cpu"))

    assert (function(2), config.order, config["order"]) == (7, 2, 2)


def test_messages_are_read_whole_and_written_alike(release):
    envelope, folder = Envelope("the secret", "released"), release / "messages"
    kinds = [kind for kind in vars(messages).values() if isinstance(getattr(kind, "type", 0), str)]

    for name, signature in json.loads((folder / "signatures.json").read_text()).items():
        body = (folder / f"{name}.bin").read_bytes()
        again = envelope.pack(envelope.unpack(body, signature, kinds))

        (line, _, data), (new_line, _, new_data) = body.partition(b"\n"), again.partition(b"\n")
        assert new_data == data
        assert includes(json.loads(new_line), json.loads(line)), name


def test_an_engine_runs_the_job_that_a_released_front_end_sent(release, rabbit):
    body, prefix = (release / "messages" / "job.bin").read_bytes(), secrets.token_hex(4)
    job = json.loads(body)
    broker = ["--broker", rabbit.url, "--queue-name", prefix]

    with stranger(rabbit, prefix) as other, serving(*FUSED, *broker) as client:
        client.generate(**REQUEST)  # The model's queue exists from now on.
        results = other.do(other.channel.declare_queue(job["reply_to"], exclusive=True))
        other.publish("jobs.demo", body, job["ticket"])
        result, data = other.read(results)

    assert (result["status"], result["ticket"]) == ("succeeded", job["ticket"])
    assert [(output["seed"], output["bytes"]) for output in result["outputs"]] == [(7, len(data))]


def includes(new, old):
    """Fields may be added at any depth."""
    if isinstance(old, dict):
        return all(name in new and includes(new[name], value) for name, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(includes, new, old))
    return new == old
