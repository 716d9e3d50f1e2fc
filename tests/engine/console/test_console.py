"""The console in Chromium, on the demo model behind keys."""

import base64
import io
import os
import re
import subprocess

import numpy as np
import psutil
import pytest
import torch
from diffusers import StableDiffusionInpaintPipeline
from PIL import Image, ImageOps
from playwright.sync_api import expect

from stages.demo import CHECKPOINT
from tests.families import assert_image_is_stock
from tests.serving import ENDLESS_STEPS, FUSED, Client, serving, until

PROMPT = "a red circle on a blue background"
KEY, OTHER_KEY, ADMIN_KEY = "painter", "stranger", "admin"
FLAGS = ["--api-key", KEY, "--api-key", OTHER_KEY, "--admin-api-key", ADMIN_KEY]
FLAGS += ["--encoders", 0, "--denoisers", 2, "--max-batch-size", 1, "--max-steps", ENDLESS_STEPS]


@pytest.fixture(scope="module")
def client():
    with serving(*FLAGS, key=KEY) as client:
        yield client


@pytest.fixture
def page(client, visit):
    page = visit(f"{client.server.url}/", KEY, permissions=["clipboard-read", "clipboard-write"])
    expect(page.get_by_label("Steps", exact=True)).to_be_visible()
    yield page
    for job in client.json("/jobs")["data"]:
        client.delete(f"/jobs/{job['id']}")


def generate(page, prompt=PROMPT, **settings):
    """Gives what was sent, and the job's id."""
    page.get_by_label("Prompt", exact=True).fill(prompt)
    for label, value in settings.items():
        page.get_by_label(label, exact=True).fill(str(value))
    with page.expect_response(lambda answer: answer.request.method == "POST") as posted:
        page.get_by_role("button", name="Generate").click()
    return posted.value.request.post_data_json, posted.value.json().get("id")


def downloaded(page):
    with page.expect_download() as download:
        page.get_by_role("link", name="Download").click()
    return Image.open(download.value.path())


def opened(data_url):
    return Image.open(io.BytesIO(base64.b64decode(data_url.partition(",")[2])))


def test_a_picture_is_made_downloaded_and_made_again_from_its_settings(page, client, tmp_path):
    prompt, seed = f"{PROMPT} <img src=x onerror=alert(1)> it's $HOME", 2**62 + 1
    generate(page, prompt, Steps=4, Seed=seed, Guidance=0)
    image = downloaded(page)

    request = {"prompt": prompt, "num_inference_steps": 4, "guidance_scale": 0}
    assert_image_is_stock(image, CHECKPOINT, request, seed)
    page.reload()
    page.locator("#gallery").get_by_role("button", name=prompt).click()
    expect(page.locator("#viewer-prompt")).to_have_text(prompt)
    assert not page.locator("img[src=x]").count()

    page.get_by_role("button", name="Copy as curl").click()
    expect(page.get_by_role("button", name="Copied")).to_be_visible()
    command = page.evaluate("navigator.clipboard.readText()")
    assert KEY not in command
    subprocess.run(command, shell=True, check=True, cwd=tmp_path, env={**os.environ, "KEY": KEY})
    assert_image_is_stock(Image.open(tmp_path / f"{seed}.png"), CHECKPOINT, request, seed)

    page.get_by_role("button", name="Use these settings").click()
    expect(page.get_by_label("Seed", exact=True)).to_have_value(str(seed))
    expect(page.get_by_label("Guidance", exact=True)).to_have_value("0")
    expect(page.get_by_label("Prompt", exact=True)).to_have_value(prompt)


def test_a_job_shows_its_place_then_its_progress_and_a_preview_and_is_cancelled(page, client):
    holders = [client.submit(prompt="", num_inference_steps=ENDLESS_STEPS) for _ in range(2)]
    for holder in holders:
        client.reached(holder, "running")

    _, job = generate(page, Steps=900)
    expect(page.get_by_role("status")).to_contain_text("Number 1 in the queue")
    for holder in holders:
        client.cancel(holder)
    expect(page.get_by_role("status")).to_contain_text(re.compile(r"Step \d+ of 900"))
    expect(page.get_by_alt_text("Preview")).to_have_js_property("naturalWidth", 64)
    assert 0 < page.get_by_role("progressbar").evaluate("bar => bar.value") < 1
    page.get_by_role("button", name="Cancel", exact=True).click()

    expect(page.get_by_role("status")).to_have_text("Cancelled")
    assert client.job(job)["status"] == "cancelled"


