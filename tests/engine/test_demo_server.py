"""The server of the README: the demo model on one encoder, four denoisers and one decoder."""

import io
import json
import random
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from stages.demo import CHECKPOINT
from stages.demo.scenes import COLOURS, Scene, random_scene, recognise
from tests.families import assert_image_is_stock, stock, stock_pipeline
from tests.serving import assert_error, serving

PROMPT = "a red circle on a blue background"
QUICK = {"prompt": PROMPT, "num_inference_steps": 3}


@pytest.fixture(scope="module")
def client():
    learning = {"TRIPTYCH_BATCH_TOKENS": ""}
    with serving(
        "--encoders", 1, "--denoisers", 4, "--decoders", 1, env=learning, ray=True
    ) as client:
        yield client


def test_the_banners_own_request_draws_a_red_circle_on_blue(client, tmp_path):
    banner = client.server.banner
    assert "toy" in banner and "--model black-forest-labs/FLUX.1-schnell" in banner

    command = re.search(r"curl .*", banner)[0].replace('"}', '", "seed": 0}')
    subprocess.run(command, shell=True, check=True, cwd=tmp_path)

    assert recognise(Image.open(tmp_path / "out.png")) == Scene("red", "circle", "blue")


@pytest.mark.thorough
def test_nine_in_ten_demo_prompts_come_out_right_in_varied_places(client):
    rng = random.Random(1)
    scenes = [random_scene(rng) for _ in range(100)]

    def draw(seed):
        return client.image(client.generate(prompt=scenes[seed].prompt, seed=seed)["outputs"][0])

    with ThreadPoolExecutor(32) as threads:
        images = list(threads.map(draw, range(100)))

    right = [(s, image) for s, image in zip(scenes, images, strict=True) if recognise(image) == s]
    print(f"{len(right)} of 100 are right")
    assert len(right) >= 90
    distances = [np.abs(np.asarray(i, int) - COLOURS[s.colour]).sum(-1) for s, i in right]
    shapes = [np.nonzero(distance < 80) for distance in distances]
    assert np.std([columns.mean() for _, columns in shapes]) > 3
    assert np.std([np.ptp(columns) for _, columns in shapes]) > 2


def test_six_processes_each_hold_their_own_stages_weights(client):
    parts = stock_pipeline(CHECKPOINT).components
    half = {
        name: weight for name, weight in parts["vae"].named_parameters() if "decoder" not in name
    }
    held = {
        "encoder": {"text_encoder": parts["text_encoder"].parameters(), "vae": half.values()},
        "denoiser": {"unet": [*parts["unet"].parameters()]},
        "decoder": {"vae": parts["vae"].parameters()},
    }
    workers = client.workers()

    assert [w["stage"] for w in workers] == ["encoder", *["denoiser"] * 4, "decoder"]
    assert len({w["pid"] for w in workers} - {client.server.process.pid}) == 6
    for worker in workers:
        own = held[worker["stage"]]
        assert (worker["state"], worker["components"]) == ("ready", list(own))
        assert worker["weight_bytes"] == sum(p.nbytes for part in own.values() for p in part)


def test_four_samples_use_all_four_denoisers_and_consecutive_seeds(client):
    job = client.generate(**QUICK, n=4, seed=10, metadata={"tag": "<b>é</b>"})

    assert [output["seed"] for output in job["outputs"]] == [10, 11, 12, 13]
    assert len({output["workers"][1] for output in job["outputs"]}) == 4
    assert (job["status"], job["progress"]) == ("succeeded", {"step": 3, "steps": 3})
    assert job["metadata"] == {"tag": "<b>é</b>"}
    assert all(seconds > 0 for seconds in job["timings"].values())
    for output in job["outputs"]:
        assert output["workers"][::2] == ["encoder-0", "decoder-0"]
        client.assert_stock(output, CHECKPOINT, QUICK)


def test_a_drawn_seed_is_reported_and_gives_the_same_image_again(client):
    [first] = client.generate(**QUICK)["outputs"]
    [other] = client.generate(**QUICK)["outputs"]

    assert first["seed"] != other["seed"]
    client.assert_stock(first, CHECKPOINT, QUICK)


