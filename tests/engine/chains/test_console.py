"""The console's buttons on a result, and its fields for adapters."""

import pytest
from playwright.sync_api import expect

from tests.adapting import picture
from tests.engine.chains.conftest import KEY
from tests.engine.chains.scripts import FIRST, SIZE, TO_IMAGE, assert_same, enlarged, make, pipeline
from tests.engine.console.conftest import browser, visit
from tests.pictures import decoded

__all__ = ["browser", "visit"]


@pytest.fixture
def press(client):
    def press(page, name):
        """Gives what was sent, and the job once it is shown as done."""
        with page.expect_response(lambda answer: answer.request.method == "POST") as posted:
            page.get_by_role("button", name=name, exact=True).click()
        assert posted.value.ok, posted.value.text()
        job = client.ended(posted.value.json()["id"])
        file = job["outputs"][0]["url"].rpartition("/")[2]
        expect(page.locator("#outputs img").first).to_have_attribute("src", f"files/{file}")
        return posted.value.request.post_data_json, job

    return press


def test_a_result_is_upscaled_varied_and_edited(client, files, visit, press):
    first = client.generate(**FIRST, **SIZE, n=2, seed=1)
    page = visit(f"{client.server.url}/", KEY)
    page.get_by_label("Output", exact=False).last.select_option("seed 2")
    stock = pipeline(files / "base", TO_IMAGE)

    large = client.image(press(page, "Upscale")[1]["outputs"][0])
    [varied] = press(page, "Vary")[1]["outputs"]
    page.get_by_role("button", name="Edit this").click()
    expect(page.get_by_alt_text("The uploaded image")).to_be_visible()
    sent, _ = press(page, "Generate")

    small = enlarged(client.image(first["outputs"][1]), 2)
    assert_same(large, make(stock, 2, **FIRST, image=small, strength=0.35))
    assert_same(
        client.image(varied), make(stock, varied["seed"], **FIRST, image=large, strength=0.6)
    )
    assert_same(decoded(sent["image"].partition(",")[2]), client.image(varied), within=0)
    assert sent["prompt"] == FIRST["prompt"]


def test_adapters_are_sent_with_their_strengths_and_come_back_with_the_settings(
    client, visit, press, tmp_path
):
    picture(1).save(file := tmp_path / "a.png")
    page = visit(f"{client.server.url}/", KEY)
    expect(page.get_by_text("are embeddings: brand")).to_be_visible()
    page.get_by_label("Control image").set_input_files(file)
    for name, value in {
        "lora": "ink",
        "controlnet": "union",
        "ip_adapter": "look",
        "prompt_syntax": "a1111",
    }.items():
        page.locator(f"[name={name}]").select_option(value)
    page.get_by_label("Style image").set_input_files(file)
    typed = {
        "Prompt": "(cat:2)",
        "Steps": "2",
        "On the text": "0",
        "Control mode": "3",
        "Style strength": "0.5",
    }
    for label, value in typed.items():
        page.get_by_label(label, exact=True).fill(value)

    sent, job = press(page, "Generate")

    assert sent["lora"] == {"name": "ink", "text_encoder_scale": 0} and not job["warnings"]
    assert (sent["controlnet"]["mode"], sent["ip_adapter"]["scale"]) == (3, 0.5)
    page.get_by_label("Control mode").fill("1")
    page.get_by_role("button", name="Use these settings").click()
    expect(page.get_by_label("Control mode")).to_have_value("3")
    expect(page.locator("#extras")).to_be_hidden()
