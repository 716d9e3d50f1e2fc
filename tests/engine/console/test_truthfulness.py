"""The console says nothing that is not so, and shows nothing of another key's."""

import os
import re
import subprocess

import numpy as np
import psutil
import pytest
from PIL import Image
from playwright.sync_api import expect

from benchmarks.harness.server import free_port
from stages.demo import CHECKPOINT
from tests.adapting import as_json, picture
from tests.engine.console.test_console import PROMPT, downloaded, generate
from tests.families import assert_image_is_stock
from tests.serving import ENDLESS_STEPS, FUSED, serving, until

KEYS = 'tenants.ann.keys = ["ann"]\ntenants.bob.keys = ["bob"]\n'


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    (file := tmp_path_factory.mktemp("keys") / "keys.toml").write_text(KEYS)
    return file


@pytest.fixture(scope="module")
def client(keys):
    flags = ["--keys-file", keys, "--admin-api-key", "admin", "--max-batch-size", 1]
    with serving(*flags, *FUSED, "--max-steps", ENDLESS_STEPS, key="ann") as client:
        yield client


@pytest.fixture
def page(client, visit):
    page = visit(f"{client.server.url}/", "ann", permissions=["clipboard-read", "clipboard-write"])
    expect(page.get_by_label("Steps", exact=True)).to_be_visible()
    yield page
    for job in client.json("/jobs")["data"]:
        client.delete(f"/jobs/{job['id']}")


@pytest.fixture
def photo(tmp_path):
    picture(0, (60, 90)).save(tmp_path / "photo.png")
    return tmp_path / "photo.png"


def give_key(page, says, key):
    expect(page.get_by_role("dialog")).to_contain_text(says)
    page.get_by_label("Key", exact=True).fill(key)
    page.keyboard.press("Enter")


def resize(page, size):
    page.get_by_label("Number of denoisers").fill(size)
    page.keyboard.press("Enter")


@pytest.mark.thorough
def test_a_mistyped_admin_key_is_refused_and_a_right_one_goes_with_a_change_of_key(page):
    page.get_by_role("link", name="Operate").click()
    resize(page, "1")
    give_key(page, "needs the admin key", "admni")
    expect(page.get_by_role("dialog")).to_contain_text("That is not the admin key")
    assert "admni" not in page.evaluate("JSON.stringify(sessionStorage)")
    give_key(page, "not the admin key", "admin")
    expect(page.get_by_text("Holding the admin key")).to_be_visible()

    page.get_by_role("button", name="Change key").click()
    with page.expect_event("load"):
        give_key(page, "history of its own", "bob")

    resize(page, "1")
    expect(page.get_by_role("dialog")).to_contain_text("needs the admin key")
    expect(page.get_by_text("Holding the admin key")).to_be_hidden()


def test_nothing_of_a_revoked_key_stays_on_the_screen(page, keys):
    generate(page, "ann's secret", Steps=2)
    expect(page.locator("#outputs img")).to_be_visible()
    try:
        keys.write_text(KEYS.replace('["ann"]', "[]"))
        give_key(page, "no longer takes your key", "bob")
        expect(page.get_by_label("Steps", exact=True)).to_be_visible()
    finally:
        keys.write_text(KEYS)

    assert "secret" not in page.content() and not page.locator("#outputs img").count()
    expect(page.get_by_label("Prompt", exact=True)).to_have_value("")


def test_the_reference_opens_without_a_key_and_takes_one(client, visit):
    page = visit(f"{client.server.url}/")
    page.goto(f"{client.server.url}/docs")

    expect(page.get_by_role("button", name="Authorize", exact=True)).to_be_visible()
    expect(page.get_by_text("/generate", exact=True)).to_be_visible()


@pytest.mark.thorough
def test_a_pool_with_no_ready_worker_is_announced_and_its_paused_job_counted(visit):
    flags = [*FUSED, "--max-steps", ENDLESS_STEPS, "--grace", 0, "--ping-interval", 2]
    with serving(*flags, ray=True) as client:
        page = visit(f"{client.server.url}/")
        client.reached(client.submit(prompt="", num_inference_steps=ENDLESS_STEPS), "running")
        page.get_by_role("link", name="Operate").click()
        expect(page.locator("#bottleneck")).to_contain_text("busy")

        psutil.Process(client.workers()[0]["pid"]).suspend()

        expect(page.locator("#bottleneck")).to_have_text("Denoisers, none ready")
        expect(page.get_by_role("region", name="Denoisers")).to_contain_text("none is ready")
        expect(page.locator("#notice")).to_contain_text("No denoiser of demo is ready")
        expect(page.locator("#queue")).to_contain_text("1 paused")
        expect(page.locator("#notice")).to_be_hidden()


def test_a_size_box_that_was_typed_in_follows_the_server_again(page, client):
    page.get_by_role("link", name="Operate").click()
    (box := page.get_by_label("Number of denoisers")).fill("7")
    admin = {"Authorization": "Bearer admin"}

    for size in ("1:2", "1"):
        client.patch("/pools", json={"denoisers": size}, headers=admin).raise_for_status()
        expect(box).to_have_value(size)


def test_the_wait_behind_a_long_job_is_long(page, client):
    client.reached(client.submit(prompt="", num_inference_steps=ENDLESS_STEPS), "running")

    generate(page, Steps=2)

    expect(page.get_by_role("status")).to_contain_text(re.compile(r"about \d{3,} s to wait"))


