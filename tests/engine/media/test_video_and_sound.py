"""Videos and sounds through a real server, against stock diffusers."""

import asyncio
import contextlib
import io
from fractions import Fraction

import numpy as np
import openai
import pytest
import torch
from diffusers import WanVideoToVideoPipeline
from playwright.sync_api import expect

from benchmarks.harness.faults import until
from engine import AsyncClient, Client
from launch import generate
from tests.architectures.parts import picture
from tests.architectures.sounds import RATE
from tests.clips import as_text, filmed, heard, recorded, scene, seen, tone
from tests.engine.console.conftest import browser, visit  # noqa: F401
from tests.engine.media.conftest import KEY, OTHER_KEY
from tests.engine.media.expecting import (
    SHORT,
    SMALL,
    assert_frames,
    assert_samples,
    data_of,
    images,
    stock,
    upload,
)
from tests.pictures import distance, encoded, saved
from tests.serving import ENDLESS_STEPS, assert_error
from tests.serving import Client as Http

SIZE = {"width": 48, "height": 32}


def restyled(checkpoint, frames):
    return stock(checkpoint("wan"), SHORT | SIZE, WanVideoToVideoPipeline, video=images(frames))


def made(client, **fields):
    [output] = client.generate(**fields)["outputs"]
    return output, data_of(client, output)


def test_every_frame_of_a_video_is_used_at_its_rate_and_its_size(client, checkpoint):
    frames, rate = scene(7), Fraction(30000, 1001)

    output, data = made(client, **SHORT, video=as_text(filmed(frames, fps=rate)))

    assert (output["width"], output["height"], seen(data)[1]) == (48, 32, rate)
    assert output["duration"] == pytest.approx(7 / rate, abs=1e-5)
    # Wan makes 5 or 9 frames, so the last one is repeated, and dropped again.
    assert_frames(data, restyled(checkpoint, [*frames, frames[-1], frames[-1]]), count=7)


@pytest.mark.parametrize(
    ("fields", "chosen", "rate"),
    [
        ({"num_frames": 5}, [0, 1, 2, 3, 4], 8),
        ({"fps": 4}, [0, 2, 4, 6, 8], 4),
        ({"fps": "32/2", "num_frames": 5}, [0, 0, 1, 1, 2], 16),
        ({"duration": 0.625}, [0, 1, 2, 3, 4], 8),
    ],
)
def test_frames_are_chosen_as_the_manual_says(client, checkpoint, fields, chosen, rate):
    frames = scene(10)

    _, data = made(client, **SHORT, **fields, video=upload(client, filmed(frames, fps=8)))

    assert seen(data)[1] == rate
    assert_frames(data, restyled(checkpoint, [frames[index] for index in chosen]))


def test_a_phones_video_of_an_odd_size_keeps_its_proportions_with_even_sides(client):
    video = as_text(filmed(scene(5, 75, 41), "webm", "libvpx-vp9", "yuv420p", turn=(90, False)))

    sizes = [made(client, **SHORT, video=video, **size)[0] for size in ({}, {"width": 20})]

    assert [(output["width"], output["height"]) for output in sizes] == [(40, 76), (20, 36)]


def test_vace_takes_a_video_a_mask_at_another_rate_and_a_reference(client, checkpoint):
    frames, reference = scene(5), picture(48, 32)
    masks = [
        np.full((32, 48, 3), 255, np.uint8) * (np.arange(48) < 5 * n)[:, None] for n in range(10)
    ]
    files = {"video": filmed(frames, fps=8), "mask_video": filmed(masks, fps=16)}

    _, data = made(
        client,
        **SHORT,
        model="vace",
        image=encoded(reference),
        **{field: upload(client, file) for field, file in files.items()},
    )

    given = {
        "video": images(frames),
        "mask": images(masks[::2], "L"),
        "reference_images": reference,
    }
    assert_frames(data, stock(checkpoint("wan_vace"), SHORT | SIZE, num_frames=5, **given))


