"""What LoRAs cost: the same server and requests, with and without them."""

import logging
import random
from pathlib import Path
from typing import Any

from safetensors.torch import save_file

from benchmarks import load
from benchmarks.baselines import stock
from benchmarks.harness.models import random_lora
from benchmarks.harness.workloads import Request, Workload
from benchmarks.suite.arena import CLIENTS, Arena, Contender, pixel_error, ratio, spread
from benchmarks.suite.setting import Setting

log = logging.getLogger(__name__)

COUNT, SHARE, RANKS = 200, 0.17, (4, 8, 16, 32, 64)
RANK = 16
"""This is the rank of each of the eight."""


def write_eight(setting: Setting) -> Path:
    return _write(setting, "eight-loras", [RANK] * 8)


def eight_loras(arena: Arena, setting: Setting, folder: Path) -> dict[str, Any]:
    """Every request has one of the eight at random. Ray Serve swaps them, in two ways."""
    workload, contenders = setting.workload("small"), arena.contenders
    ours = [name for name in contenders if name.startswith("triptych, ")]
    best = "compiled" if setting.compile else "eager"
    for way in ("single", "batch"):
        servers = contenders[f"ray serve {way}, eager"].servers
        target = load.Target([f"{servers[0].url}/{way}/adapters"], "openai")
        contenders[f"ray serve {way}, set_adapters"] = Contender(servers, target)
    rivals = [f"ray serve {w}, {m}" for w in ("single", "batch") for m in ("set_adapters", best)]
    for name in (*ours, *rivals):
        with arena.turn(name) as contender:
            _warm_up(contender, workload, 8)

    oracle = stock.load(setting.checkpoint(workload.model))
    turns = [(name, adapted) for name in ours for adapted in (False, True)]
    turns += [(name, True) for name in rivals]
    rates: dict[tuple[str, bool], list[float]] = {turn: [] for turn in turns}
    for number in range(setting.rounds):
        for name, adapted in reversed(turns) if number % 2 else turns:
            requests = workload.requests(workload.turn)
            with arena.turn(name) as contender:
                answers = contender.run(_adapt(requests, 8, 1, number) if adapted else requests)
            rates[name, adapted].append(round(load.images_per_second(answers), 3))
            log.info("%s, LoRAs %s: %.2f images a second", name, adapted, rates[name, adapted][-1])
            if adapted:
                _check(oracle, answers[-1], folder)
    for name in [name for name in rivals if name.endswith("set_adapters")]:
        del contenders[name]
    figures: dict[str, Any] = {name: spread(rates[name, True]) for name in (*ours, *rivals)}
    for name in ours:
        figures[name]["kept"] = ratio(rates[name, True], rates[name, False])
        figures[name]["ratios"] = {r: ratio(rates[name, True], rates[r, True]) for r in rivals}
    return figures


def loras(setting: Setting) -> dict[str, Any]:
    """Each LoRA is as likely as any other, so most have to be loaded, unlike in real traffic."""
    workload, count = setting.workload("small"), setting.count(COUNT)
    folder = _write(setting, "loras", [RANKS[number % len(RANKS)] for number in range(count)])
    pipeline = stock.load(setting.checkpoint(workload.model))

    figures = {}
    for name in ["eager", *["compiled"] * setting.compile]:
        flags = ["--denoisers", setting.cores, "--lora-dir", folder]
        rates: dict[bool, list[float]] = {False: [], True: []}
        with Arena() as arena:
            flags += ["--compile"] * (name == "compiled")
            arena.add_triptych(name, setting.checkpoint(workload.model), *flags)
            arena.warm_up(workload)
            with arena.turn(name) as server:
                _warm_up(server, workload, 2)
                for turn in range(2 * setting.rounds):
                    adapted = turn % 4 in (1, 2)
                    requests = workload.requests(setting.count(100))
                    answers = server.run(
                        _adapt(requests, count, SHARE, turn) if adapted else requests
                    )
                    rates[adapted].append(load.images_per_second(answers))
                    log.info(
                        "%s, LoRAs %s: %.2f images a second", name, adapted, rates[adapted][-1]
                    )
                    if adapted:
                        _check(pipeline, next(a for a in answers if "lora" in a.request), folder)
                if any(worker["compiling"] for worker in server.workers()):
                    raise RuntimeError("another LoRA started a compilation")
        figures[name] = {"plain": spread(rates[False]), "kept": ratio(rates[True], rates[False])}
    return figures


def _write(setting: Setting, name: str, ranks: list[int]) -> Path:
    """They are on the denoiser's attention and feed-forward layers, and are named by number."""
    pipeline = stock.load(setting.checkpoint(setting.workload("small").model))
    (folder := setting.scratch / name).mkdir(exist_ok=True)
    for number, rank in enumerate(ranks):
        weights = random_lora({"transformer": pipeline.transformer}, rank, number)
        save_file(weights, folder / f"{number}.safetensors")
    return folder


def _warm_up(contender: Contender, workload: Workload, count: int) -> None:
    """Have the first `count` LoRAs loaded, and the blocks that take LoRAs compiled."""
    [side] = workload.sides
    for _ in range(2):
        for clients in (1, CLIENTS):
            numbers = range(count if clients == 1 else 2 * CLIENTS)
            requests = [workload.request(side, 1) | {"lora": str(n % count)} for n in numbers]
            contender.run(requests, clients)
        if not contender.compiles:
            return
        contender.wait_for_compilers()


def _adapt(requests: list[Request], count: int, share: float, seed: int) -> list[Request]:
    chance = random.Random(seed)
    for request in chance.sample(requests, max(1, round(share * len(requests)))):
        request["lora"] = str(chance.randrange(count))
    return requests


def _check(pipeline: Any, answer: load.Response, folder: Path) -> None:
    pipeline.load_lora_weights(folder, weight_name=f"{answer.request['lora']}.safetensors")
    error = pixel_error([answer], stock.loop(pipeline, [answer.request]))
    pipeline.unload_lora_weights()
    if error > 1:
        raise RuntimeError(f"an image with a LoRA is {error} of 255 away from stock")
