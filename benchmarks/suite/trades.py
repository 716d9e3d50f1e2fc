"""What each setting that changes pixels gains, and how far it takes them from stock in float32."""

import importlib.util
import time
from typing import Any

import numpy as np

from benchmarks.baselines import stock
from benchmarks.harness.workloads import pipeline_arguments
from benchmarks.suite.arena import ratio
from benchmarks.suite.setting import Setting
from stages import Decoder, Denoiser, Encoder

TRADES: dict[str, dict[str, str]] = {
    "none": {},
    "--dtype bfloat16": {"dtype": "bfloat16"},
    "--quantize int8": {"quantize": "int8"},
    "--quantize float8": {"quantize": "float8"},
    "--step-cache first_block:0.1": {"step_cache": "first_block:0.1"},
    "--step-cache first_block:0.6": {"step_cache": "first_block:0.6"},
    "--step-cache taylorseer:3": {"step_cache": "taylorseer:3"},
}


def trades(setting: Setting) -> dict[str, Any]:
    """The denoiser alone is timed, in this process and on all cores."""
    workload = setting.workload("small")
    folder, requests = setting.checkpoint(workload.model), workload.requests(setting.count(4))
    oracle = stock.load(folder)
    expected = np.array([stock.generate(oracle, [request])[0][0] for request in requests], float)
    figures: dict[str, Any] = {}
    ready = {}
    for name, options in TRADES.items():
        if "quantize" in options and not importlib.util.find_spec("torchao"):
            figures[name] = {"absent": "torchao is not installed"}
            continue
        common: dict[str, Any] = {"device": "cpu", "batch_tokens": 1024, **options}
        encoder, denoiser = Encoder(folder, **common), Denoiser(folder, **common)
        works = [encoder.encode(pipeline_arguments(r), r["seed"]) for r in requests]
        arrays = map(Decoder(folder, **common).decode, denoiser.denoise(works))
        error = np.abs((np.concatenate(list(arrays)) * 255).round() - expected)
        ready[name] = denoiser, works
        figures[name] = {
            "largest_pixel_error": int(error.max()),
            "mean_pixel_error": round(float(error.mean()), 2),
            "weights_mb": round(sum(denoiser.weights.values()) / 1e6, 1),
        }
    rates: dict[str, list[float]] = {name: [] for name in ready}
    for _ in range(setting.rounds):
        for name, (denoiser, works) in ready.items():
            began = time.perf_counter()
            denoiser.denoise(works)
            rates[name].append(1 / (time.perf_counter() - began))
    for name in ready:
        figures[name]["speed"] = ratio(rates[name], rates["none"])
    return figures
