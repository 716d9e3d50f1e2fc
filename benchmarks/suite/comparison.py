"""Triptych against stock diffusers, Ray Serve and SGLang."""

import json
import logging
import statistics
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil

from benchmarks import load
from benchmarks.baselines import sglang, stock
from benchmarks.baselines.ray_serve import running_ray_serve
from benchmarks.harness.workloads import Workload
from benchmarks.load import Target
from benchmarks.suite.arena import CLIENTS, Arena, Contender, fastest, ratio, spread
from benchmarks.suite.loras import eight_loras, write_eight
from benchmarks.suite.machine import flops_per_image
from benchmarks.suite.setting import Setting
from dispatch.scheduling.health import PING_SECONDS

log = logging.getLogger(__name__)

ON_SMALL = ("latency", "eight-loras")
"""These parts use the contenders of the small workload."""


def compare(setting: Setting, model: str, names: Sequence[str]) -> Iterator[dict[str, Any]]:
    """These workloads and `ON_SMALL` parts, which share one model and so one set of servers."""
    with Arena() as arena:
        loras = write_eight(setting) if "eight-loras" in names else None
        arena.absent |= _gather(arena, setting, setting.checkpoint(model), loras)
        for name in names:
            workload = setting.workload("small" if name in ON_SMALL else name)
            if name not in ON_SMALL or "small" not in names:
                arena.warm_up(workload)
            if loras and name == "eight-loras":
                yield {name: eight_loras(arena, setting, loras)}
            elif name == "latency":
                parts = {"alone": _alone, "curves": _curves, "saturated": _saturated}
                yield {name: {key: part(arena, workload, setting) for key, part in parts.items()}}
            else:
                yield {name: _race(arena, workload, setting)}


def _race(arena: Arena, workload: Workload, setting: Setting) -> dict[str, Any]:
    results = arena.race(workload, setting.rounds)
    return {
        "contenders": {n: r | spread(r["rates"]) for n, r in results.items()},
        "ratios": _ratios(results),
        "absent": dict(arena.absent),
        "gflop_per_image": flops_per_image(arena.contenders["stock"].pipeline, workload),
        "workers": {n: _weigh(c) for n, c in _ours(arena)},
    }


def _gather(arena: Arena, setting: Setting, folder: str, loras: Path | None) -> dict[str, str]:
    """Start every contender, and give the reason for each that does not run."""
    modes = ["eager", "compiled"][: 1 + setting.compile]
    arena.contenders["stock"] = Contender(pipeline=stock.load(folder))
    if setting.compile:
        arena.contenders["stock, compiled"] = Contender(pipeline=stock.load(folder, True, True))
    for mode in modes:
        flags = ["--denoisers", setting.cores, *["--compile"] * (mode == "compiled")]
        flags += ["--lora-dir", loras] if loras else []
        split = f"triptych, {mode}"
        arena.add_triptych(split, folder, *flags, "--timeline-file", _timeline_of(setting, split))
        fused = ["--encoders", 0, "--decoders", 0]
        arena.add_triptych(f"triptych fused, {mode}", folder, *flags, *fused)

    log.info("starting Ray Serve")
    server = arena.admit(running_ray_serve(folder, setting.cores, loras))
    for mode in modes:
        for way in ("single", "batch"):
            target = Target([f"{server.url}/{way}/{mode}"], "openai")
            arena.contenders[f"ray serve {way}, {mode}"] = Contender([server], target)

    if not setting.sglang:
        return {"sglang": "--sglang was not given"}
    for mode in modes:
        log.info("starting SGLang, %s", mode)
        starts = [
            sglang.running_sglang(setting.sglang, folder, mode == "compiled")
            for _ in range(setting.cores)
        ]
        try:
            with ThreadPoolExecutor(setting.cores) as starters:
                servers = list(starters.map(arena.admit, starts))
        except RuntimeError as error:
            return {f"sglang, {mode}": str(error)}
        target = Target([server.url for server in servers], "openai", sglang.extra_fields)
        arena.contenders[f"sglang, {mode}"] = Contender(servers, target)
    return {}


