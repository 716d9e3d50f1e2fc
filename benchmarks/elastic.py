"""What elastic pools cost and save: a real cold start, and a simulated day."""

import argparse
import itertools
import json
import math
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import httpx

from benchmarks import load
from benchmarks.harness.faults import until
from benchmarks.harness.server import running_server
from benchmarks.load import all_good
from benchmarks.suite.setting import Setting
from dispatch.cluster.sizing import Size
from dispatch.messages import Stage
from dispatch.planning.published import PUBLISHED
from dispatch.planning.simulator import Setup, SimulationResult, Simulator
from dispatch.planning.traffic import PRODUCTION_MODELS, Arrival, production_day

DAY = 24 * 3600
REQUESTS = 26_823
PROFILE = replace(PUBLISHED["flux.1-dev-h100"], steps=30)
TARGETS = (60, 120)
GPUS = 256
"""More than either way of sizing ever takes."""


def wake(setting: Setting) -> dict[str, Any]:
    """Seconds for one request of the small workload, when no pool has a worker."""
    workload, figures = setting.workload("small"), {}
    flags = ["--model", setting.checkpoint(workload.model), "--idle-timeout", 2]
    flags += [f"--{stage}s=0:2" for stage in Stage]
    for standby, prewarm in itertools.product((0, 3), (False, True)):
        own = ["--standby", standby, *["--no-prewarm"] * (not prewarm)]
        with running_server(*flags, *own) as server:
            answers = []
            for _ in range(setting.rounds):
                until(lambda: _asleep(server.url, standby))  # noqa: B023
                answers += load.closed_loop(load.Target([server.url]), workload.requests(1), 1)
        seconds = [round(answer.seconds, 2) for answer in all_good(answers)]
        figures[f"standby {standby}, prewarm {prewarm}"] = {
            "seconds": seconds,
            "median": statistics.median(seconds),
        }
    return figures


def _asleep(url: str, standby: int) -> bool:
    status = httpx.get(f"{url}/status", trust_env=False, timeout=60).json()
    return not status["workers"] and status["standby"] == standby


def day(requests: int, models: int, start_seconds: float = 30) -> dict[str, Any]:
    names = [str(number) for number in range(models)]
    arrivals = production_day(requests, names)
    shared = dict.fromkeys(Stage, Size(0, 4))
    setup = Setup(PROFILE, shared, GPUS, 80e9, start_seconds=start_seconds)
    elastic = replace(setup, denoisers=dict.fromkeys(names, Size(0, GPUS)))
    outcome = Simulator(elastic).run(arrivals, until=DAY)
    figures: dict[str, Any] = {"elastic": _describe(outcome)}
    for target in TARGETS:
        peak = _sized_for_the_peak(setup, arrivals, target)
        share = round(outcome.gpu_seconds / peak.gpu_seconds, 3)
        figures[f"fixed for {target} s"] = _describe(peak) | {"elastic_share": share}
    return figures


def _sized_for_the_peak(
    setup: Setup, arrivals: Sequence[Arrival], target: float
) -> SimulationResult:
    """The least headroom over each model's busiest hour with which 99% meet the target."""
    hourly: defaultdict[tuple[str, float], float] = defaultdict(float)
    for time, model, samples, _ in arrivals:
        hourly[model, time // 3600] += PROFILE.seconds(Stage.DENOISER, samples) / 3600
    peaks = {model: busy for (model, _), busy in sorted(hourly.items(), key=lambda item: item[1])}
    for headroom in itertools.count(1, 0.05):
        counts = {model: math.ceil(busy * headroom) for model, busy in peaks.items()}
        sizes = {model: Size(count, count) for model, count in counts.items()}
        fixed = replace(setup, sizes=dict.fromkeys(Stage, Size(1, 1)), denoisers=sizes)
        outcome = Simulator(fixed).run(arrivals, until=DAY)
        if outcome.within(target) >= 0.99:
            return outcome
    raise AssertionError("unreachable")


def _describe(outcome: SimulationResult) -> dict[str, Any]:
    return {
        "gpu_hours": round(outcome.gpu_seconds / 3600),
        "busy": round(outcome.utilisation, 2),
        "starts": outcome.starts,
        **{f"p{n}": round(outcome.percentile(n), 1) for n in (50, 99)},
        **{f"within_{target}": round(outcome.within(target), 4) for target in TARGETS},
    }


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["wake", "day"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--requests", type=int, default=REQUESTS, help="in the day")
    parser.add_argument("--models", type=int, default=1, help=f"up to {len(PRODUCTION_MODELS)}")
    parser.add_argument("--start-seconds", type=float, default=30, help="of a simulated worker")
    options = parser.parse_args(argv)
    if options.part == "day":
        figures = day(options.requests, options.models, options.start_seconds)
    else:
        with tempfile.TemporaryDirectory() as scratch:
            figures = wake(Setting(Path(scratch), options.rounds))
    print(json.dumps(figures, indent=1))


if __name__ == "__main__":
    main()
