"""Several models on one server."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from tests.adapting import stock_with, write_lora
from tests.families import arguments
from tests.serving import (
    ENDLESS_STEPS,
    QUICK_PINGS,
    assert_error,
    events,
    serving,
    survivors,
    until,
)
from tests.tuning import fine_tune

REQUEST = arguments("sd")
TUNES = ("base", "anime", "photo")


@pytest.fixture(scope="module")
def folders(checkpoint, tmp_path_factory):
    base, root = checkpoint("sd"), tmp_path_factory.mktemp("models")
    folders = {
        "base": base,
        "anime": fine_tune(base, root / "anime", "unet", seed=1),
        "photo": fine_tune(base, root / "photo", "unet", seed=2),
        "wordy": fine_tune(base, root / "wordy", "text_encoder"),
        "broken": fine_tune(base, root / "broken"),
    }
    (root / "broken" / "scheduler" / "scheduler_config.json").write_text('{"beta_schedule": "?"}')
    (root / "settings.toml").write_text(
        f'model = ["base={base}", "anime={root / "anime"}"]\n'
        f"max-steps = {ENDLESS_STEPS}\n"
        f'[models.photo]\nmodel = "{root / "photo"}"\nMax-Steps = 20\n'
        "default = {num_inference_steps = 3}\n"
        f'[models.broken]\nmodel = "{root / "broken"}"\n'
        f'[models.missing]\nmodel = "{root / "missing"}"\n'
    )
    return folders | {"settings": root / "settings.toml", "state": root / "state"}


@pytest.fixture(scope="module")
def client(folders):
    flags = ["--config", folders["settings"], "--state-dir", folders["state"]]
    with serving(*flags, *QUICK_PINGS, "--memory-budget", 0.1, ray=True) as client:
        yield client


@pytest.fixture
def wordy(client, folders):
    """A model that is added for one test. Gives the body that added it."""
    body = {"model": str(folders["wordy"])}
    client.put("/models/wordy", json=body).raise_for_status()
    yield body
    client.delete("/models/wordy")
    until(lambda: "wordy" not in models(client) and all(w["models"] for w in client.workers()))


def models(client):
    return {model["name"]: model for model in client.json("/status")["models"]}


def sharing(client, stage):
    return sorted(worker["models"] for worker in client.workers(stage))


def test_three_fine_tunes_share_one_encoder_and_decoder_and_each_matches_its_own_stock(
    client, folders
):
    with ThreadPoolExecutor(6) as threads:
        jobs = list(threads.map(lambda m: client.generate(**REQUEST, model=m, seed=1), TUNES * 2))

    outputs = [job["outputs"][0] for job in jobs]
    for name, job in zip(TUNES * 2, jobs, strict=True):
        assert job["model"] == name
        client.assert_stock(job["outputs"][0], folders[name], REQUEST)
    assert [len({output["workers"][stage] for output in outputs}) for stage in range(3)] == [
        1,
        3,
        1,
    ]
    assert len({np.asarray(client.image(output)).tobytes() for output in outputs[:3]}) == 3
    for stage in ("encoder", "decoder"):
        assert [sorted(names) for names in sharing(client, stage)] == [sorted(TUNES)]


def test_a_model_that_fails_to_load_says_why_and_leaves_the_others_serving(client):
    listed = models(client)

    assert [listed[name]["state"] for name in ("broken", "missing")] == ["failed"] * 2
    assert "not found" in listed["missing"]["error"] and "missing failed" in client.server.banner
    answer = client.post("/generate", json={**REQUEST, "model": "broken"})
    assert "is not implemented" in assert_error(answer, 503, "unavailable")
    assert client.get("/health").is_success
    assert [model["id"] for model in client.json("/v1/models")["data"]] == [*TUNES]


def test_defaults_and_limits_are_each_models_own(client, folders):
    assert client.generate(prompt="a", model=str(folders["photo"]))["progress"]["steps"] == 3
    long = {**REQUEST, "num_inference_steps": 21}
    answer = client.post("/generate", json={**long, "model": "photo"})
    assert_error(answer, 400, "invalid_request", "num_inference_steps")
    assert client.generate(**long, model="dall-e-3")["model"] == "base"
    answer = client.post("/generate", json={**long, "model": "animee"})
    assert "did you mean anime" in assert_error(answer, 404, "model_not_found", "model")


def test_a_lora_belongs_to_one_model_and_leaves_the_shared_encoder_as_it_was(
    client, folders, tmp_path
):
    file = write_lora(folders["anime"], tmp_path / "ink.safetensors", ("unet", "text_encoder"))
    client.put("/models/anime/loras/ink", content=file.read_bytes()).raise_for_status()

    [adapted] = client.generate(**REQUEST, model="anime", lora="ink", seed=3)["outputs"]
    [plain] = client.generate(**REQUEST, model="photo", seed=3)["outputs"]

    [expected] = stock_with(folders["anime"], REQUEST, 3, loras=[(file, 1, {})])
    assert np.abs(np.asarray(client.image(adapted)) - (255 * expected).round()).max() <= 1
    client.assert_stock(plain, folders["photo"], REQUEST)
    answer = client.post("/generate", json={**REQUEST, "model": "photo", "lora": "ink"})
    assert_error(answer, 400, "invalid_request", "lora")


@pytest.mark.thorough
def test_a_replacement_in_a_shared_pool_serves_every_model_and_their_previews(client, folders):
    [decoder] = client.workers("decoder")
    psutil.Process(decoder["pid"]).kill()
    until(lambda: client.workers("decoder")[0]["restarts"] and client.all_ready())

    fields = {**REQUEST, "num_inference_steps": 400, "previews": 1, "stream": True}
    with client.stream("POST", "/generate", json={**fields, "model": "anime"}) as answer:
        assert "preview" in dict(events(answer))
    for name in TUNES:
        [output] = client.generate(**REQUEST, model=name)["outputs"]
        client.assert_stock(output, folders[name], REQUEST)
    assert client.workers("decoder")[0]["weight_bytes"] == decoder["weight_bytes"]


@pytest.mark.thorough
def test_a_model_with_other_text_encoder_weights_gets_an_encoder_of_its_own(client, folders, wordy):
    client.put("/models/wordy", json=wordy).raise_for_status()  # The same again changes nothing.

    [ours], [theirs] = (client.generate(**REQUEST, model=m)["outputs"] for m in ("wordy", "base"))

    client.assert_stock(ours, folders["wordy"], REQUEST)
    assert ours["workers"][0] != theirs["workers"][0] and ours["workers"][2] == theirs["workers"][2]
    assert ["wordy"] in sharing(client, "encoder")
    stored = json.loads((folders["state"] / "models.json").read_text())
    assert stored == {"version": 1, "models": {"wordy": wordy}}


def test_a_model_that_cannot_fit_is_refused_with_the_sizes(client, folders):
    pids = {worker["pid"] for worker in client.workers()}
    large = shutil.copytree(folders["base"], folders["state"].parent / "large")
    [file] = (large / "unet").glob("*.safetensors")
    header = json.dumps({"w": {"dtype": "F32", "shape": [10**8], "data_offsets": [0, 4 * 10**8]}})
    with file.open("wb") as sparse:
        sparse.write(len(header).to_bytes(8, "little") + header.encode())
        sparse.truncate(8 + len(header) + 4 * 10**8)

    answer = client.put("/models/large", json={"model": str(large)})

    message = assert_error(answer, 400, "invalid_request", "model")
    assert "need 0.4" in message and "--memory-budget is 0.1 GB" in message
    assert "large" not in models(client)
    assert {worker["pid"] for worker in client.workers()} == pids


@pytest.mark.parametrize(
    ("name", "body", "status", "param"),
    [
        ("new", {}, 400, "model"),
        ("new", {"model": "/nowhere"}, 400, "model"),
        ("new", {"model": "x", "denoisers": "3:1"}, 400, "denoisers"),
        ("new", {"model": "x", "denoiser": 1}, 400, "denoiser"),
        ("new", {"model": "x", "Trust-Remote-Code": True}, 400, "trust_remote_code"),
        ("new", {"model": "~nobody-here/x", "controlnet": ["c=~nobody-here"]}, 400, "model"),
        ("new", {"model": "\0"}, 400, "model"),
        ("new", {"model": "x", "lora_dir": "~nobody-here"}, 400, None),
        ("default", {"model": "x"}, 400, "name"),
        ("a b", {"model": "x"}, 400, "name"),
        ("anime", {"model": "x"}, 409, "name"),
    ],
)
def test_a_bad_addition_names_its_field_and_changes_nothing(client, name, body, status, param):
    before, code = models(client), "duplicate_request" if status == 409 else "invalid_request"

    assert_error(client.put(f"/models/{name}", json=body), status, code, param)

    assert models(client) == before


@pytest.mark.thorough
def test_a_removed_model_takes_no_new_job_and_goes_once_its_jobs_have_ended(client, wordy):
    job = client.submit(**{**REQUEST, "num_inference_steps": 900}, model="wordy")
    own = [psutil.Process(w["pid"]) for w in client.workers() if w["models"] == ["wordy"]]

    client.delete("/models/wordy").raise_for_status()

    assert_error(client.post("/jobs", json={**REQUEST, "model": "wordy"}), 503, "unavailable")
    assert client.ended(job)["status"] == "succeeded"
    until(lambda: len(own) == 2 and not survivors(own) and "wordy" not in models(client))
    assert client.generate(**REQUEST)["model"] == "base"
    assert_error(client.delete("/models/base"), 400, "invalid_request", "name")
    assert_error(client.delete("/models/wordy"), 404, "model_not_found", "model")
