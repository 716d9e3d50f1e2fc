"""OpenAI's image API, through the `openai` package and as other clients call it."""

import json
from concurrent.futures import ThreadPoolExecutor

import diffusers
import numpy as np
import openai
import pytest
import torch
from openai import types
from PIL import ExifTags, Image

from launch import generate
from tests.families import assert_image_is_stock, stock_pipeline
from tests.fuzzing import fuzz
from tests.pictures import decoded, distance, encoded, photo, region, saved, with_hole
from tests.serving import assert_error, events, serving, until

PROMPT = "a photo of a cat"
STOCK = {"prompt": PROMPT, "num_inference_steps": 4}
PHOTO = ("photo.png", saved(photo()))
MANY_STEPS = 300
"""A preview that is not ready before the end is dropped."""


@pytest.fixture(scope="module")
def client(checkpoint, door):
    flags = ["--model", f"sd={checkpoint('sd')}", "--encoders", 0, "--api-key", "secret"]
    flags += ["--default", "num_inference_steps=4", "--max-pixels", 64 * 64]
    with serving(*flags, *door, key="secret") as client:
        yield client


@pytest.fixture
def assert_edited(checkpoint):
    def assert_edited(text, seed, **arguments):
        kind = "Inpaint" if "mask_image" in arguments else "Img2Img"
        parts = stock_pipeline(checkpoint("sd")).components
        pipeline = getattr(diffusers, f"StableDiffusion{kind}Pipeline")(**parts)
        generator = torch.Generator("cpu").manual_seed(seed)
        [expected] = pipeline(**{**STOCK, **arguments}, generator=generator).images
        assert np.std(expected) > 2
        np.testing.assert_allclose(np.asarray(decoded(text), int), expected, rtol=0, atol=1)

    return assert_edited


def test_the_openai_package_generates_the_stock_images(api, checkpoint):
    raw = api.images.with_raw_response.generate(
        prompt=PROMPT, model="dall-e-2", n=2, size="48x32", extra_body={"seed": 10}
    )

    answer = types.ImagesResponse.model_validate_json(raw.text, strict=True)
    assert (raw.status_code, answer.size, answer.output_format) == (200, "48x32", "png")
    assert ": null" not in raw.text
    for seed, image in zip((10, 11), answer.data, strict=True):
        arguments = {**STOCK, "width": 48, "height": 32}
        assert_image_is_stock(decoded(image.b64_json), checkpoint("sd"), arguments, seed)


def test_a_url_loads_as_it_is_given_and_without_the_key(api, client):
    [image] = api.images.generate(prompt=PROMPT, response_format="url", output_format="webp").data

    file = client.get(image.url, headers={"Authorization": ""})

    assert image.b64_json is None and image.url.startswith(client.server.url)
    assert (file.headers["content-type"], file.content[8:12]) == ("image/webp", b"WEBP")


def test_what_clients_habitually_send_is_accepted_and_the_ignored_is_named(client, checkpoint):
    habits = {"size": "auto", "num_frames": 1, "n": None, "style": None, "response_format": None}
    fields = {**habits, "prompt": PROMPT, "num_inference_steps": 1, "quality": "hd", "steps": 9}

    for model in ("", "default", "gpt-image-1", client.json("/v1/model_info")["model_path"]):
        answer = client.post("/v1/images/generations?api-version=1", json=fields | {"model": model})

        assert answer.status_code == 200, answer.text
        [image], warnings = answer.json()["data"], answer.json()["warnings"]
        assert [warning.partition(":")[0] for warning in warnings] == ["quality", "steps"]
        client.assert_stock(image, checkpoint("sd"), {**STOCK, "num_inference_steps": 1})


def test_sglangs_fields_are_honoured(api, client, checkpoint):
    keywords = {"guidance_scale": 3, "guidance_rescale": 0.7}
    fields = {"diffusers_kwargs": keywords, "generator_device": "cpu", "num_outputs_per_prompt": 2}

    answer = api.images.generate(prompt=PROMPT, extra_body=fields)

    assert len(answer.data) == 2 and answer.warnings == []
    client.assert_stock(answer.data[1].to_dict(), checkpoint("sd"), STOCK | keywords)


