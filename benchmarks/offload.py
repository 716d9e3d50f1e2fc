"""A denoiser of 2.5 times the memory budget, against itself resident and diffusers' offloading.

Each server has one fused worker. An *empty* worker serves the same requests with a denoiser that
has as many layers and next to no weights.
"""

import argparse
import json
import logging
import re
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

from benchmarks.baselines import stock
from benchmarks.harness.workloads import Request, Workload
from benchmarks.suite.arena import Arena, Contender, ratio, spread
from benchmarks.suite.setting import Setting
from launch.flags import positive
from stages.checkpoint import Checkpoint

OVERSIZE = 2.5
FLAGS = ("--encoders", 0, "--decoders", 0, "--batch-tokens", 10**6)
"""Both servers run full batches from the start, so that neither is timed while it still learns."""


def measure(setting: Setting, model: str, side: int) -> dict[str, Any]:
    fields = {"max_sequence_length": 64, "guidance_scale": 3.5}
    workload = Workload(model, setting.count(16), {side: 1}, {4: 1}, fields=fields)
    folder = setting.checkpoint(model)
    size = 4 * Checkpoint.find(folder).components["transformer"].parameters
    budget = size / OVERSIZE
    with Arena() as arena:
        # It comes first, and so is the oracle.
        arena.contenders["diffusers"] = Contender(pipeline=_from_disk(folder, setting.scratch))
        arena.add_triptych("resident", folder, *FLAGS)
        arena.add_triptych("offloaded", folder, *FLAGS, "--memory-budget", budget / 1e9)
        for name in ("resident", "offloaded"):
            with arena.turn(name) as server:
                server.run(workload.requests(2))
        results = arena.race(workload, setting.rounds)
        pipeline = arena.contenders["diffusers"].pipeline
        rates = {name: result["rates"] for name, result in results.items()}
        rates["offloaded again"], rates["diffusers, batched"] = [], []
        for _ in range(setting.rounds):
            rates["diffusers, batched"].append(_batched(pipeline, workload.requests(workload.turn)))
            with arena.turn("offloaded") as server:
                began, answers = time.time(), server.run(workload.requests(workload.turn))
                rates["offloaded again"].append(len(answers) / (time.time() - began))
        arena.add_triptych("empty", setting.checkpoint("thin_flux"), *FLAGS)
        with arena.turn("empty") as server:
            server.run(workload.requests(workload.turn))
        peaks = {name: _peak(arena, name) for name in ("empty", "resident", "offloaded")}
    return {
        "denoiser_mb": round(size / 1e6),
        "budget_mb": round(budget / 1e6),
        "peak_over_empty_mb": {
            n: round((peak - peaks["empty"]) / 1e6) for n, peak in peaks.items()
        },
        "pixel_error": results["offloaded"]["pixel_error"],
        "images_per_second": {name: spread(each) for name, each in rates.items()},
        "to_resident": ratio(rates["offloaded"], rates["resident"]),
        "to_diffusers": ratio(rates["offloaded"], rates["diffusers"]),
        "to_diffusers_batched": ratio(rates["offloaded again"], rates["diffusers, batched"]),
    }


def _from_disk(folder: str, scratch: Path) -> Any:
    """Its groups have a fifth of the blocks, so that the largest is about the budget."""
    pipeline, cpu = stock.load(folder), torch.device("cpu")
    blocks = pipeline.transformer.config.num_layers + pipeline.transformer.config.num_single_layers
    pipeline.transformer.enable_group_offload(
        onload_device=cpu,
        offload_device=cpu,
        num_blocks_per_group=max(1, blocks // 5),
        offload_to_disk_path=str(scratch / "groups"),
    )
    return pipeline


def _batched(pipeline: Any, requests: list[Request]) -> float:
    began = time.time()
    stock.generate(pipeline, requests)
    return len(requests) / (time.time() - began)


def _peak(arena: Arena, name: str) -> int:
    """Give the worker's largest resident size since it started, with mapped pages."""
    with arena.turn(name) as server:
        [worker] = server.workers()
    kilobytes = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{worker['pid']}/status").read_text())
    assert kilobytes
    return 1024 * int(kilobytes[1])


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.offload", description=__doc__)
    parser.add_argument("--rounds", type=positive(int), default=3)
    parser.add_argument("--scale", type=positive(float), default=1, help="of the requests")
    parser.add_argument("--side", type=positive(int), default=128, help="of the images, in pixels")
    parser.add_argument("--model", choices=["flux_340m", "flux_9m"], default="flux_340m")
    options = parser.parse_args(argv)
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%X")
    logging.getLogger("benchmarks").setLevel(logging.INFO)
    with tempfile.TemporaryDirectory() as scratch:
        setting = Setting(Path(scratch), options.rounds, options.scale)
        print(json.dumps(measure(setting, options.model, options.side)))


if __name__ == "__main__":
    main()
