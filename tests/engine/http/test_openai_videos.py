"""OpenAI's video API, and videos on the other routes."""

import io

import diffusers
import numpy as np
import openai
import pytest
import torch
from openai import types
from PIL import Image

from launch import generate
from stages.media.rendering import OutputSpec, render
from tests.families import arguments, stock, stock_pipeline
from tests.fuzzing import fuzz
from tests.pictures import decoded, distance, photo, played, saved
from tests.serving import ENDLESS_STEPS, FUSED, assert_error, serving, until

FAMILY = "wan_ti2v"
STOCK = arguments(FAMILY, num_inference_steps=3, width=32, height=32)
PROMPT = STOCK["prompt"]
pytestmark = pytest.mark.filterwarnings("ignore:The Sora API")


@pytest.fixture(scope="module")
def client(checkpoint, door):
    defaults = [("--default", f"{key}={value}") for key, value in STOCK.items() if key != "prompt"]
    flags = ["--model", f"wan={checkpoint(FAMILY)}", "--max-steps", ENDLESS_STEPS]
    flags += ["--max-pixels", 64 * 64, "--max-frames", 16]
    with serving(*FUSED, *door, *flags, *sum(defaults, ())) as client:
        yield client


@pytest.fixture
def assert_stock(checkpoint):
    """H.264 loses much of a random model's noise, so the stock frames go through it as well."""

    def assert_stock(data, seed, frames=5, fps=16, **changes):
        pipeline = stock_pipeline(checkpoint(FAMILY))
        if "image" in changes:
            pipeline = diffusers.WanImageToVideoPipeline(
                **pipeline.components, expand_timesteps=True
            )

        def made(seed):
            generator = torch.Generator("cpu").manual_seed(seed)
            [array] = pipeline(**STOCK | changes, generator=generator).frames
            return played(render(array, OutputSpec("mp4", frames=frames, fps=fps)).data)[0]

        own, other = made(seed), made(seed + 1)
        shown, kind = played(data)
        assert kind == ("h264", "yuv420p", fps)
        assert len(shown) == frames and distance(shown, own) < distance(shown, other) / 2

    return assert_stock


def finished(api, video):
    return until(lambda: (now := api.videos.retrieve(video.id)).completed_at and now)


def assert_valid(video):
    # OpenAI's type lists only the sizes of its own model.
    types.Video.model_validate({**video.to_dict(), "size": "1280x720"}, strict=True)


def test_the_openai_package_makes_downloads_and_deletes_a_video(api, client, assert_stock):
    raw = api.videos.with_raw_response.create(
        prompt=PROMPT, model="sora-2", seconds="1", size="64x32", extra_body={"fps": 8, "seed": 4}
    )
    created, video = raw.parse(), finished(api, raw.parse())

    assert (raw.status_code, created.status, video.status) == (200, "queued", "completed")
    for each in (created, video):
        assert_valid(each)
        assert (each.size, each.seconds, each.prompt, each.model) == ("64x32", "1", PROMPT, "wan")
    assert (created.progress, video.progress) == (0, 100)
    data = api.videos.download_content(video.id).read()
    assert_stock(data, 4, frames=8, fps=8, num_frames=9, width=64)
    still = Image.open(
        io.BytesIO(api.videos.download_content(video.id, variant="thumbnail").read())
    )
    assert distance(still, played(data)[0][0]) < 5

    deleted = api.videos.delete(video.id)
    assert types.VideoDeleteResponse.model_validate(deleted.to_dict(), strict=True).deleted
    assert_error(client.get(video.urls[0]), 404, "not_found")
    with pytest.raises(openai.NotFoundError):
        api.videos.retrieve(video.id)


def test_a_video_starts_from_its_reference(api, assert_stock):
    file = ("first", saved(photo(32, 32)), "application/octet-stream")

    video = finished(api, api.videos.create(prompt=PROMPT, input_reference=file))

    assert_stock(api.videos.download_content(video.id).read(), video.seed, image=photo(32, 32))


