"""The suite at a tiny size. Nothing here is timed."""

import io
import json
from dataclasses import replace

import pytest
from PIL import Image

from benchmarks.harness.workloads import WORKLOADS
from benchmarks.load import Response
from benchmarks.suite import __main__ as suite
from benchmarks.suite.arena import Arena, Contender
from benchmarks.suite.comparison import _ratios


@pytest.fixture
def run_suite(tmp_path, monkeypatch, forked):
    monkeypatch.setitem(
        WORKLOADS, "small", replace(WORKLOADS["small"], sides={32: 1}, steps={2: 1})
    )
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0})

    def run(*flags):
        suite.main(["--rounds=1", "--scale=0.1", "--no-compile", f"--out={tmp_path}", *flags])
        return json.loads((tmp_path / "results.json").read_text())

    return run


@pytest.mark.thorough
def test_one_command_races_every_contender_and_draws_the_plots(run_suite, tmp_path):
    (tmp_path / "results.json").write_text('{"order": {"kept": true}}')
    broken = tmp_path / "sglang"
    broken.write_text("#!/bin/sh\necho no CPU build\nexit 1\n")
    broken.chmod(0o755)

    results = run_suite("--only", "small", "latency", "eight-loras", "--sglang", str(broken))

    contenders = results["small"]["contenders"]
    assert list(contenders) == [
        "stock",
        "triptych, eager",
        "triptych fused, eager",
        "ray serve single, eager",
        "ray serve batch, eager",
    ]
    assert all(figures["pixel_error"] <= 1 for figures in contenders.values())
    assert results["small"]["absent"] == {"sglang, eager": "no CPU build"}
    timeline = results["latency"]["saturated"]["triptych, eager"]["timeline"]
    assert {worker for worker, *_ in timeline} == {"encoder-0", "denoiser-0", "decoder-0"}
    assert results["eight-loras"]["triptych, eager"]["ratios"].keys() == {
        f"ray serve {way}, {mode}"
        for way in ("single", "batch")
        for mode in ("set_adapters", "eager")
    }
    assert results["order"] == {"kept": True}
    assert {file.stem for file in tmp_path.glob("*.png")} == {"throughput", "latency", "timeline"}


@pytest.mark.thorough
def test_the_lora_part_compares_requests_with_and_without_them(run_suite, monkeypatch):
    # One process starts soonest.
    monkeypatch.setenv("TRIPTYCH_ENCODERS", "0")
    monkeypatch.setenv("TRIPTYCH_DECODERS", "0")

    [(name, figures)] = run_suite("--only", "loras")["loras"].items()

    assert name == "eager" and figures["plain"]["median"] > 0 and figures["kept"]["median"] > 0


@pytest.mark.thorough
def test_the_parts_about_starts_and_idle_workers_give_their_figures(run_suite, monkeypatch):
    monkeypatch.setattr("benchmarks.suite.starts.STARTS", 2)

    results = run_suite("--only", "steadiness", "first-image", "idle")

    assert 0 < results["steadiness"]["lowest_to_highest"] <= 1
    assert results["first-image"]["ratio"]["median"] > 0 and results["idle"]["empty"]["median"] > 0


@pytest.mark.thorough
def test_the_part_about_chains_has_the_scripts_pixels(run_suite):
    figures = run_suite("--only", "chains")["chains"]["triptych, eager"]

    assert figures["pixel_error"] <= 1 and figures["ratios"]["tuned script"]["median"] > 0


def test_a_race_stops_at_a_wrong_image():
    class Painter(Contender):
        ours = True

        def workers(self):
            return []

        def run(self, requests):
            file = io.BytesIO()
            Image.new("L", (4, 4), self.pipeline).save(file, "png")
            return [Response(request, 0, 1, [file.getvalue()]) for request in requests]

    arena = Arena()
    arena.contenders = {name: Painter(pipeline=level) for name, level in (("a", 7), ("b", 9))}

    with pytest.raises(RuntimeError, match="b is 2 of 255 away from a"):
        arena.race(WORKLOADS["large"], rounds=1)


def test_compiled_is_compared_with_compiled_and_round_by_round():
    rates = {
        "stock": [1, 2, 1],
        "ray serve single, eager": [2, 2, 2],
        "ray serve batch, eager": [3, 3, 3],
        "ray serve batch, compiled": [4, 4, 4],
        "triptych, eager": [3, 3, 3],
        "triptych, compiled": [6, 6, 6],
    }

    ratios = _ratios({name: {"rates": values} for name, values in rates.items()})

    assert ratios["triptych, eager"]["ray serve"]["rival"] == "ray serve batch, eager"
    compiled = ratios["triptych, compiled"]
    assert (compiled["ray serve"]["median"], compiled["best eager"]["median"]) == (1.5, 2)
    assert compiled["stock"] == {"rival": "stock", "median": 6, "least": 3, "most": 6}
