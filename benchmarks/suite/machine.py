"""What the machine can do at best, and how much arithmetic an image takes."""

import importlib.metadata
import re
import time
from pathlib import Path
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.baselines import stock
from benchmarks.harness.workloads import Workload
from benchmarks.suite.setting import Setting
from stages.features.layout import OneDnnLinear


def describe(setting: Setting) -> dict[str, Any]:
    name = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.M)
    return {
        "processor": name and name[1],
        "cores": setting.cores,
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "matrix_gflops": _matrix_gflops(),
        "versions": {p: importlib.metadata.version(p) for p in ("torch", "diffusers", "ray")},
    }


def flops_per_image(pipeline: Any, workload: Workload) -> float | None:
    """In billions, of matrix products and convolutions. None if the requests differ."""
    if len(workload.sides) > 1:
        return None
    # The counter does not know the processor's own attention kernel.
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        stock.generate(pipeline, workload.requests(1))
    return round(float(counter.get_total_flops()) / 1e9, 1)


@torch.no_grad()
def _matrix_gflops(side: int = 2048) -> int:
    """On all cores, in float32: the best of 20 products with each of torch's libraries."""
    matrix, seconds = torch.randn(side, side), []
    for layer in [torch.nn.Linear(side, side), OneDnnLinear(side, side)] * 20:
        began = time.perf_counter()
        layer(matrix)
        seconds.append(time.perf_counter() - began)
    return round(2 * side**3 / min(seconds) / 1e9)
