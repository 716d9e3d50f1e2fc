"""What many LoRAs cost: the same server and requests, with and without them."""

import logging
import random
from pathlib import Path
from typing import Any

from safetensors.torch import save_file

from benchmarks import load
from benchmarks.baselines import stock
from benchmarks.harness.models import random_lora
from benchmarks.harness.workloads import Request
from benchmarks.suite.arena import Arena, pixel_error, ratio, spread
from benchmarks.suite.setting import Setting

log = logging.getLogger(__name__)

COUNT, SHARE, RANKS = 200, 0.17, (4, 8, 16, 32, 64)


def loras(setting: Setting) -> dict[str, Any]:
    """Each LoRA is as likely as any other, so most have to be loaded, unlike in real traffic."""
    workload, folder = setting.workload("small"), setting.scratch / "loras"
    pipeline, count = stock.load(setting.checkpoint(workload.model)), setting.count(COUNT)
    folder.mkdir(exist_ok=True)
    for number in range(count):
        weights = random_lora({"transformer": pipeline.transformer}, RANKS[number % 5], number)
        save_file(weights, folder / f"{number}.safetensors")

    figures = {}
    for name in ["eager", *["compiled"] * setting.compile]:
        flags = ["--denoisers", setting.cores, "--lora-dir", folder]
        rates: dict[bool, list[float]] = {False: [], True: []}
        with Arena() as arena:
            flags += ["--compile"] * (name == "compiled")
            arena.add_triptych(name, setting.checkpoint(workload.model), *flags)
            arena.warm_up(workload)
            with arena.turn(name) as server:
                # Importing PEFT is paid once.
                server.run([workload.request(128, 1) | {"lora": str(n)} for n in range(2)])
                for turn in range(2 * setting.rounds):
                    adapted = turn % 4 in (1, 2)
                    requests = workload.requests(setting.count(100))
                    answers = server.run(_adapt(requests, count, turn) if adapted else requests)
                    rates[adapted].append(load.images_per_second(answers))
                    log.info(
                        "%s, LoRAs %s: %.2f images a second", name, adapted, rates[adapted][-1]
                    )
                    if adapted:
                        _check(pipeline, next(a for a in answers if "lora" in a.request), folder)
                if any(worker["compiling"] for worker in server.workers()):
                    raise RuntimeError("a LoRA started a compilation")
        figures[name] = {"plain": spread(rates[False]), "kept": ratio(rates[True], rates[False])}
    return figures


def _adapt(requests: list[Request], count: int, seed: int) -> list[Request]:
    chance = random.Random(seed)
    for request in chance.sample(requests, max(1, round(SHARE * len(requests)))):
        request["lora"] = str(chance.randrange(count))
    return requests


def _check(pipeline: Any, answer: load.Response, folder: Path) -> None:
    pipeline.load_lora_weights(folder, weight_name=f"{answer.request['lora']}.safetensors")
    error = pixel_error([answer], stock.loop(pipeline, [answer.request]))
    pipeline.unload_lora_weights()
    if error > 1:
        raise RuntimeError(f"an image with a LoRA is {error} of 255 away from stock")