def test_a_video_goes_from_a_first_frame_to_a_last_one(client, checkpoint):
    ends, request = {"image": picture(48, 32), "last_image": picture(48, 32, 1)}, SHORT | SIZE
    files = {name: encoded(image) for name, image in ends.items()}

    job = client.generate(**request, **files, model="ends", num_frames=5, n=2)

    assert not job["failovers"]
    for seed, output in enumerate(job["outputs"], request["seed"]):
        expected = stock(checkpoint("wan_ends"), request | {"seed": seed}, num_frames=5, **ends)
        assert_frames(data_of(client, output), expected)


@pytest.mark.parametrize(("fields", "rate"), [({}, 24), ({"fps": "25/2"}, 12.5)])
def test_ltx2_makes_a_video_with_its_sound_at_the_rate_it_was_made_for(
    client, checkpoint, fields, rate
):
    request = SHORT | {"width": 32, "height": 32, "num_frames": 13}
    expected = stock(checkpoint("ltx2_with_sound"), request, frame_rate=float(rate))

    output, data = made(client, **request, **fields, model="ltx2")

    assert_frames(data, expected)
    samples, sample_rate = heard(data)
    assert (seen(data)[1], sample_rate) == (rate, 24_000)
    assert output["duration"] == pytest.approx(13 / rate, abs=1e-5)
    length = expected.sound.shape[1] - 1024
    assert distance(samples[:, :length], expected.sound[:, :length]) < 0.2 * expected.sound.std()
    assert_samples(
        made(client, **request, **fields, model="ltx2", output_format="flac")[1], expected
    )


@pytest.mark.parametrize(
    ("model", "family", "keyword"),
    [
        ("stable", "stable_audio_open", "audio_end_in_s"),
        ("ace", "ace", "audio_duration"),
        ("ldm", "audio_ldm", "audio_length_in_s"),
    ],
)
def test_a_sound_is_stocks(client, checkpoint, model, family, keyword):
    output, data = made(client, **SMALL, model=model, duration=1.2, previews=2)

    assert (output["content_type"], output["duration"], output["width"]) == ("audio/wav", 1.2, 0)
    assert heard(data)[1] == RATE
    assert_samples(data, stock(checkpoint(family), SMALL, **{keyword: 1.2}))


def test_a_sound_goes_in_as_each_pipeline_wants_it_and_gives_the_length(client, checkpoint):
    samples = torch.from_numpy(tone(1.6, RATE))
    file = as_text(recorded(samples.numpy(), RATE))
    initial = {"initial_audio_waveforms": samples[None], "initial_audio_sampling_rate": RATE}
    both = {"src_audio": samples, "reference_audio": samples, "lyrics": "la la"}
    lyrics = {"pipeline_args": {"lyrics": "la la"}}

    _, stable = made(client, **SMALL, model="stable", audio=file)
    _, ace = made(client, **SMALL, model="ace", audio=file, reference_audio=file, **lyrics)

    assert_samples(
        stable, stock(checkpoint("stable_audio_open"), SMALL, audio_end_in_s=1.6, **initial)
    )
    assert_samples(ace, stock(checkpoint("ace"), SMALL, audio_duration=1.6, **both))


def test_accept_chooses_a_sounds_format(client):
    request = SMALL | {"model": "stable", "duration": 1}

    answer = client.post("/generate", json=request, headers={"Accept": "audio/mpeg"})

    assert answer.headers["content-type"] == "audio/mpeg" and heard(answer.content)[0].std() > 0.01


def test_an_earlier_video_or_its_sound_is_an_input_even_if_its_job_is_deleted(client):
    first = client.generate(**SHORT, model="ltx2", width=32, height=32, num_frames=9)
    named = {"job": first["id"]}
    copy = as_text(data_of(client, first["outputs"][0]))

    for fields, field in ((SHORT, "video"), (SMALL | {"model": "stable"}, "audio")):
        assert (
            made(client, **fields, **{field: named})[1]
            == made(client, **fields, **{field: copy})[1]
        )
    later = client.submit(**SHORT, video=named)
    client.delete(f"/jobs/{first['id']}").raise_for_status()

    assert client.ended(later)["outputs"][0]["duration"] == 9 / 24


