"""A published classifier on the demo model, with the pipeline of transformers as the oracle."""

import base64
import io
import json
import os

import diffusers
import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import try_to_load_from_cache
from PIL import Image

from engine import Engine, StartError
from stages.demo import CHECKPOINT
from tests.adapting import as_json, loaded
from tests.clips import seen
from tests.families import arguments, stock
from tests.serving import FUSED, assert_error, events, serving, webhook_receiver

PUBLISHED = "google/vit-base-patch16-224"
BAD = {"prompt": "a red circle on a white background", "num_inference_steps": 8, "seed": 1}
GOOD = BAD | {"prompt": "a blue square on a yellow background"}


def stock_picture(request):
    own = {name: value for name, value in request.items() if name != "seed"}
    return Image.fromarray(
        (stock(CHECKPOINT, own, request["seed"])[0] * 255).round().astype("uint8")
    )


def is_black(data):
    data = base64.b64decode(data) if isinstance(data, str) else data
    return not np.asarray(Image.open(io.BytesIO(data))).any()


@pytest.fixture(scope="module")
def scores():
    """Gives a picture's scores by label."""
    if not try_to_load_from_cache(PUBLISHED, "model.safetensors"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{PUBLISHED} is not downloaded")
    folder = os.path.dirname(try_to_load_from_cache(PUBLISHED, "model.safetensors"))
    classify = transformers.pipeline("image-classification", folder, top_k=1000)
    return lambda image: {found["label"]: found["score"] for found in classify(image)}


@pytest.fixture(scope="module")
def rule(scores):
    """The label that best tells the two apart, with a threshold just under the bad one's score."""
    bad, good = scores(stock_picture(BAD)), scores(stock_picture(GOOD))
    label = max(bad, key=lambda label: bad[label] - 10 * good[label])
    return label, 0.98 * bad[label]


@pytest.fixture(scope="module")
def client(rule, door):
    label, threshold = rule
    own = {"moderator": PUBLISHED, "moderate": {label.split(",")[0].upper(): threshold}}
    flags = ["--model", f"demo={CHECKPOINT}", "--model", f"open={CHECKPOINT}", *door]
    flags += ["--models", f"demo={json.dumps(own)}", "--webhook-host", "127.0.0.1"]
    with serving(*flags, env={"HF_HUB_OFFLINE": "1"}) as client:
        yield client


@pytest.mark.slow
def test_a_flagged_picture_is_black_on_every_route(client, rule):
    with webhook_receiver([204]) as (url, received):
        job = client.ended(client.submit(**BAD, webhook_url=url))
        posted = json.loads(received.get(timeout=60)[2])
    raw = client.post("/generate", json=BAD, headers={"Accept": "image/jpeg"})
    [openai] = client.post("/v1/images/generations", json=BAD).json()["data"]
    webui = {"prompt": BAD["prompt"], "steps": 8, "seed": 1, "width": 64, "height": 64}

    [output] = job["outputs"]
    assert posted["outputs"] == [output] and output["flagged"] and rule[0] in job["warnings"][0]
    assert is_black(client.get(output["url"]).content) and client.image(output).size == (64, 64)
    assert is_black(raw.content) and raw.headers["x-flagged"] == "true"
    assert is_black(openai["b64_json"]) and openai["flagged"]
    assert is_black(client.post("/sdapi/v1/txt2img", json=webui).json()["images"][0])


@pytest.mark.slow
def test_any_other_is_the_stock_picture_with_its_previews(client, scores, rule):
    def streamed(request):
        with client.stream(
            "POST", "/generate", json=request | {"stream": True, "previews": 2}
        ) as answer:
            told = list(events(answer))
        return [client.image(data) for name, data in told if name == "preview"], told[-1][1]

    label, threshold = rule
    previews, job = streamed(GOOD | {"num_inference_steps": 200})
    [output] = client.generate(**GOOD)["outputs"]

    assert previews and not job["outputs"][0]["flagged"] and not output["flagged"]
    assert np.abs(np.asarray(client.image(output), int) - stock_picture(GOOD)).max() <= 1
    previews, _ = streamed(BAD | {"num_inference_steps": 200})
    assert len(previews) < 2 and all(scores(image)[label] < threshold for image in previews)


@pytest.mark.slow
def test_neither_a_later_phase_nor_pasting_gets_a_picture_past_it(client):
    nothing = Image.new("L", (64, 64))
    pasted = as_json({"image": stock_picture(BAD), "mask_image": nothing, "keep_unmasked": True})
    passed_on = {"then": [{"model": "open", "strength": 0.2}]}

    for request in (GOOD | pasted, BAD | passed_on):
        [output] = client.generate(**request)["outputs"]

        assert output["flagged"] and is_black(output["b64_json"])
    assert not client.generate(**BAD, model="open")["outputs"][0]["flagged"]


def tiny_classifier(folder, weight=None):
    torch.manual_seed(0)
    sizes = {
        "hidden_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "intermediate_size": 8,
    }
    config = transformers.ViTConfig(
        **sizes, image_size=16, patch_size=8, id2label={0: "fine", 1: "not-safe"}
    )
    model = transformers.ViTForImageClassification(config)
    if weight:
        next(w for w in model.parameters() if w.ndim == 4).data.fill_(weight)
    model.save_pretrained(folder)
    processor = {"image_processor_type": "ViTImageProcessor", "size": 16, "do_normalize": False}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return folder


def with_a_checker(base, folder):
    """Its safety checker objects to everything."""
    from diffusers.pipelines.stable_diffusion import StableDiffusionSafetyChecker

    sizes = {
        "hidden_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "intermediate_size": 8,
    }
    config = transformers.CLIPConfig(
        text_config=sizes, vision_config=sizes | {"image_size": 32}, projection_dim=8
    )
    checker = StableDiffusionSafetyChecker(config)
    checker.concept_embeds_weights.data.fill_(-2)
    extractor = transformers.CLIPImageProcessor(size=32, crop_size=32)
    parts = loaded(base).components | {"safety_checker": checker, "feature_extractor": extractor}
    diffusers.StableDiffusionPipeline(**parts).save_pretrained(folder)
    return folder


@pytest.mark.thorough
def test_a_video_a_failing_classifier_and_a_models_own_checker(checkpoint, tmp_path):
    tiny, overflowing = tiny_classifier(tmp_path / "a"), tiny_classifier(tmp_path / "b", 1e38)
    checked = with_a_checker(checkpoint("sd"), tmp_path / "checked")
    tables = {
        "strict": {
            "model": checkpoint("ltx2_with_sound"),
            "moderator": tiny,
            "moderate": {"not safe": 0},
        },
        "failing": {"model": checkpoint("sd"), "moderator": overflowing, "moderate": {"fine": 1}},
        "checked": {"model": checked},
    }
    flags = [f"--models={name}={json.dumps(table, default=str)}" for name, table in tables.items()]

    with serving(*flags, *FUSED) as client:
        request = arguments("ltx2_with_sound", num_inference_steps=2)
        job = client.generate(**request, model="strict")
        failed = client.post("/generate", json=arguments("sd", model="failing"))
        unguarded = client.put("/models/failing", json={"model": str(checked), "replace": True})
        [own] = client.generate(**arguments("sd"), model="checked")["outputs"]

    assert_error(unguarded, 400, "invalid_request", "moderator")
    [video] = job["outputs"]
    frames, _ = seen(data := base64.b64decode(video["b64_json"]))
    assert video["flagged"] and len(frames) == video["frames"] > 1 and np.max(frames) == 0
    assert b"soun" not in data
    assert job["usage"]["pixels"] == video["width"] * video["height"] * len(frames)
    assert "the moderator failed" in assert_error(failed, 500, "generation_failed")
    assert (
        own["flagged"]
        and is_black(own["b64_json"])
        and not stock(checked, arguments("sd"), 0).any()
    )


@pytest.mark.parametrize(
    ("labels", "problem"), [({}, "its labels: fine; not-safe"), ({"notsafe": 1}, "it has not safe")]
)
def test_a_label_that_is_missing_or_unknown_stops_the_start(tmp_path, labels, problem):
    settings = {"moderator": str(tiny_classifier(tmp_path)), "moderate": labels}

    with pytest.raises(StartError, match=problem), Engine(executor="local", **settings):
        pass
