"""The manual's examples run, on a demo server that stands for `localhost:8000`."""

import csv
import io
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from pillow_heif import from_pillow

from engine.config import ServerConfig
from engine.config.front_end import FrontEndConfig
from engine.http import reference
from engine.http.keys import Keys
from engine.requests.request import Request
from launch.flags import Parser
from stages.demo import CHECKPOINT
from tests.adapting import called, left_half, loaded, picture, write_lora
from tests.launch.commands import command
from tests.pictures import distance, saved
from tests.serving import serving

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"^(<!-- not run: .+ -->\n)?```(\w*)\n((?s:.*?))^```", re.MULTILINE)
ABOUT_THE_MACHINE = ("make ", "pip ", "source ", "docker ", "ray ", "python -m benchmarks.")


def examples(*languages):
    return [
        pytest.param(language, text, id=f"{page.stem}-{number}")
        for page in PAGES
        for number, (not_run, language, text) in enumerate(BLOCK.findall(page.read_text()))
        if language in languages and not not_run
    ]


@pytest.fixture(scope="module")
def client():
    with serving("--encoders", 0) as client:
        yield client


@pytest.fixture
def folder(tmp_path, monkeypatch, forked):
    """With the files that the examples name."""
    monkeypatch.chdir(tmp_path)
    for name in ("photo.jpg", "roof.png", "mask.png"):
        picture(0, (64, 64)).save(name)
    from_pillow(picture(1, (64, 64))).save("house.heic")
    write_lora(CHECKPOINT, "ink.safetensors", ["unet"])
    for name, table in zip(("products.csv", "prompts.csv"), examples("csv"), strict=True):
        Path(name).write_text(table.values[1])
    for seed, name in enumerate(("boot.jpg", "bag.heic")):
        for kind, image in (("photos", picture(seed, (96, 96))), ("masks", left_half((96, 96)))):
            Path(kind).mkdir(exist_ok=True)
            image.save(
                Path(kind, name).with_suffix(".png") if kind == "masks" else Path(kind, name)
            )
    Path("stages").symlink_to(ROOT / "stages")
    Path(".curlrc").write_text("fail-with-body\nsilent\nshow-error\n")
    monkeypatch.setenv("CURL_HOME", str(tmp_path))
    Path("bin").mkdir()
    Path("bin/triptych").write_text(f'#!/bin/sh\nexec {shlex.join(command())} "$@"\n')
    Path("bin/triptych").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{Path(sys.executable).parent}:{os.environ['PATH']}")


def here(text, client):
    text = re.sub(r"(http://)?(localhost|127\.0\.0\.1):8000", client.server.url, text)
    return text.replace("/models/flux-ink", str(CHECKPOINT))


def settings(*flags, name="serve"):
    parser, config = Parser(name, ""), ServerConfig if name == "serve" else FrontEndConfig
    parser.add_settings(config)
    return parser.settings(config, parser.parse(list(flags)))


@pytest.mark.parametrize(
    ("language", "text"), [e for e in examples("sh", "console") if "catalogue" not in e.id]
)
def test_a_command_runs_or_if_it_starts_a_server_has_sound_flags(
    language, text, client, folder, monkeypatch
):
    lines = text.replace("\\\n", " ").splitlines()
    if language == "console":
        lines = [line[2:] for line in lines if line.startswith("$ ")]
    for line in lines:
        words = shlex.split(line, comments=True)
        while words and re.fullmatch(r"export|\w+=.*", words[0]):
            name, _, value = words.pop(0).partition("=")
            if name.startswith("TRIPTYCH_"):
                monkeypatch.setenv(name, value)
        if words[:2] in (["triptych", "serve"], ["triptych", "frontend"]):
            if "--database-url" in words:
                words += ["--broker", "amqp://as-exported-above"]
            assert settings(*words[2:], name=words[1]).port
        elif words and not line.startswith(ABOUT_THE_MACHINE):
            done = subprocess.run(here(line, client), shell=True, capture_output=True, text=True)
            assert done.returncode == 0, (line, done.stdout, done.stderr)