def test_a_refusal_is_at_its_field_and_in_the_forms_words(page, photo):
    page.set_viewport_size({"width": 900, "height": 500})
    page.get_by_label("Image to start from").set_input_files(photo)
    generate(page, Steps=ENDLESS_STEPS + 1)

    expect(page.locator("#refusal")).to_have_text(f"Steps: must be at most {ENDLESS_STEPS}")
    expect(page.locator("#refusal")).to_be_in_viewport()
    expect(page.get_by_label("Steps", exact=True)).to_be_in_viewport()

    page.get_by_label("Prompt", exact=True).focus()
    page.keyboard.insert_text("x" * 19_000)
    page.get_by_role("button", name="Generate").click()
    expect(page.locator("#refusal")).to_have_text("Prompt: should have at most 10000 characters")


def test_an_inpainted_portrait_keeps_its_proportions_and_its_unpainted_part(page, photo):
    page.get_by_label("Image to start from").set_input_files(photo)
    page.get_by_role("application", name="Mask").press("Space")

    generate(page, Steps=2)

    output = downloaded(page)
    assert output.size == (52, 78)
    expected = Image.open(photo).resize(output.size, Image.Resampling.LANCZOS)
    same = (np.asarray(output) == np.asarray(expected)).all(axis=-1)
    assert same[:25].all() and not same[36:42, 24:28].all()


def test_reused_settings_make_the_same_task_or_ask_for_the_picture(page, client, photo):
    client.generate(prompt="plain", num_inference_steps=2)
    client.generate(prompt="edit", num_inference_steps=2, strength=0.5, image=as_json(picture(1)))

    def reuse(prompt):
        page.get_by_label("Image to start from").set_input_files(photo)
        page.locator("#gallery").get_by_role("button", name=prompt).last.click()
        page.get_by_role("button", name="Use these settings").click()
        expect(page.get_by_label("Prompt", exact=True)).to_have_value(prompt)
        expect(page.get_by_label("Prompt", exact=True)).to_be_focused()

    reuse("plain")
    assert "image" not in generate(page, "plain")[0]

    reuse("edit")
    page.get_by_role("button", name="Generate").click()
    expect(page.locator("#refusal")).to_contain_text("these settings need an image")
    assert len(client.json("/jobs")["data"]) == 3


def test_a_double_click_makes_one_job_and_its_curl_saves_each_file(page, client, tmp_path):
    for label, value in {"Prompt": PROMPT, "Steps": "2", "Seed": "5", "Outputs": "2"}.items():
        page.get_by_label(label, exact=True).fill(value)
    page.get_by_role("button", name="Generate").dblclick(delay=60)
    expect(page.get_by_role("status")).to_contain_text("Done in")
    assert len(client.json("/jobs")["data"]) == 1
    expect(page.locator("#gallery")).to_contain_text("2 images · demo")

    page.get_by_role("button", name="Copy as curl").click()
    command = page.locator("#command").text_content()
    subprocess.run(command, shell=True, check=True, cwd=tmp_path, env={**os.environ, "KEY": "ann"})

    request = {"prompt": PROMPT, "num_inference_steps": 2}
    for seed in (5, 6):
        assert_image_is_stock(Image.open(tmp_path / f"{seed}.png"), CHECKPOINT, request, seed)


@pytest.mark.thorough
def test_a_restart_clears_old_errors_and_progress_and_a_reload_keeps_the_model(
    visit, checkpoint, tmp_path
):
    flags = ["--port", free_port(), "--state-dir", tmp_path, "--api-key", "ann", "--grace", 0]
    flags += [f"--model=demo={CHECKPOINT}", f"--model=wan={checkpoint('wan')}", *FUSED]
    flags += ["--max-steps", ENDLESS_STEPS]
    with serving(*flags, key="ann") as client:
        page = visit(f"{client.server.url}/", "ann")
        page.locator("#form [name=model]").select_option("wan")
        page.reload()
        expect(page.locator("#form [name=model]")).to_have_value("wan")
        small = {"Frames": 5, "Width": 32, "Height": 32, "Text tokens": 16}
        generate(page, Steps=2, **small)
        expect(page.locator("#gallery")).to_contain_text("video · wan")
        _, job = generate(page, Steps=ENDLESS_STEPS // 10)
        expect(page.get_by_role("status")).to_contain_text("Step")

    expect(page.get_by_role("status")).to_have_text("Waiting")
    page.get_by_role("button", name="Generate").click()
    expect(page.locator("#refusal")).to_contain_text("not answering")
    page.get_by_role("link", name="Operate").click()
    # Whatever is said of the pools while the models load is kept for a look afterwards.
    page.evaluate(
        "said = []; new MutationObserver(() => said.push(pools.textContent))"
        ".observe(pools, {subtree: true, childList: true})"
    )
    with serving(*flags, "--decoders", 1, key="ann") as client:
        until(lambda: "Decoders: 0% busy" in page.locator("#pools").text_content())
        assert not [text for text in page.evaluate("said") if "Decoders: fused" in text]
        page.get_by_role("link", name="Create").click()
        expect(page.locator("#refusal")).to_be_hidden()
        client.cancel(job)
        expect(page.get_by_role("status")).to_have_text("Cancelled")
        page.close()


def test_usage_is_the_keys_own_and_is_saved_as_csv(page, client):
    client.generate(prompt=PROMPT, num_inference_steps=2, n=2)
    client.post("/generate", json={"prompt": PROMPT}, headers={"Authorization": "Bearer bob"})

    page.get_by_role("link", name="Operate").click()

    *_, row = client.json("/usage")["data"]
    cells = page.get_by_role("region", name="Usage").get_by_role("cell")
    expect(cells.nth(5)).to_have_text(f"{row['pixels']:,}")
    assert cells.all_inner_texts()[1:3] == ["ann", "demo"] and "bob" not in cells.all_inner_texts()
    with page.expect_download() as saving:
        page.get_by_role("button", name="Save as CSV").click()
    assert saving.value.path().read_bytes() == client.get("/usage?format=csv").content
