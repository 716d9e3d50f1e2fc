"""Each benchmark runs and checks its images. Nothing here is timed."""

import json

import pytest

from benchmarks import (
    broker,
    chaos,
    coordinator,
    elastic,
    media,
    offload,
    overload,
    parallel,
    planner,
    scheduling,
)
from benchmarks.suite.setting import Setting


def lines(capfd):
    return [json.loads(line) for line in capfd.readouterr().out.splitlines()]


@pytest.mark.thorough
def test_the_coordinator_benchmark_runs_with_simulated_workers_and_on_ray(capfd):
    coordinator.main(["--workers", "6", "12", "--samples", "40"])

    [figures] = lines(capfd)
    assert figures["simulated"]["least_work"]["saturated"]["microseconds"].keys() == {"6", "12"}
    assert len(figures["samples_per_second_on_ray"]) == 3


@pytest.mark.thorough
def test_the_overload_benchmark_gets_refusals(capfd, forked):
    overload.main(["--seconds", "6", "--steps", "2", "--max-queue", "4"])

    figures = json.loads(capfd.readouterr().out)
    assert figures["refused"] > 0 and figures["accepted"] >= 4


@pytest.mark.thorough
def test_the_chaos_benchmark_strikes_and_checks_every_job(capfd, monkeypatch, forked):
    judged, problems = [], chaos.Traffic.problems
    monkeypatch.setattr(chaos.Traffic, "problems", lambda *a: judged.extend(a) or problems(*a))
    monkeypatch.setattr(chaos, "alone", lambda *_: None)

    chaos.main(["--requests", "8", "--faults", "1", "--clients", "2"])

    figures = json.loads(capfd.readouterr().out)
    assert figures["under_load"]["faults"] == {"SIGKILL": 1} and figures["problems"] == {}

    load, jobs, images = judged
    load.endings["0"] *= 2
    images["1"] = images.pop("2")
    assert list(problems(load, jobs[:3], images)) == [
        "ended twice, or changed after its end",
        "not the stock image",
        "lost: None",
    ]
    assert (
        len([*chaos.misbilled(figures["usage"] | {"outputs": 0, "busy_seconds": 1e6}, jobs)]) == 2
    )


@pytest.mark.thorough
@pytest.mark.usefixtures("rabbit", "postgres")  # for their skip
def test_the_broker_benchmark_accounts_for_every_process(tmp_path, forked):
    figures = broker.measure(Setting(tmp_path, rounds=1, scale=0.05), shared=True)

    assert figures["added_ms"].keys() == {"p25", "p50", "p75"}
    assert figures["throughput_kept"]["median"] > 0
    assert {"broker: RabbitMQ", "direct: idle"} < figures["processor_ms_an_image"].keys()


def test_the_scheduling_benchmark_covers_both_orders(capfd):
    scheduling.main(["--jobs", "50"])

    assert [row["order"] for row in lines(capfd)] == ["oldest", "shortest"]


@pytest.mark.thorough
def test_a_simulated_day_compares_elastic_pools_with_the_smallest_fixed_ones_that_suffice():
    figures = elastic.day(requests=300, models=2)

    for target in elastic.TARGETS:
        fixed = figures[f"fixed for {target} s"]
        assert fixed[f"within_{target}"] >= 0.99 and fixed["gpu_hours"] % 24 == 0
        assert 0 < fixed["elastic_share"] < 1


def test_a_small_pool_is_far_from_the_coordinators_limit(tmp_path):
    for rows in planner.limit(Setting(tmp_path, scale=0.004)).values():
        assert all(row["of_ideal"] > 0.95 > row["coordinator_busy"] for row in rows.values())


@pytest.mark.thorough
def test_the_offloading_benchmark_streams_and_compares_pixels(tmp_path, forked):
    figures = offload.measure(Setting(tmp_path, rounds=1, scale=0.1), "flux_9m", 64)

    assert figures["pixel_error"] <= 1 and figures["budget_mb"] < figures["denoiser_mb"] / 2
    assert min(figures[name]["median"] for name in figures if name.startswith("to_")) > 0


@pytest.mark.thorough
def test_choosing_the_degree_at_each_step_beats_every_fixed_degree(tmp_path, monkeypatch):
    monkeypatch.setattr(parallel, "LOADS", [0.6])

    p95 = parallel.simulated(Setting(tmp_path, rounds=1, scale=0.25))["60%"]

    assert p95.pop("--parallel 8") < min(p95.values())


@pytest.mark.thorough
def test_the_parallel_benchmarks_run_and_check_their_pixels(capfd, forked):
    parallel.main(["lone", "tiles", "saturated", "--rounds", "1", "--scale", "0.5"])

    lone, tiles, saturated = lines(capfd)
    assert lone["lone"]["pixel_error"] <= 1 and tiles["tiles"]["pixel_error"] == 0
    assert saturated["saturated"]["kept"]["median"] > 0


@pytest.mark.thorough
def test_large_files_and_long_videos_take_next_to_no_memory(capfd, forked):
    media.main(["files", "--scale", "0.3"])
    # A decoder's peak varies by a fifth between runs, so a shorter video would show nothing.
    media.main(["videos"])

    files, videos = lines(capfd)
    assert files["files"]["large"]["out_mb"] >= 60 and max(files["files"]["more_mb"]) < 25
    assert videos["videos"]["long"]["frames"] > 1000 and videos["videos"]["ratio"] <= 1.5