def test_the_product_shots_are_the_scripts_and_a_new_row_changes_no_other(client, folder):
    [text] = (e.values[1] for e in examples("sh") if e.id.startswith("catalogue"))
    table, shots = Path("products.csv"), Path("shots")

    def run():
        subprocess.run(here(text, client), shell=True, check=True, capture_output=True)
        return list(csv.DictReader((shots / "manifest.csv").read_text("utf-8-sig").splitlines()))

    boot, bag = run()

    assert (
        " | ".join(boot.values()).replace("  ", " ")
        in (ROOT / "docs/guides/catalogue.md").read_text()
    )
    photo, mask = (
        Image.open(name).convert(mode)
        for name, mode in (("photos/bag.heic", "RGB"), ("masks/bag.png", "L"))
    )
    seed, small = int(bag["seed"]), {"width": 64, "height": 64}
    [painted] = called(
        loaded(CHECKPOINT, "StableDiffusionInpaintPipeline"),
        seed,
        "pil",
        prompt=bag["prompt"],
        image=photo,
        mask_image=mask,
        **small,
    )
    pasted = Image.composite(
        painted, photo.resize((64, 64), Image.LANCZOS), mask.resize((64, 64), Image.BOX)
    )
    second = {
        "prompt": bag["prompt"],
        "image": pasted.resize((128, 128), Image.LANCZOS),
        "strength": 0.3,
    }
    [expected] = called(loaded(CHECKPOINT, "StableDiffusionImg2ImgPipeline"), seed, "pil", **second)
    assert Image.open(shots / bag["file"]).format == "JPEG"
    assert (
        distance(
            Image.open(shots / bag["file"]),
            Image.open(io.BytesIO(saved(expected, "JPEG", quality=95))),
        )
        < 0.5
    )

    made = {row["file"]: (shots / row["file"]).stat().st_mtime_ns for row in (boot, bag)}
    header, rows = table.read_text().split("\n", 1)
    table.write_text(f"{header}\n9,green,photos/boot.jpg,masks/boot.png,new\n{rows}")
    assert [(row["file"], row["status"]) for row in run()] == [
        (n, "succeeded") for n in ("new.png", *made)
    ]
    assert {name: (shots / name).stat().st_mtime_ns for name in made} == made


@pytest.mark.parametrize(("language", "text"), examples("python"))
def test_a_program_runs(language, text, client, folder):
    before, names = set(Path().iterdir()), {}

    exec(here(text, client), names)

    made = [np.asarray(Image.open(file)) for file in set(Path().iterdir()) - before]
    assert Path("out.png").exists() == ('"out.png"' in text)
    assert len(made) >= text.count(".save(")
    for pixels in made or 255 * names["array"]:
        assert pixels.shape == (64, 64, 3) and pixels.std() > 10


@pytest.mark.parametrize(("language", "text"), examples("toml", "json"))
def test_a_file_or_a_body_is_accepted(language, text, tmp_path):
    (file := tmp_path / "example").write_text(text)
    if "[tenants" in text:
        assert Keys(settings("--keys-file", str(file))).identify("the-key-itself")
    elif language == "toml":
        assert settings("--config", str(file)).served[0].name == "flux"
    elif "progress" in (body := json.loads(text)):
        assert reference.JobSchema.model_validate(body).model_fields_set == body.keys()
    elif body.get("type") != "result":
        assert Request.parse(body.get("request", body), {}).prompt


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t).replace(" ", "-") for t in titles], path


def test_every_flag_is_in_the_manual():
    page = (ROOT / "docs" / "reference" / "configuration.md").read_text()
    flags = {f"--{name.replace('_', '-')}" for name in ServerConfig.model_fields}

    assert flags | {"--config"} == set(re.findall(r"`(--[a-z0-9-]+)", page))


def test_every_promise_names_a_test_that_exists():
    page = (ROOT / "docs" / "reference" / "reliability.md").read_text()
    cells = re.findall(r"\| (?:`(\S+\.py)`: )?`(test_\w+)` \|", page)

    assert len(cells) == page.count("`test_") > 20
    for file, name in cells:
        tests = ROOT / "tests" / (file or "engine/runtime/test_failover.py")
        assert f"def {name}(" in tests.read_text()
