"""How soon a server makes its first image, and how much its speed differs from start to start."""

import logging
import statistics
import time
from typing import Any

from benchmarks import load
from benchmarks.harness.server import running_server
from benchmarks.suite.ablations import race_variants
from benchmarks.suite.arena import ratio, spread
from benchmarks.suite.setting import Setting

log = logging.getLogger(__name__)

STARTS = 5


def steadiness(setting: Setting) -> dict[str, Any]:
    """Each server has a new state folder, and so learns its batch size from nothing."""
    starts = race_variants(setting, "small", {f"start {n + 1}": [] for n in range(STARTS)})
    means = [statistics.mean(figures["rates"]) for figures in starts.values()]
    return {"lowest_to_highest": round(min(means) / max(means), 3), "starts": starts}


def first_image(setting: Setting) -> dict[str, Any]:
    """With one encoder, four denoisers and one decoder, against workers that each import."""
    workload = setting.workload("small")
    ways = {"forked": [], "not_forked": ["--no-fork"]}
    seconds: dict[str, list[float]] = {way: [] for way in ways}
    flags = ["--model", setting.checkpoint(workload.model), "--device", "cpu", "--denoisers", 4]
    for number in range(setting.rounds):
        for way in sorted(ways, reverse=number % 2 == 1):
            began = time.monotonic()
            with running_server(*flags, *ways[way]) as server:
                load.all_good(load.closed_loop(load.Target([server.url]), workload.requests(1), 1))
                seconds[way].append(time.monotonic() - began)
            log.info("%s: %.1f s to the first image", way, seconds[way][-1])
    figures = {way: spread(times) for way, times in seconds.items()}
    return figures | {"ratio": ratio(seconds["forked"], seconds["not_forked"])}