def test_a_mask_that_is_painted_on_a_phones_photo_is_inpainted(page, client, tmp_path):
    lying, exif = Image.new("RGB", (64, 96), "blue"), Image.Exif()
    exif[0x0112] = 6
    lying.save(tmp_path / "photo.jpg", exif=exif)
    expect(page.get_by_label("Strength", exact=True)).to_be_hidden()
    page.get_by_label("Image to start from").set_input_files(tmp_path / "photo.jpg")
    canvas = page.get_by_role("application", name="Mask")
    canvas.scroll_into_view_if_needed()
    box = canvas.bounding_box()
    page.mouse.move(box["x"] + 0.1 * box["width"], box["y"] + 0.25 * box["height"])
    page.mouse.down()
    page.mouse.move(box["x"] + 0.4 * box["width"], box["y"] + 0.25 * box["height"], steps=3)
    page.mouse.up()
    for key in ("ArrowDown",) * 13 + ("Space",):
        canvas.press(key)

    page.get_by_label("Keep the unpainted part").uncheck()
    sent, _ = generate(page, Steps=4, Seed=1, Strength=1, Width=96, Height=64)

    mask = opened(sent["mask_image"]).convert("RGB")
    white = np.asarray(mask)[..., 0] > 127
    assert mask.size == (96, 64) and white[16, 10:38].all() and white[49, 38]
    assert not white[:, 50:].any() and not white[28:38].any()
    photo = ImageOps.exif_transpose(Image.open(tmp_path / "photo.jpg"))
    stock = StableDiffusionInpaintPipeline.from_pretrained(CHECKPOINT)
    settings = {"num_inference_steps": 4, "strength": 1, "width": 96, "height": 64}
    generator = torch.Generator().manual_seed(1)
    [expected] = stock(PROMPT, photo, mask, generator=generator, **settings).images
    assert np.abs(np.asarray(downloaded(page), int) - np.asarray(expected, int)).max() <= 1


def test_a_refused_field_is_marked_and_explained(page):
    generate(page, Width=90000, Height=90000)

    expect(page.locator("#refusal")).to_contain_text("Width: an image can have at most")
    expect(page.get_by_label("Width")).to_be_focused()


@pytest.fixture
def killable(visit):
    """Gives a server whose workers are processes, and its page."""
    with serving(*FLAGS, key=KEY, ray=True) as client:
        yield client, visit(f"{client.server.url}/", KEY)
        client.cancel("endless")


@pytest.mark.thorough
def test_a_killed_workers_sample_moves_on_the_timeline(killable, visit):
    client, page = killable
    job = client.submit(prompt=PROMPT, num_inference_steps=ENDLESS_STEPS, request_id="endless")
    client.reached(job, "running")
    spare, victim = sorted(client.workers("denoiser"), key=lambda worker: worker["active"])
    page.get_by_role("link", name="Operate").click()
    expect(page.get_by_role("img", name="1 of 1 slots taken")).to_have_count(1)

    psutil.Process(victim["pid"]).kill()

    story = f"was lost on {victim['id']}, and went on at {spare['id']}."
    expect(page.locator("#moves")).to_have_text(f"Sample 0 of job {job} {story}")
    expect(page.locator("#timeline path.lost")).to_have_count(1)
    expect(page.locator("#timeline title", has_text=f"{spare['id']}: running")).to_have_count(1)
    stranger = visit(f"{client.server.url}/#operate", OTHER_KEY)
    expect(stranger.locator("#moves")).to_have_text(f"Sample 0 of another key's job {story}")
    assert job not in stranger.content()


