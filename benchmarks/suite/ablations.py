"""Triptych against itself, with one setting changed at a time."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from benchmarks import load
from benchmarks.harness.workloads import work
from benchmarks.suite.arena import Arena, ratio, spread
from benchmarks.suite.setting import Setting
from dispatch.policies import POLICIES

log = logging.getLogger(__name__)

LOAD = 0.8


def pools(setting: Setting) -> dict[str, Any]:
    cores = setting.cores
    variants = {
        f"1/{cores}/1": [],
        "no batching": ["--max-batch-size", 1],
        "1/1/1": ["--denoisers", 1],
        f"2/{cores + 1}/2": ["--encoders", 2, "--denoisers", cores + 1, "--decoders", 2],
    }
    return race_variants(setting, "small", variants)


def policies(setting: Setting) -> dict[str, Any]:
    default_first = sorted(POLICIES, key=lambda name: name != "max_free_slots")
    return race_variants(
        setting, "mixed", {name: ["--dispatch-policy", name] for name in default_first}
    )


def race_variants(
    setting: Setting, name: str, variants: Mapping[str, Sequence[object]]
) -> dict[str, Any]:
    """Each is compared with the first."""
    workload = setting.workload(name)
    with Arena() as arena:
        _start(arena, setting, workload.model, variants)
        arena.warm_up(workload)
        results = arena.race(workload, setting.rounds)
        tokens = {name: _batch_tokens(arena, name) for name in variants}
    first = results[next(iter(variants))]["rates"]
    return {
        variant: result
        | spread(result["rates"])
        | {"to_first": ratio(result["rates"], first), "batch_tokens": tokens[variant]}
        for variant, result in results.items()
    }


def _start(
    arena: Arena, setting: Setting, model: str, variants: Mapping[str, Sequence[object]]
) -> None:
    for name, own in variants.items():
        arena.add_triptych(name, setting.checkpoint(model), *setting.best_flags, *own)


def _batch_tokens(arena: Arena, name: str) -> list[int | None]:
    with arena.turn(name) as contender:
        return [w["batch_tokens"] for w in contender.workers() if w["stage"] == "denoiser"]


def order(setting: Setting) -> dict[str, Any]:
    """The same arrivals at 80% load under each order. Short is up to the first quartile of work."""
    workload, count = setting.workload("mixed"), setting.count(80)
    rounds: list[dict[str, Any]] = []
    with Arena() as arena:
        _start(arena, setting, workload.model, {o: ["--order", o] for o in ("oldest", "shortest")})
        arena.warm_up(workload)
        for seed in range(setting.rounds):
            with arena.turn("oldest") as contender:
                answers = contender.run(workload.requests(count, seed))
            rate = LOAD * count / (max(a.ended for a in answers) - min(a.due for a in answers))
            rounds.append({"requests_per_second": round(rate, 3)})
            for name in sorted(arena.contenders, reverse=seed % 2 == 1):
                requests, times = workload.requests(count, seed), load.poisson(rate, count, seed)
                with arena.turn(name) as contender:
                    assert contender.target
                    answers = load.all_good(load.open_loop(contender.target, requests, times))
                quartile = np.percentile([work(request) for request in requests], 25)
                short = [answer for answer in answers if work(answer.request) <= quartile]
                rounds[-1][name] = {"all": load.summarize(answers), "short": load.summarize(short)}
                log.info("%s: %s", name, rounds[-1][name]["short"]["seconds"])
    p95 = {name: [r[name]["short"]["seconds"]["p95"] for r in rounds] for name in arena.contenders}
    return {"short_p95_ratio": ratio(p95["shortest"], p95["oldest"]), "rounds": rounds}