def test_zero_is_a_value_and_null_is_not(client):
    [output] = client.generate(**QUICK, seed=0, guidance_scale=0, width=None, n=None)["outputs"]

    assert output["seed"] == 0
    client.assert_stock(output, CHECKPOINT, {**QUICK, "guidance_scale": 0})


@pytest.mark.parametrize(
    ("fields", "made", "size"),
    [
        ({"size": "100x75"}, (104, 80), (100, 75)),
        ({"size": " 100 X 75"}, (104, 80), (100, 75)),
        ({"size": "auto"}, (64, 64), (64, 64)),
        ({"width": 32}, (32, 64), (32, 64)),
        ({"width": 1, "height": 1}, (8, 8), (1, 1)),
    ],
)
def test_any_size_is_made_at_the_next_valid_one_and_cropped(client, fields, made, size):
    [output] = client.generate(**QUICK, **fields, seed=1)["outputs"]

    assert (output["width"], output["height"]) == client.image(output).size == size
    whole = stock(CHECKPOINT, {**QUICK, "width": made[0], "height": made[1]}, 1)[0] * 255
    left, top = (made[0] - size[0]) // 2, (made[1] - size[1]) // 2
    expected = whole[top : top + size[1], left : left + size[0]].round()
    np.testing.assert_allclose(np.asarray(client.image(output), float), expected, rtol=0, atol=1)


@pytest.mark.parametrize(
    ("accept", "fields", "kind"),
    [
        ("image/jpeg", {}, "jpeg"),
        ("image/webp, */*", {}, "webp"),
        ("image/*", {"output_format": "JPG"}, "jpeg"),
    ],
)
def test_the_answer_can_be_the_image_itself(client, accept, fields, kind):
    answer = client.post("/generate", json={**QUICK, **fields}, headers={"Accept": accept})

    assert answer.headers["content-type"] == f"image/{kind}"
    assert Image.open(io.BytesIO(answer.content)).format == kind.upper()
    assert client.job(answer.headers["x-job-id"])["outputs"][0]["seed"] == int(
        answer.headers["x-seed"]
    )


def test_a_prompt_that_is_cut_short_leaves_a_warning(client):
    assert client.generate(**QUICK)["warnings"] == []
    [warning] = client.generate(**{**QUICK, "prompt": PROMPT * 9})["warnings"]
    assert "cut short" in warning


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_tools_save_it_is_read(client, encoding):
    body = json.dumps({**QUICK, "seed": "5"}, indent=2).replace("\n", "\r\n").encode(encoding)
    assert client.post("/generate", content=body).json()["outputs"][0]["seed"] == 5


@pytest.mark.parametrize("name", ["demo", "default", "dall-e-2", "gpt-image-1"])
def test_the_model_answers_to_its_name_and_to_the_defaults(client, name):
    assert client.generate(**QUICK, model=name)["model"] == "demo"