@pytest.fixture
def pools_restored(client):
    yield
    with Client(client.server, ADMIN_KEY) as admin:
        admin.patch("/pools", json={"denoisers": 2}).raise_for_status()
    until(lambda: len(client.workers("denoiser")) == 2 and client.all_ready())


def test_resizing_and_draining_ask_for_the_admin_key(page, client, pools_restored):
    until(client.all_ready)
    page.get_by_role("link", name="Operate").click()
    expect(page.get_by_role("region", name="Encoders")).to_contain_text("fused into the denoisers")

    page.get_by_label("Number of denoisers").fill("1")
    page.keyboard.press("Enter")
    expect(page.get_by_role("dialog")).to_contain_text("admin key")
    page.keyboard.type(f"{ADMIN_KEY}\n")
    expect(page.get_by_role("button", name="Drain denoiser")).to_have_count(1)
    page.get_by_role("button", name="Drain decoder-0").click()

    expect(page.get_by_role("region", name="Decoders")).to_contain_text("1 restarted")
    assert len(client.workers("denoiser")) == 1


def test_it_works_by_keyboard_on_a_dark_phone_after_a_wrong_key(client, visit):
    phone = {"viewport": {"width": 360, "height": 740}, "color_scheme": "dark"}
    page = visit(f"{client.server.url}/", "wrong", **phone)
    expect(page.get_by_role("dialog")).to_contain_text("does not know that key")
    page.keyboard.type(f"{KEY}\n")
    expect(page.get_by_label("Steps", exact=True)).to_be_visible()

    prompt = page.get_by_label("Prompt", exact=True)
    until(lambda: page.keyboard.press("Tab") or prompt.evaluate("it => it.matches(':focus')"))
    page.keyboard.type("W" * 100)
    page.keyboard.press("Control+Enter")

    expect(page.get_by_role("status")).to_contain_text("Done in")
    background = page.evaluate("getComputedStyle(document.documentElement).backgroundColor")
    assert max(map(int, re.findall(r"\d+", background))) < 50
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    page.get_by_role("link", name="Operate").press("Enter")
    expect(page.locator("#timeline rect").first).to_be_visible()
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_a_video_plays_and_a_server_that_is_away_is_said_to_be(checkpoint, visit):
    with serving("--model", checkpoint("wan"), *FUSED) as client:
        page = visit(f"{client.server.url}/")
        generate(page, Steps=2, Frames=5, Width=32, Height=32, **{"Text tokens": 16})
        expect(page.locator("#outputs video")).to_have_js_property("videoWidth", 32)
        expect(page.locator("#gallery video")).to_have_js_property("videoWidth", 32)
        expect(page.locator("#notice")).to_be_hidden()

        page.context.set_offline(True)
        expect(page.locator("#notice")).to_contain_text("The server is not answering")
        page.context.set_offline(False)
        expect(page.locator("#notice")).to_be_hidden()
    expect(page.locator("#notice")).to_contain_text("The server is not answering")


@pytest.mark.thorough
def test_a_model_without_a_prompt_asks_for_a_class_or_for_nothing(visit, checkpoint):
    models = [f"--model={name}={checkpoint(name)}" for name in ("dit", "ddpm")]
    with serving(*models, *FUSED) as client:
        page = visit(f"{client.server.url}/")
        for label, value in {"Class": 7, "Steps": 4, "Seed": 5}.items():
            page.get_by_label(label, exact=True).fill(str(value))
        expect(page.get_by_label("Prompt", exact=True)).to_be_hidden()
        page.get_by_role("button", name="Generate").click()

        request = {"num_inference_steps": 4}
        classed = {**request, "class_labels": [7]}
        assert_image_is_stock(downloaded(page), checkpoint("dit"), classed, 5)
        expect(page.locator("#gallery").get_by_role("button", name="class 7")).to_be_visible()

        page.locator("#form [name=model]").select_option("ddpm")
        expect(page.get_by_label("Class", exact=True)).to_be_hidden()
        page.get_by_role("button", name="Generate").click()

        expect(page.locator("#viewer-prompt")).to_have_text("seed 5")
        assert_image_is_stock(downloaded(page), checkpoint("ddpm"), request, 5)
        page.close()