def test_vllm_omnis_chat_message_is_a_prompt_and_a_picture(client, assert_edited):
    picture = {"url": f"data:image/png;base64,{encoded(photo())}"}
    content = [{"type": "text", "text": PROMPT}, {"type": "image_url", "image_url": picture}]
    body = {"messages": [{"role": "user", "content": content}], "extra_body": {"seed": 3}}

    [choice] = client.post("/v1/chat/completions", json=body).json()["choices"]

    [part] = choice["message"]["content"]
    assert_edited(part["image_url"]["url"].partition(",")[2], 3, image=photo())


def test_the_openai_package_edits_with_a_mask(api, assert_edited):
    mask = ("mask.png", saved(with_hole(photo(), region())))
    more = {"seed": 5, "diffusers_kwargs": {"strength": 0.75, "eta": 0.5}}

    answer = api.images.edit(prompt=PROMPT, image=[PHOTO], mask=mask, size="48x32", extra_body=more)

    arguments = {"width": 48, "height": 32, **more["diffusers_kwargs"]}
    assert_edited(answer.data[0].b64_json, 5, image=photo(), mask_image=region(), **arguments)


def test_an_edit_can_be_json(api, assert_edited):
    images = [{"image_url": f"data:image/png;base64,{encoded(photo())}"}]
    [image] = api.images.edit(prompt=PROMPT, images=images).data
    assert_edited(image.b64_json, image.seed, image=photo())


def test_a_turned_and_misnamed_upload_is_edited_upright(api, assert_edited):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    data = saved(photo().transpose(Image.Transpose.ROTATE_90), "WEBP", lossless=True, exif=exif)

    file = ("image.png", data, "application/octet-stream")
    [image] = api.images.edit(prompt=PROMPT, image=file).data

    assert_edited(image.b64_json, image.seed, image=photo())


def test_the_generate_command_sends_a_picture_and_a_mask(client, assert_edited, tmp_path):
    photo().save(tmp_path / "in.bmp")
    region().save(tmp_path / "mask.png")
    flags = ["--image", tmp_path / "in.bmp", "--mask", tmp_path / "mask.png", "--size", "48x32"]
    flags += ["-o", tmp_path / "out.png", "--url", client.server.url, "--api-key", "secret"]

    generate.main([PROMPT, "--seed", "2", *map(str, flags)])

    made = encoded(Image.open(tmp_path / "out.png"))
    assert_edited(made, 2, image=photo(), mask_image=region(), width=48, height=32)


@pytest.mark.thorough
def test_partial_images_come_ever_nearer_to_the_stock_image(api, client, checkpoint):
    steps = {"num_inference_steps": MANY_STEPS}

    *partials, last = api.images.generate(
        prompt=PROMPT, stream=True, partial_images=2, extra_body={**steps, "seed": 1}
    )

    types.ImageGenCompletedEvent.model_validate(last.to_dict(), strict=True)
    client.assert_stock(last.to_dict(), checkpoint("sd"), STOCK | steps)
    for event in partials:
        types.ImageGenPartialImageEvent.model_validate(event.to_dict(), strict=True)
    assert [event.partial_image_index for event in partials] == [0, 1]
    early, late = (distance(decoded(event.b64_json), decoded(last.b64_json)) for event in partials)
    assert early > late > 0


def test_a_streamed_edit_ends_with_one_event_for_each_image(api, assert_edited):
    told = list(api.images.edit(prompt=PROMPT, image=PHOTO, n=2, stream=True))

    assert [event.output_index for event in told] == [0, 1]
    for event in told:
        types.ImageEditCompletedEvent.model_validate(event.to_dict(), strict=True)
        assert_edited(event.b64_json, event.seed, image=photo())


def test_a_jobs_events_include_its_previews(client):
    body = {"prompt": PROMPT, "num_inference_steps": MANY_STEPS, "previews": 1, "stream": True}

    with client.stream("POST", "/generate", json=body) as answer:
        told = list(events(answer))

    [preview] = [data for name, data in told if name == "preview"]
    assert told[-1][0] == "succeeded" and preview["id"] == told[-1][1]["id"]
    assert (preview["sample"], preview["index"]) == (0, 0) and 0 < preview["step"] < MANY_STEPS
    assert decoded(preview["b64_json"]).size == (preview["width"], preview["height"]) == (32, 32)


