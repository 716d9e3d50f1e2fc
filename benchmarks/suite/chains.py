"""A job with a second phase at twice the size, against the script that does the same in a loop."""

import logging
import time
from collections.abc import Sequence
from typing import Any

import torch
from diffusers import AutoPipelineForImage2Image
from PIL import Image

from benchmarks import load
from benchmarks.baselines import stock
from benchmarks.harness.workloads import Request, pipeline_arguments
from benchmarks.load import Response
from benchmarks.suite.arena import CLIENTS, Arena, pixel_error, ratio, spread
from benchmarks.suite.setting import Setting

log = logging.getLogger(__name__)

UPSCALE, STRENGTH = 2, 0.5
THEN = {"then": [{"upscale": UPSCALE, "strength": STRENGTH}]}


def script(first: Any, requests: Sequence[Request], batch: int) -> list[Response]:
    """Make both phases of `batch` requests at a time. The files are made off the clock."""
    second = AutoPipelineForImage2Image.from_pipe(first)
    second.set_progress_bar_config(disable=True)
    made = []
    for start in range(0, len(requests), batch):
        own, began = requests[start : start + batch], time.time()
        small = [images[0] for images in stock.generate(first, own)]
        size = UPSCALE * small[0].width, UPSCALE * small[0].height
        arguments = {
            k: v for k, v in pipeline_arguments(own[0]).items() if k not in ("width", "height")
        }
        arguments |= {"prompt": [request["prompt"] for request in own], "strength": STRENGTH}
        generators = [torch.Generator("cpu").manual_seed(request["seed"]) for request in own]
        enlarged = [image.resize(size, Image.Resampling.LANCZOS) for image in small]
        large = second(**arguments, image=enlarged, generator=generators).images
        made += [
            (request, began, time.time(), image) for request, image in zip(own, large, strict=True)
        ]
    return [Response(r, began, ended, [stock.as_png(image)]) for r, began, ended, image in made]


def chains(setting: Setting) -> dict[str, Any]:
    workload = setting.workload("unet")
    folder, [side] = setting.checkpoint(workload.model), workload.sides
    scripts = {
        "script": (stock.load(folder), 1),
        "tuned script": (stock.load(folder, True), stock.MAX_BATCH),
    }
    ours = ["triptych, eager", *["triptych, compiled"] * setting.compile]
    rates: dict[str, list[float]] = {name: [] for name in (*scripts, *ours)}
    errors = dict.fromkeys(ours, 0)

    def few_steps(count: int) -> list[Request]:
        return [workload.request(side, 4) | THEN for _ in range(count)]

    with Arena() as arena:
        for name in ours:
            arena.add_triptych(
                name, folder, "--denoisers", setting.cores, *["--compile"] * ("compiled" in name)
            )
            with arena.turn(name) as server:
                for _ in range(3 if server.compiles else 1):
                    server.run(few_steps(setting.count(CLIENTS)))
                    if server.compiles:
                        server.wait_for_compilers()
        for pipeline, batch in scripts.values():
            script(pipeline, few_steps(1), batch)
        for number in range(setting.rounds):
            requests = [r | THEN for r in workload.requests(setting.count(CLIENTS), number)]
            answers: dict[str, list[Response]] = {}
            for name in reversed(rates) if number % 2 else rates:
                if name in scripts:
                    # A loop has the same rate for half of the requests.
                    half = requests[: max(1, len(requests) // 2)]
                    answers[name] = script(scripts[name][0], half, scripts[name][1])
                else:
                    with arena.turn(name) as server:
                        answers[name] = server.run(requests)
                rates[name].append(round(load.images_per_second(answers[name]), 4))
                log.info("%s: %.3f jobs a second", name, rates[name][-1])
            for name in ours:
                expected = answers["script"]
                errors[name] = max(
                    errors[name], pixel_error(answers[name][: len(expected)], expected)
                )
    figures: dict[str, Any] = {name: spread(own) for name, own in rates.items()}
    for name in ours:
        figures[name]["ratios"] = {other: ratio(rates[name], rates[other]) for other in scripts}
        figures[name]["pixel_error"] = errors[name]
    return figures
