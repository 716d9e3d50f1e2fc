"""What `--parallel` gains for a lone request, and what it costs a busy pool.

`lone`, `saturated` and `tiles` run real servers, with one thread for each worker. `simulated` runs
the scheduler for eight GPUs, on timings that others have published.
"""

import argparse
import json
import logging
import random
import statistics
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks.baselines import stock
from benchmarks.harness import models
from benchmarks.harness.server import running_server
from benchmarks.harness.workloads import Workload
from benchmarks.load import Target
from benchmarks.suite.arena import Arena, Contender, pixel_error, ratio, spread
from benchmarks.suite.setting import Setting
from dispatch.messages import Stage
from dispatch.planning.profiles import Profile
from dispatch.planning.search import fixed
from dispatch.planning.simulator import Setup, Simulator
from dispatch.planning.traffic import poisson
from launch.flags import positive

ONE_THREAD = {"RAY_OVERRIDE_RESOURCES": '{"CPU": 1}'}
GPUS, STEPS, LOADS = 8, 50, (0.3, 0.6, 0.9)
STEP_SECONDS = {
    512: (0.307, 0.350, 0.349),
    1024: (1.213, 0.707, 0.397),
    1536: (3.115, 1.751, 0.923),
}
"""Qwen-Image with guidance on 1, 2 and 4 H20s, by the picture's side, from GF-DiT's cost model."""
SHARES = {512: 55, 1024: 35, 1536: 10}
"""These percentages of the requests are those of GF-DiT's own workload, at its middle load."""
DEGREES = {"1": (1, 1), "2": (2, 2), "4": (4, 4), "--parallel 8": (1, GPUS)}


def lone(setting: Setting) -> dict[str, Any]:
    """`cores` is what two workers gain on two requests at once, which sharing cannot exceed."""
    ways = {"one": ["--denoisers", 1], "two": ["--denoisers", 2, "--parallel", 2]}
    workload = setting.workload("large")
    folder = setting.checkpoint(workload.model)
    return _lone_pairs(setting, folder, workload, ways, stock.load(folder))


def tiles(setting: Setting) -> dict[str, Any]:
    """The VAE's tiling is on, as it is after memory has run out. One step makes the rest small."""
    pipeline, folder = models.flux_9m(), setting.scratch / "tiling"
    pipeline.vae.register_to_config(sample_size=128)
    pipeline.save_pretrained(folder)
    index = json.loads((folder / "model_index.json").read_text())
    index["_class_name"] = ["tiling", "TilingPipeline"]
    (folder / "model_index.json").write_text(json.dumps(index))
    (folder / "tiling.py").write_text(_TILING)
    workload = replace(setting.workload("small"), sides={512: 1}, steps={1: 1})
    one = ["--trust-remote-code"]
    ways = {"one": one, "two": [*one, "--decoders", 2, "--parallel", 2]}
    return _lone_pairs(setting, str(folder), workload, ways)


_TILING = """
import diffusers

class TilingPipeline(diffusers.FluxPipeline):
    @classmethod
    def from_pretrained(cls, *args, **kwargs):
        pipeline = super().from_pretrained(*args, **kwargs)
        pipeline.vae.enable_tiling()
        return pipeline
"""


def saturated(setting: Setting) -> dict[str, Any]:
    """A turn lasts until all its requests have ended, so its last one may have had a peer."""
    workload = setting.workload("large")
    with Arena() as arena:
        for name, flags in {"plain": [], "parallel": ["--parallel", 2]}.items():
            arena.add_triptych(name, setting.checkpoint(workload.model), "--denoisers", 2, *flags)
        arena.race(workload, 1)
        rates = {n: r["rates"] for n, r in arena.race(workload, setting.rounds).items()}
    figures = {name: spread(each) for name, each in rates.items()}
    return {"images_per_second": figures, "kept": ratio(rates["parallel"], rates["plain"])}


def simulated(setting: Setting) -> dict[str, Any]:
    """The load is a share of what the GPUs serve at degree 1. Each figure is a median of seeds."""
    profiles = {
        str(side): Profile(
            "", 0, {1: one}, 0, STEPS, parallel={2: one / two, 4: one / four}, tokens=side**2
        )
        for side, (one, two, four) in STEP_SECONDS.items()
    }
    base = Setup(profiles["512"], fixed({Stage.DENOISER: GPUS}), GPUS, other_sizes=profiles)
    mean = statistics.fmean([STEPS * STEP_SECONDS[side][0] for side in SHARES], [*SHARES.values()])

    def p95(load: float, degrees: tuple[int, int], seed: int) -> float:
        arrivals = poisson(load * GPUS / mean, setting.count(400), seed=seed)
        sides = random.Random(-seed).choices([*SHARES], [*SHARES.values()], k=len(arrivals))
        mixed = [each._replace(size=str(side)) for each, side in zip(arrivals, sides, strict=True)]
        return Simulator(replace(base, degrees=degrees)).run(mixed).percentile(95)

    seeds = range(1, 1 + setting.rounds)
    return {
        f"{load:.0%}": {
            name: round(statistics.median(p95(load, degrees, seed) for seed in seeds), 1)
            for name, degrees in DEGREES.items()
        }
        for load in LOADS
    }


def _lone_pairs(
    setting: Setting, folder: str, workload: Workload, ways: dict[str, Any], oracle: Any = None
) -> dict[str, Any]:
    """The first pair warms up. Without an `oracle`, the first way's pixels are the right ones."""
    seconds: dict[str, list[float]] = {name: [] for name in ways}
    halves = []
    with Arena() as arena:
        for name, flags in ways.items():
            starting = running_server("--model", folder, "--device", "cpu", *flags, env=ONE_THREAD)
            server = arena.admit(starting)
            arena.contenders[name] = Contender([server], Target([server.url]))
        for number in range(1 + setting.rounds):
            requests, answers = workload.requests(1), {}
            for name in sorted(ways, reverse=number % 2 == 1):
                with arena.turn(name) as contender:
                    answers[name] = contender.run(requests, 1)
                    if name == "two":
                        halves.append(
                            max(a.seconds for a in contender.run(workload.requests(2))) / 2
                        )
                seconds[name].append(answers[name][0].seconds)
    expected = stock.loop(oracle, requests) if oracle else answers["one"]
    if (error := pixel_error(answers["two"], expected)) > 1:
        raise RuntimeError(f"a shared image is {error} of 255 away")
    return {
        "seconds": {name: spread(times[1:]) for name, times in seconds.items()},
        "first_request": round(seconds["one"][0] / seconds["two"][0], 2),
        "speed": ratio(seconds["one"][1:], seconds["two"][1:]),
        "cores": ratio(seconds["one"][1:], halves[1:]),
        "pixel_error": error,
    }


PARTS: dict[str, Callable[[Setting], dict[str, Any]]] = {
    part.__name__: part for part in (lone, saturated, tiles, simulated)
}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.parallel", description=__doc__)
    parser.add_argument("parts", nargs="+", choices=PARTS)
    parser.add_argument("--rounds", type=positive(int), default=20, help="pairs, or seeds")
    parser.add_argument("--scale", type=positive(float), default=1, help="of the requests")
    options = parser.parse_args(argv)
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%X")
    with tempfile.TemporaryDirectory() as scratch:
        setting = Setting(Path(scratch), options.rounds, options.scale)
        for name in options.parts:
            print(json.dumps({name: PARTS[name](setting)}), flush=True)


if __name__ == "__main__":
    main()
