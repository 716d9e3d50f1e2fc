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

from benchmarks import load
from benchmarks.harness.server import processor_seconds
from benchmarks.harness.workloads import WORKLOADS, Request, pipeline_arguments
from benchmarks.load import all_good
from benchmarks.suite.arena import CLIENTS, Arena, ratio
from benchmarks.suite.setting import Setting
from dispatch.messages import Stage
from dispatch.planning.profiles import Profile
from dispatch.planning.published import PUBLISHED
from dispatch.planning.search import capacity, fixed
from dispatch.planning.simulator import Setup, Simulator
from dispatch.planning.traffic import Arrival
from dispatch.planning.workers import Overheads
from engine.profiling import measure
from stages.checkpoint import Checkpoint
from stages.options import Options
from stages.runtime.process import quieten_libraries

CONFIGURATIONS = [("small", (1, 2, 1)), ("small", (0, 2, 0)), ("large", (1, 1, 1))]
TURN_SECONDS = 15
IDLE_SECONDS = 6
LOAD = 0.6


def accuracy(setting: Setting) -> dict[str, Any]:
    """Predicted ÷ measured. A machine's speed drifts, so it is profiled around every turn."""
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
    profiles = [first.profile]

    def setup_around_the_turn() -> Setup:
        options = Options("cpu", max_batch_size=batch)
        profiles.append(measure(Checkpoint.find(folder), options, arguments).profile)
        return Setup(_mean(*profiles[-2:]), sizes)

    rates, predicted, measured = [], [], []
    with Arena() as arena:
        arena.add_triptych(name, folder, *_flags(counts), "--batch-tokens", batch * first.tokens)
        arena.warm_up(workload)
        setup = setup_around_the_turn()
        for seed in range(setting.rounds):
            count = setting.count(max(round(TURN_SECONDS * capacity(setup)[0]), 8))
            with arena.turn(name) as server:
                flat_out = load.images_per_second(server.run(workload.requests(count)))
            setup = setup_around_the_turn()
            closed = Simulator(setup).run([Arrival(0)] * count, CLIENTS)
            rates.append((count / max(closed.ends), flat_out))

            times = load.poisson(LOAD * capacity(setup)[0], count, seed)
            with arena.turn(name) as server:
                assert server.target
                answers = all_good(load.open_loop(server.target, workload.requests(count), times))
            setup = setup_around_the_turn()
            predicted.append(Simulator(setup).run([Arrival(time) for time in times]).latencies)
            measured.append([answer.seconds for answer in answers])
    p95 = [
        (float(np.percentile(ours, 95)), float(np.percentile(real, 95)))
        for ours, real in zip(predicted, measured, strict=True)
    ]
    return {
        figure: {
            "predicted": [round(ours, 2) for ours, _ in pairs],
            "measured": [round(real, 2) for _, real in pairs],
            "ratio": ratio(*zip(*pairs, strict=True)),
        }
        for figure, pairs in (("images_per_second", rates), ("p95", p95))
    }


def _mean(one: Profile, other: Profile) -> Profile:
    """A profile leaves out the batches that did not pay, so the two may have different ones."""
    each = {
        size: statistics.mean(
            p.step_seconds(min(size, p.batch)) / min(size, p.batch) for p in (one, other)
        )
        for size in {*one.step, *other.step}
    }
    return replace(
        one,
        step={size: size * seconds for size, seconds in each.items()},
        encode=(one.encode + other.encode) / 2,
        decode=(one.decode + other.decode) / 2,
        setup=(one.setup + other.setup) / 2,
        speedup=(one.speedup + other.speedup) / 2,
    )


def overheads(setting: Setting) -> dict[str, float]:
    """From the serving process's processor time: idle, for short requests, and for long ones."""
    workload, count, steps = WORKLOADS["small"], setting.count(400), setting.count(1000)

    def spent(name: str, requests: list[Request], clients: int) -> tuple[float, float]:
        """For each request: processor seconds above idling, and seconds."""
        with arena.turn(name) as server:
            process = server.servers[0].processes[0]
            idle = process.cpu_percent(IDLE_SECONDS * setting.scale) / 100
            before, began = processor_seconds([process]), time.monotonic()
            server.run(requests, clients)
            seconds = time.monotonic() - began
            used = processor_seconds([process]) - before - idle * seconds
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
        with arena.turn("split") as server:
            workers = {worker["pid"] for worker in server.workers()}
            rays = [p for p in server.servers[0].processes[1:] if p.pid not in workers]
            before, began = processor_seconds(rays), time.monotonic()
            server.run(workload.requests(setting.count(48)))
            ray = (processor_seconds(rays) - before) / (time.monotonic() - began)
    call = (split - fused) / 2
    saves = Overheads(call=call, report=0).of_steps(steps, seconds / steps)
    reports = Overheads(call=0, report=1).of_steps(steps, seconds / steps)
    figures = {"job": fused - call, "call": call, "report": (stepping - fused - saves) / reports}
    return {name: round(seconds, 5) for name, seconds in {**figures, "ray": ray}.items()}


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
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps(PARTS[options.part](Setting(Path(scratch), options.rounds)), indent=1))


if __name__ == "__main__":
    main()