@pytest.mark.parametrize("body", ["json", "data"])
def test_load_generators_send_json_or_a_plain_form(api, client, assert_stock, body):
    fields = {"prompt": PROMPT, "num_frames": 1, "num_outputs_per_prompt": 2, "seed": 1}

    answer = client.post("/v1/videos", **{body: {**fields, "seconds": 4, "profile": True}})

    video = finished(api, types.Video.construct(**answer.json()))
    assert [warning.partition(":")[0] for warning in video.warnings] == ["seconds", "profile"]
    assert_stock(client.get(video.urls[1]).content, 2, frames=1, num_frames=1)


def test_videos_are_listed_page_by_page_in_either_order(api, client):
    client.delete("/jobs")
    made = [finished(api, api.videos.create(prompt=PROMPT)).id for _ in range(3)]
    api.images.generate(prompt=PROMPT)

    assert [video.id for video in api.videos.list(limit=2, order="asc")] == made
    assert [video.id for video in api.videos.list(limit=2)] == made[::-1]


def test_a_video_has_no_content_while_it_runs_or_once_it_is_cancelled(api, client):
    video = api.videos.create(prompt=PROMPT, extra_body={"num_inference_steps": ENDLESS_STEPS})
    until(lambda: api.videos.retrieve(video.id).status == "in_progress")
    with pytest.raises(openai.NotFoundError, match="in_progress"):
        api.videos.download_content(video.id)

    client.cancel(video.id)

    failed = api.videos.poll(video.id)
    assert_valid(failed)
    assert (failed.status, failed.error.code) == ("failed", "cancelled")


@pytest.mark.parametrize(
    ("fields", "param", "says"),
    [
        ({"seconds": "12"}, "seconds", "--max-frames"),
        ({"seconds": "long"}, "seconds", "number"),
        ({"seconds": "0"}, "seconds", "positive"),
        ({"input_reference": ("a.png", b"text")}, "input_reference", "PNG"),
        ({"extra_body": {"input_reference": {"file_id": "a"}}}, "input_reference", "data URL"),
        ({"extra_body": {"output_format": "png"}}, "output_format", "mp4"),
    ],
)
def test_an_error_names_the_field_as_the_client_did(api, fields, param, says):
    with pytest.raises(openai.BadRequestError, match=says) as raised:
        api.videos.create(prompt=PROMPT, **fields)
    assert raised.value.param == param


def test_an_image_from_a_video_model_is_one_frame(api, checkpoint):
    [image] = api.images.generate(prompt=PROMPT).data

    [[frame]] = stock(checkpoint(FAMILY), {**STOCK, "num_frames": 1}, image.seed) * 255
    np.testing.assert_allclose(decoded(image.b64_json), frame.round(), rtol=0, atol=1)


def test_a_video_can_be_the_answer_itself_and_is_served_in_ranges(client, assert_stock):
    answer = client.post("/generate", json={**STOCK, "seed": 6}, headers={"Accept": "video/mp4"})
    [output] = client.job(answer.headers["x-job-id"])["outputs"]

    part = client.get(output["url"], headers={"Range": "bytes=4-99"})

    assert_stock(answer.content, 6)
    assert answer.headers["content-type"] == part.headers["content-type"] == "video/mp4"
    assert (part.status_code, part.content) == (206, answer.content[4:100])


def test_a_rate_need_not_be_whole(client):
    [output] = client.generate(**STOCK, fps=23.976)["outputs"]

    assert float(played(client.get(output["url"]).content)[1][2]) == pytest.approx(23.976, abs=1e-4)


def test_each_video_can_be_deleted_while_paging(api):
    for _ in range(3):
        finished(api, api.videos.create(prompt="a cat"))

    for video in api.videos.list(limit=2):
        api.videos.delete(video.id)

    assert api.videos.list().data == []


def test_the_generate_command_writes_an_mp4(client, assert_stock, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    generate.main([PROMPT, "--url", client.server.url, "--seed", "2", "--frames", "4"])

    assert_stock((tmp_path / "out.mp4").read_bytes(), 2, frames=4)


@pytest.mark.thorough
def test_no_request_of_the_schema_gets_a_500_or_an_answer_outside_it(client):
    statuses = fuzz(client, "^/v1/videos", examples=10, prompt=PROMPT)
    assert statuses[200] > 10 and statuses[400] > 10