def test_the_tasks_come_from_the_signatures(client):
    accepts = {m: client.json(f"/v1/models/{m}")["accepts"] for m in ("wan", "vace", "ends", "ace")}

    assert {name: sorted(own["tasks"]) for name, own in accepts.items()} == {
        "wan": ["text", "video"],
        "vace": [
            "image",
            "image+video",
            "image+video+mask_video",
            "text",
            "video",
            "video+mask_video",
        ],
        "ends": ["image", "image+last_image"],
        "ace": ["audio", "audio+reference_audio", "reference_audio", "text"],
    }
    assert [own["sound"] for own in accepts.values()] == [False, False, False, True]


VIDEO, SOUND = as_text(filmed(scene(5))), as_text(recorded(tone(1, RATE), RATE))


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"video": as_text(b"not a video" * 9)}, "video", "not a video in MP4, MOV, WebM"),
        ({"video": VIDEO[: len(VIDEO) // 2]}, "video", "damaged"),
        ({"video": encoded(picture(8, 8))}, "video", "not a video"),
        ({"video": SOUND}, "video", "has no video"),
        ({"video": "https://example.com/a.mp4"}, "video", "nor URLs fetched"),
        ({"video": [VIDEO]}, "video", "must be base64"),
        ({"video": {"upload": "0" * 32}}, "video", "no upload"),
        ({"video": as_text(filmed(scene(41)))}, "video", "--max-frames"),
        ({"video": as_text(filmed(scene(32), fps=1))}, "video", "--max-input-seconds"),
        ({"video": as_text(filmed(scene(1, 600, 600)))}, "video", "--max-pixels"),
        ({"video": VIDEO, "num_frames": 9}, "num_frames", "has only 5"),
        ({"video": VIDEO, "mask_image": encoded(picture(8, 8))}, "mask_image", "mask_video"),
        ({"video": VIDEO, "mask_video": VIDEO}, "mask_video", "cannot work from"),
        ({"mask_video": VIDEO}, "video", "is needed"),
        ({"audio": SOUND}, "audio", "cannot work from"),
        ({"duration": 1, "num_frames": 5}, "duration", "num_frames"),
        ({"fps": "30/0"}, "fps", "valid"),
        ({"output_format": "wav"}, "output_format", "no sound"),
        (
            {"model": "vace", "video": VIDEO, "mask_video": as_text(filmed(scene(2)))},
            "mask_video",
            "lasts 0.25 s",
        ),
        ({"model": "ltx2", "fps": 1, "num_frames": 33}, "num_frames", "--max-seconds"),
        (
            {"model": "ltx2", "fps": 8, "pipeline_args": {"frame_rate": 9}},
            "pipeline_args.frame_rate",
            "equal",
        ),
        ({"model": "stable", "audio": VIDEO}, "audio", "has no sound"),
        ({"model": "stable", "duration": 21}, "duration", "--max-seconds"),
        ({"model": "stable", "duration": 3}, "duration", "longer than the model maximum"),
        ({"model": "stable", "output_format": "png"}, "output_format", "wav"),
        ({"model": "stable", "size": "64x64"}, "size", "does not take"),
        ({"model": "stable", "num_frames": 5}, "num_frames", "duration"),
        ({"model": "stable", "then": [{"model": "ends"}]}, "then[0]", "makes sound"),
        (
            {"model": "ace", "pipeline_args": {"audio_duration": 21}},
            "pipeline_args.audio_duration",
            "20",
        ),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_a_bad_request_is_refused_by_its_field(client, fields, param, words):
    answer = client.post("/generate", json=SMALL | fields)

    assert words in assert_error(answer, 400, "invalid_request", param)


def test_an_upload_is_for_its_tenant_alone(client):
    data = filmed(scene(5))
    answer = client.post("/uploads", content=data).json()
    path, request = f"/uploads/{answer['id']}", SHORT | {"video": {"upload": answer["id"]}}

    with Http(client.server, OTHER_KEY) as stranger:
        assert_error(stranger.post("/jobs", json=request), 400, "invalid_request", "video")
        for refused in (stranger.get(path), stranger.delete(path)):
            assert_error(refused, 404, "not_found")
    assert_error(client.get(f"/files/{answer['id']}.upload"), 404, "not_found")
    assert answer["bytes"] == len(data) and client.json(path) == answer
    client.generate(**request)
    assert client.json(path)["expires_at"] > answer["expires_at"]


def test_a_job_outlasts_the_upload_that_it_was_accepted_with(client, state):
    video, folder = upload(client, filmed(scene(5))), state / "outputs"
    job = client.submit(**SHORT | {"num_inference_steps": ENDLESS_STEPS}, video=video)

    client.delete(f"/uploads/{video['upload']}").raise_for_status()

    assert_error(
        client.post("/jobs", json=SHORT | {"video": video}), 400, "invalid_request", "video"
    )
    until(lambda: client.job(job)["progress"]["step"])
    assert (folder / f"{video['upload']}.upload").exists()
    client.cancel(job)


def test_a_bad_upload_is_refused_and_leaves_nothing(client, state):
    endless = (bytes(2**20) for _ in range(9))

    assert "--max-file-mb" in assert_error(
        client.post("/uploads", content=endless), 413, "too_large"
    )
    assert "empty" in assert_error(client.post("/uploads"), 400, "invalid_request")
    form = client.post("/uploads", files={"file": b"video"})
    assert "--data-binary" in assert_error(form, 400, "invalid_request")
    until(lambda: not any((state / "spool").iterdir()))


def test_a_picture_can_be_an_upload_too(client):
    request, image = SHORT | SIZE | {"model": "ends", "num_frames": 5}, picture(48, 32)

    by_reference = made(client, **request, image=upload(client, saved(image)))[1]

    assert by_reference == made(client, **request, image=encoded(image))[1]


def test_the_python_clients_take_frames_and_files_and_upload_large_ones(
    client, state, checkpoint, tmp_path, monkeypatch
):
    frames, url = scene(5), client.server.url
    (file := tmp_path / "clip.mov").write_bytes(filmed(frames))
    expected, folder = restyled(checkpoint, frames), state / "outputs"

    async def asynchronously():
        async with AsyncClient(url, KEY) as own:
            return await own.generate(**SHORT, video=file)

    with Client(url, KEY) as own:
        jobs = [own.generate(**SHORT, video=v) for v in (images(frames), own.upload(file))]
        monkeypatch.setattr("engine.requests.python_values.UPLOAD_BYTES", 100)
        monkeypatch.setattr("engine.wire.as_json", lambda fields: fields)  # A path is no JSON.
        before = set(folder.glob("*.upload"))
        jobs += own.generate(**SHORT, video=file), asyncio.run(asynchronously())
        assert set(folder.glob("*.upload")) <= before
        sound = own.generate(**SMALL, model="stable", duration=1, output_format="mp3").outputs[0]

    for job in jobs:
        assert_frames(job.outputs[0].data, expected)
    assert [job.outputs[0].duration for job in jobs] == [5 / 16, 5 / 8, 5 / 8, 5 / 8]
    assert sound.suffix == ".mp3" and "<audio controls" in sound._repr_html_()


def test_the_command_line_takes_videos_and_saves_sounds(client, checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "Clip.MOV").write_bytes(filmed(frames := scene(5)))
    (tmp_path / "rows.csv").write_text("prompt,video,seed,filename\na cat,clip.mov,5,cat\n")
    common = ["--url", client.server.url, "--api-key", KEY, "--steps", "3", "--seed", "5"]
    short = ["--set", "max_sequence_length=24"]

    with contextlib.redirect_stdout(printed := io.StringIO()):
        generate.main(["a cat", *common, *short, "--video", "Clip.MOV"])
        generate.main(["--prompts", "rows.csv", "--out", "all", *common, *short])
        generate.main(["a cat", *common, "--model", "ace", "--duration", "1.2", "-o", "a.flac"])

    for name in ("out.mp4", "all/cat.mp4"):
        assert_frames((tmp_path / name).read_bytes(), restyled(checkpoint, frames))
    expected = stock(checkpoint("ace"), SMALL, audio_duration=1.2)
    assert_samples((tmp_path / "a.flac").read_bytes(), expected)
    assert "a.flac (1.2 s, seed 5)" in printed.getvalue()


def test_openais_client_gives_a_video_as_its_reference_and_gets_one_with_sound(client, checkpoint):
    frames, fields = scene(9), {name: SHORT[name] for name in SHORT.keys() - {"prompt"}}
    with openai.OpenAI(base_url=f"{client.server.url}/v1", api_key=KEY, max_retries=0) as own:

        def video(extra=(), **arguments):
            created = own.videos.create(
                prompt="a cat", extra_body=fields | dict(extra), **arguments
            )
            client.ended(created.id)
            return own.videos.retrieve(created.id), own.videos.download_content(created.id).read()

        edited, data = video(input_reference=("a.mov", filmed(frames)), seconds="0.625")
        file = {"file_id": upload(client, filmed(frames[:5]))["upload"]}
        by_id = video(extra={"input_reference": file})[1]
        talking, with_sound = video(model="ltx2", size="32x32", seconds="0.5")
        with pytest.raises(openai.BadRequestError, match="makes sound"):
            own.images.generate(prompt="a cat", model="ace")

    assert (edited.seconds, edited.size, talking.seconds) == ("0.625", "48x32", "0.5")
    for file in (data, by_id):
        assert_frames(file, restyled(checkpoint, frames[:5]))
    assert len(seen(with_sound)[0]) == 12 and heard(with_sound)[0].std() > 0.01


PLAY = """async (player) => {
    const context = new AudioContext(), meter = context.createAnalyser();
    context.createMediaElementSource(player).connect(meter).connect(context.destination);
    await context.resume();
    player.loop = true;
    await player.play();
    const levels = new Float32Array(meter.fftSize);
    do {
        await new Promise(requestAnimationFrame);
        meter.getFloatTimeDomainData(levels);
    } while (!levels.some((level) => Math.abs(level) > 0.02) || !player.currentTime);
    return [player.duration, player.videoWidth ?? 0, player.webkitDecodedFrameCount > 0];
}"""


def fill_and_generate(page, model, **fields):
    page.locator("[name=model]").select_option(model)
    for label, value in {"Prompt": "a cat", "Steps": 3, "Seed": 5, **fields}.items():
        page.get_by_label(label, exact=True).fill(str(value))
    with page.expect_response(
        lambda answer: answer.request.method == "POST" and "jobs" in answer.url
    ) as sent:
        page.get_by_role("button", name="Generate").click()
    return sent.value.json()["id"]


def test_the_console_plays_a_video_with_its_sound_and_a_sound_alone(client, visit):  # noqa: F811
    page = visit(client.server.url, KEY)
    expect(page.get_by_label("Frames", exact=True)).to_be_visible()

    job = fill_and_generate(page, "ltx2", Width=32, Height=32, Frames=25)
    name = client.ended(job)["outputs"][0]["url"].rpartition("/")[2]
    video = page.locator(f"#outputs video[src$='{name}']")
    assert video.evaluate(PLAY) == [pytest.approx(25 / 24, abs=0.05), 32, True]
    expect(page.locator("#viewer-state")).to_contain_text("32 × 32 · 1.04 s long")  # noqa: RUF001

    job = fill_and_generate(page, "stable", Seconds=1.5)
    name = client.ended(job)["outputs"][0]["url"].rpartition("/")[2]
    assert page.locator(f"#outputs audio[src$='{name}']").evaluate(PLAY) == [1.5, 0, False]
    expect(page.get_by_role("link", name="Download")).to_have_attribute("download", "5.wav")
    expect(page.get_by_label("Width")).to_be_hidden()


def test_the_console_takes_a_video_and_names_it_if_it_is_damaged(client, checkpoint, visit):  # noqa: F811
    page, frames = visit(client.server.url, KEY), scene(5)
    chooser = page.get_by_label("Video to start from", exact=True)

    def choose(data):
        chooser.set_input_files({"name": "a.mov", "mimeType": "video/quicktime", "buffer": data})

    expect(chooser).to_be_visible()
    choose(b"nothing like a video")
    page.get_by_label("Prompt", exact=True).fill("a cat")
    page.get_by_role("button", name="Generate").click()
    expect(page.locator("#refusal")).to_contain_text("Video to start from: is damaged")
    choose(filmed(frames))
    job = fill_and_generate(page, "wan", **{"Text tokens": 24})

    assert_frames(data_of(client, client.ended(job)["outputs"][0]), restyled(checkpoint, frames))
    page.get_by_role("button", name="Remove video to start from").click()
    expect(page.get_by_label("Strength", exact=True)).to_be_hidden()