def test_a_cancelled_stream_raises_and_a_closed_one_cancels(api, client):
    def start(name):
        fields = {"num_inference_steps": 1000, "request_id": name}
        return api.images.generate(prompt=PROMPT, n=8, stream=True, extra_body=fields)

    stream = start("cancelled")
    client.cancel("cancelled")
    with pytest.raises(openai.APIError, match="cancelled"):
        list(stream)

    start("closed").close()
    assert client.ended("closed")["status"] == "cancelled"


def test_the_openai_package_does_not_send_a_cancelled_job_again(api, client):
    retrying = api.with_options(max_retries=2).images
    with ThreadPoolExecutor() as threads:
        fields = {"num_inference_steps": 1000}
        call = threads.submit(retrying.generate, prompt=PROMPT, n=8, extra_body=fields)
        [job] = until(lambda: client.json("/jobs", status="running")["data"])
        client.cancel(job["id"])

        assert isinstance(call.exception(), openai.ConflictError)


@pytest.mark.parametrize(
    ("fields", "param", "says"),
    [
        ({"image": openai.omit}, "image", "required"),
        ({"image": ("a.png", b"%PDF-1.7")}, "image", "PNG"),
        ({"mask": ("a.png", PHOTO[1][:-60])}, "mask", "damaged"),
        ({"image": openai.omit, "images": [{"file_id": "file-1"}]}, "images", "data URL"),
        ({"image": openai.omit, "images": [{"image_url": "cat.png"}]}, "images", "never read"),
        ({"prompt": "x" * 2_000_000}, "prompt", "10000"),
        ({"partial_images": 99}, "partial_images", "8"),
        ({"response_format": "png"}, "response_format", "b64_json"),
        ({"output_format": "mp4"}, "output_format", "/v1/videos"),
        ({"size": "1024x1024"}, "size", "--max-pixels"),
        ({"extra_body": {"diffusers_kwargs": {"etaa": 1}}}, "diffusers_kwargs.etaa", "eta?"),
        (
            {"extra_body": {"diffusers_kwargs": {"num_inference_steps": 1001}}},
            "diffusers_kwargs.num_inference_steps",
            "--max-steps",
        ),
    ],
)
def test_an_error_names_the_field_as_the_client_did(api, fields, param, says):
    with pytest.raises(openai.BadRequestError) as raised:
        api.images.edit(**{"prompt": PROMPT, "image": PHOTO, **fields})

    message = raised.value.body["message"]
    assert raised.value.param == param and message.startswith(f"{param}: ") and says in message


def test_models_are_listed_and_found_by_any_of_their_names(api, client, checkpoint):
    [model] = api.models.list()

    assert types.Model.model_validate(model.to_dict(), strict=True).id == "sd"
    found = api.models.retrieve("default")
    assert found == api.models.retrieve(str(checkpoint("sd"))) and found.id == model.id
    tasks = found.accepts["tasks"]
    assert "strength" in tasks["image"]["fields"] and "strength" not in tasks["text"]["fields"]
    assert tasks["text"]["defaults"]["num_inference_steps"] == 4  # the server's --default
    with pytest.raises(openai.NotFoundError):
        api.models.retrieve("someone/else")
    with pytest.raises(openai.AuthenticationError):
        api.with_options(api_key="wrong").models.list()
    info = client.json("/v1/model_info")
    assert info["is_image_gen"] and {"text", "image", "mask"} <= set(info["tasks"])


def test_an_image_model_has_no_videos(client):
    answer = client.post("/v1/videos", content=json.dumps(STOCK))
    assert "not videos" in assert_error(answer, 400, "invalid_request", "model")
    assert_error(client.get(f"/v1/videos/{client.generate(**STOCK)['id']}"), 404, "not_found")
    assert client.json("/v1/videos")["data"] == []


@pytest.mark.thorough
def test_no_request_of_the_schema_gets_a_500_or_an_answer_outside_it(client):
    paths = "^/(generate|jobs|files|health|live|status|metrics|timeline|v1/(images|chat|model))"
    statuses = fuzz(client, paths, examples=10, prompt=PROMPT, num_inference_steps=2)
    assert statuses[200] > 50 and statuses[400] > 50