def _ratios(results: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """For each of our set-ups: against the stock loop, and the best of each other kind."""
    others = [name for name in results if not name.startswith("triptych")]
    ratios = {}
    for name in results.keys() - others:
        mode = name.rpartition(" ")[2]
        alike = [n for n in others if n.endswith("compiled") == (mode == "compiled")]
        kinds = {
            "stock": ["stock"],
            "ray serve": [n for n in alike if n.startswith("ray serve")],
            "sglang": [n for n in alike if n.startswith("sglang")],
            "best alike": alike,
            "best eager": [n for n in others if not n.endswith("compiled")],
            "best of all": others,
        }
        rivals = {kind: fastest(results, names) for kind, names in kinds.items() if names}
        ratios[name] = {
            kind: {"rival": rival, **ratio(results[name]["rates"], results[rival]["rates"])}
            for kind, rival in rivals.items()
        }
    return dict(sorted(ratios.items()))


def _ours(arena: Arena) -> Iterator[tuple[str, Contender]]:
    for name in [name for name, contender in arena.contenders.items() if contender.ours]:
        with arena.turn(name) as contender:
            yield name, contender


def _weigh(contender: Contender) -> dict[str, Any]:
    return {
        worker["id"]: {
            "batch_tokens": worker["batch_tokens"],
            "weights_mb": round(worker["weight_bytes"] / 1e6, 1),
            "resident_mb": round(psutil.Process(worker["pid"]).memory_info().rss / 1e6),
        }
        for worker in contender.workers()
    }


def _alone(arena: Arena, workload: Workload, setting: Setting) -> dict[str, Any]:
    names = [n for n, c in arena.contenders.items() if c.ours or c.pipeline]
    seconds: dict[str, list[float]] = {name: [] for name in names}
    for number in range(3 * setting.rounds):
        for name in reversed(names) if number % 2 else names:
            with arena.turn(name) as contender:
                answers = contender.run(workload.requests(3), clients=1)
            seconds[name].append(statistics.median(answer.seconds for answer in answers))
    return {
        name: {"seconds": spread(times), "to_stock": ratio(times, seconds["stock"])}
        for name, times in seconds.items()
    }


def _curves(arena: Arena, workload: Workload, setting: Setting) -> dict[str, Any]:
    """Throughput and latency as clients are added."""
    mode = "compiled" if setting.compile else "eager"
    names = [n for n in arena.contenders if n.endswith(mode) and not n.startswith("stock")]
    curves: dict[str, list[Any]] = {name: [] for name in ("stock", *names)}
    for clients in (1, 2, 4, 8, CLIENTS):
        for name in curves if clients == 1 else names:
            with arena.turn(name) as contender:
                answers = contender.run(workload.requests(setting.count(2 * clients + 2)), clients)
            curves[name].append({"clients": clients, **load.summarize(answers)})
    return curves


def _saturated(arena: Arena, workload: Workload, setting: Setting) -> dict[str, Any]:
    """The share of the denoisers' time that is inside the model, and who held what when."""
    figures = {}
    for name in [name for name in arena.contenders if name.startswith("triptych, ")]:
        requests, readings = workload.requests(setting.count(128)), []
        with arena.turn(name) as contender, ThreadPoolExecutor(1) as clients:
            running = clients.submit(contender.run, requests, 2 * CLIENTS)
            while not running.done():
                time.sleep(PING_SECONDS)
                denoisers = [w for w in contender.workers() if w["stage"] == "denoiser"]
                readings.append((time.time(), [w["model_share"] for w in denoisers]))
        answers = running.result()
        # A reading covers up to two pings back. After the last request is sent, the queue drains.
        began, last_sent = min(a.due for a in answers), max(a.due for a in answers)
        full = [
            s for at, each in readings if began + 2 * PING_SECONDS < at < last_sent for s in each
        ]
        spans = map(json.loads, _timeline_of(setting, name).read_text().splitlines())
        figures[name] = {
            "model_share": spread(full) if full else None,
            "timeline": [
                [span["worker"], round(span["began"] - began, 3), round(span["ended"] - began, 3)]
                for span in spans
                if span["began"] >= began
            ],
        }
    return figures


def _timeline_of(setting: Setting, name: str) -> Path:
    return setting.scratch / f"{name}.jsonl"