@pytest.mark.parametrize(
    ("fields", "param", "says"),
    [
        ({"prompt": None}, "prompt", "required"),
        ({"prompt": ["a", "b"]}, "prompt", "string"),
        ({"prompt": "x" * 2_000_000}, "prompt", "10000"),
        ({"prompt": "\ud800"}, "prompt", "unicode"),
        ({"promt": "x"}, "promt", "did you mean prompt?"),
        ({"steps": 4}, "steps", "did you mean num_inference_steps?"),
        ({"num_inference_steps": 0}, "num_inference_steps", "1"),
        ({"num_inference_steps": 1001}, "num_inference_steps", "1000"),
        ({"guidance_scale": float("nan")}, "guidance_scale", "finite"),
        ({"n": 17}, "n", "16"),
        ({"n": True}, "n", "true"),
        ({"seed": 2**64}, "seed", "less than"),
        ({"size": "large"}, "size", "1024x768"),
        ({"size": "64x64", "width": 32}, "size", "disagrees"),
        ({"size": "9000x9000"}, "size", "pixels"),
        ({"width": 10**400}, "width", ""),
        ({"true_cfg_scale": 2}, "true_cfg_scale", "does not take"),
        ({"num_frames": 8}, "num_frames", "does not take"),
        ({"output_format": "gif"}, "output_format", "png"),
        ({"request_id": "../../etc/passwd"}, "request_id", "letters"),
        ({"request_id": ".."}, "request_id", "letters"),
        ({"request_id": "a\r\nX-Evil: 1"}, "request_id", "letters"),
        ({"metadata": {"a": "x" * 5000}}, "metadata", "4096"),
        ({"metadata": {"a": float("inf")}}, "metadata", ""),
        ({"webhook_url": "http://127.0.0.1/"}, "webhook_url", "--webhook-host"),
        ({"pipeline_args": {"etaa": 1}}, "pipeline_args.etaa", "did you mean eta?"),
        ({"pipeline_args": {"eta": "high"}}, "pipeline_args.eta", "float"),
        ({"pipeline_args": {"height": 10**5}}, "pipeline_args.height", "own field"),
        ({"pipeline_args": {"sigmas": [1] * 1001}}, "pipeline_args.sigmas", "1000"),
        (
            {"pipeline_args": {"ip_adapter_image": "/x"}},
            "pipeline_args.ip_adapter_image",
            "own field",
        ),
        (
            {"pipeline_args": {"num_images_per_prompt": 99}},
            "pipeline_args.num_images_per_prompt",
            "",
        ),
        ({"pipeline_args": {"sigmas": [1, 0.5]}}, "sigmas", "does not support"),
    ],
)
def test_a_bad_field_is_a_400_that_names_it(client, fields, param, says):
    answer = client.post("/generate", content=json.dumps({**QUICK, **fields}))
    assert says in assert_error(answer, 400, "invalid_request", param)


@pytest.mark.parametrize("body", [b"", b"prompt=cat", b"[]", b"\xff\xfe\xfd", b"[" * 100_000])
def test_a_body_that_is_no_json_object_is_a_400(client, body):
    assert "JSON" in assert_error(client.post("/generate", content=body), 400, "invalid_request")


def test_a_body_over_the_limit_is_a_413_even_without_a_length(client):
    chunks = (b" " * 2**20 for _ in range(65))
    assert "64 MB" in assert_error(client.post("/generate", content=chunks), 413, "too_large")


def test_unknown_models_routes_and_files_are_404s(client):
    answer = client.post("/generate", json={**QUICK, "model": "flux"})
    assert_error(answer, 404, "model_not_found", "model")
    for path in ("/nowhere", "/jobs/none", "/files/..%2Fjobs.sqlite3", f"/files/{'0' * 32}.png"):
        assert_error(client.get(path), 404, "not_found")


def test_the_reference_needs_nothing_from_the_internet(client):
    links = re.findall(r"""(?:src=|href=|url: )["']([^"']+)""", client.get("/docs").text)

    assert len(links) >= 3
    assert all(link.startswith("/") and client.get(link).is_success for link in links)
    body = client.json("/openapi.json")["paths"]["/generate"]["post"]["requestBody"]
    assert "seed" in body["content"]["application/json"]["schema"]["properties"]


def test_a_keyless_server_refuses_foreign_hosts_and_origins(client):
    assert_error(client.get("/jobs", headers={"Host": "rebound.example"}), 403, "forbidden")
    for origin in ("http://elsewhere.example", "null", "http://127.0.0.1:1"):
        assert_error(
            client.post("/generate", json=QUICK, headers={"Origin": origin}), 403, "forbidden"
        )

    assert client.get("/jobs", headers={"Host": "localhost:8000"}).is_success
    assert client.post("/generate", json=QUICK, headers={"Origin": client.server.url}).is_success


def test_the_generate_command_saves_what_the_server_made(client, tmp_path):
    command = [sys.executable, "-m", "launch.generate", PROMPT, "--url", client.server.url]
    flags = ["-o", tmp_path / "a.png", "--seed", "3", "--steps", "7"]

    done = subprocess.run([*command, *flags], capture_output=True, text=True, check=True)

    assert "7/7" in done.stderr
    request = {"prompt": PROMPT, "num_inference_steps": 7}
    assert_image_is_stock(Image.open(tmp_path / "a.png"), CHECKPOINT, request, 3)
