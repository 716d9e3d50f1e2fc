"""The planner's simulator: how true it is, what it assumes, and where one coordinator ends."""

import argparse
import json
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from benchmarks import load
from benchmarks.suite.arena import CLIENTS, Arena, all_good
from benchmarks.suite.setting import Setting
from benchmarks.workloads import WORKLOADS, Request, pipeline_arguments
from dispatch.messages import Stage
from dispatch.planning.published import PUBLISHED
from dispatch.planning.search import capacity, fixed
from dispatch.planning.simulator import Setup, Simulator
from dispatch.planning.traffic import Arrival
from dispatch.planning.workers import Overheads
from engine.profiling import measure
from engine.worker import quieten_libraries
from stages.checkpoint import Checkpoint
from stages.options import Options

CONFIGURATIONS = [("small", (1, 2, 1)), ("small", (0, 2, 0)), ("large", (1, 1, 1))]
TURN_SECONDS = 15
IDLE_SECONDS = 6
LOAD = 0.6


def accuracy(setting: Setting) -> dict[str, Any]:
    """Predicted ÷ measured. Each round has its own profile, since the machine's speed drifts."""
    quieten_libraries()
    return {
        f"{name} {'/'.join(map(str, counts))}": _compare(setting, name, counts)
        for name, counts in CONFIGURATIONS
    }


def _compare(setting: Setting, name: str, counts: Sequence[int]) -> dict[str, Any]:
    workload = setting.workload(name)
    folder, arguments = (
        setting.checkpoint(workload.model),
        pipeline_arguments(*workload.requests(1)),
    )
    first = measure(Checkpoint.find(folder), Options("cpu"), arguments)
    sizes, batch = fixed(dict(zip(Stage, counts, strict=True))), first.profile.batch
    rows = []
    with Arena() as arena:
        arena.add_triptych(name, folder, *_flags(counts), "--batch-tokens", batch * first.tokens)
        arena.warm_up(workload)
        for seed in range(setting.rounds):
            options = Options("cpu", max_batch_size=batch)
            setup = Setup(measure(Checkpoint.find(folder), options, arguments).profile, sizes)
            most, _ = capacity(setup)
            count = setting.count(max(round(TURN_SECONDS * most), 12))
            times = load.poisson(LOAD * most, count, seed)
            with arena.turn(name) as server:
                assert server.target
                flat_out = load.images_per_second(server.run(workload.requests(count)))
                answers = all_good(load.open_loop(server.target, workload.requests(count), times))
            closed = Simulator(setup).run([Arrival(0)] * count, CLIENTS)
            opened = Simulator(setup).run([Arrival(time) for time in times])
            p95 = [np.percentile(s, 95) for s in (opened.latencies, [a.seconds for a in answers])]
            rows.append((count / max(closed.ends), flat_out, *p95))
    return {
        figure: {
            "predicted": [round(float(row[at]), 2) for row in rows],
            "measured": [round(float(row[at + 1]), 2) for row in rows],
            "ratio": round(statistics.median(float(row[at] / row[at + 1]) for row in rows), 3),
        }
        for figure, at in (("images_per_second", 0), ("p95", 2))
    }


def overheads(setting: Setting) -> dict[str, float]:
    """From the serving process's processor time: idle, for short requests, and for long ones."""
    workload, count, steps = WORKLOADS["small"], setting.count(400), setting.count(1000)

    def spent(name: str, requests: list[Request], clients: int) -> tuple[float, float]:
        """For each request: processor seconds above idling, and seconds."""
        with arena.turn(name) as server:
            process = psutil.Process(server.servers[0].process.pid)
            idle = process.cpu_percent(IDLE_SECONDS * setting.scale) / 100
            before, began = sum(process.cpu_times()[:2]), time.monotonic()
            server.run(requests, clients)
            seconds = time.monotonic() - began
            used = sum(process.cpu_times()[:2]) - before - idle * seconds
        return used / len(requests), seconds / len(requests)

    with Arena() as arena:
        for name, counts in (("split", (1, 1, 1)), ("fused", (0, 1, 0))):
            flags = *_flags(counts), "--max-batch-size", 1
            arena.add_triptych(name, setting.checkpoint(workload.model), *flags)
        arena.warm_up(workload)
        split, fused = (
            spent(name, [workload.request(32, 1) for _ in range(count)], 4)[0]
            for name in ("split", "fused")
        )
        stepping, seconds = spent("fused", [workload.request(32, steps) for _ in range(4)], 1)
    call = (split - fused) / 2
    saves = Overheads(call=call, report=0).of_steps(steps, seconds / steps)
    reports = Overheads(call=0, report=1).of_steps(steps, seconds / steps)
    figures = {"job": fused - call, "call": call, "report": (stepping - fused - saves) / reports}
    return {name: round(seconds, 5) for name, seconds in figures.items()}


def limit(setting: Setting) -> dict[str, Any]:
    """Fused pools at full load: throughput ÷ that with a coordinator that costs nothing."""
    figures: dict[str, Any] = {}
    for name in ("flux.1-dev-h100", "z-image-turbo-h100"):
        profile, rows = PUBLISHED[name], figures.setdefault(name, {})
        for gpus in map(setting.count, (32, 64, 128, 256, 1000)):
            setup = Setup(profile, fixed({Stage.DENOISER: gpus}), gpus)
            most, outcome = capacity(setup)
            free = replace(setup.overheads, job=0, call=0, report=0)
            each, _ = capacity(
                replace(setup, sizes=fixed({Stage.DENOISER: 8}), overheads=free, gpus=8)
            )
            rows[gpus] = {
                "requests_per_second": round(most, 1),
                "of_ideal": round(most / (each / 8 * gpus), 2),
                "coordinator_busy": round(outcome.coordinator, 2),
            }
    return figures


def _flags(counts: Sequence[int]) -> list[str]:
    return [f"--{stage}s={count}" for stage, count in zip(Stage, counts, strict=True)]


PARTS: dict[str, Callable[[Setting], Any]] = {f.__name__: f for f in (overheads, accuracy, limit)}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps(PARTS[options.part](Setting(Path(scratch), options.rounds)), indent=1))


if __name__ == "__main__":
    main()
