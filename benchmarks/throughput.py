"""The server over HTTP beside a stock diffusers loop, on the same cores, checkpoint and dtype.

The two take turns, so that both see the same machine, and the server is frozen while stock runs.
Every prompt is new, so the prompt cache does not help. Flags not listed here go to the server.
"""

import argparse
import io
import itertools
import json
import platform
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import httpx
import numpy as np
import torch
from diffusers import DiffusionPipeline
from PIL import Image

from benchmarks import models
from benchmarks.server import Server, running_server


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", help="default: FLUX 9M with random weights")
    parser.add_argument("--denoisers", type=int, default=2)
    parser.add_argument("--size", type=int, default=128)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--text-tokens", type=int, default=64, help="0 leaves it to the pipeline")
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--requests", type=int, default=48, help="a round, for each side")
    parser.add_argument("--rounds", type=int, default=3)
    options, server_flags = parser.parse_known_args(argv)
    with tempfile.TemporaryDirectory() as folder:
        if options.model is None:
            models.flux_9m().save_pretrained(folder)
        model = options.model or folder
        flags = ["--model", model, "--denoisers", options.denoisers, "--dtype", "float32"]
        with running_server(*flags, *server_flags) as server:
            print(json.dumps(compare(model, server, options), indent=2))


def compare(model: str, server: Server, options: argparse.Namespace) -> dict[str, Any]:
    pipeline = DiffusionPipeline.from_pretrained(model, dtype=torch.float32)
    pipeline.set_progress_bar_config(disable=True)
    client = httpx.Client(base_url=server.url, timeout=600, trust_env=False)
    workers = client.get("/status").json()["workers"]
    pipeline.to("cpu" if workers[0]["device"] == "cpu" else "cuda")
    numbers = itertools.count()

    def arguments(number: int) -> dict[str, Any]:
        length = {"max_sequence_length": options.text_tokens} if options.text_tokens else {}
        size = {"width": options.size, "height": options.size}
        return {"prompt": f"photo {number}", "num_inference_steps": options.steps, **size, **length}

    def stock(number: int) -> tuple[float, Any]:
        generator = torch.Generator("cpu").manual_seed(number)
        return timed(lambda a: pipeline(**a, generator=generator).images[0], arguments(number))

    def served(number: int) -> bytes:
        body = {**arguments(number), "seed": number}
        answer = client.post("/generate", json=body, headers={"Accept": "image/png"})
        return answer.raise_for_status().content

    def in_parallel(batch: list[int]) -> list[bytes]:
        with ThreadPoolExecutor(options.clients) as clients:
            return list(clients.map(served, batch))

    stock(next(numbers))
    in_parallel(list(itertools.islice(numbers, options.clients)))

    rates: dict[str, list[float]] = {"stock": [], "server": []}
    alone: dict[str, list[float]] = {"stock": [], "server": []}
    error = 0
    for _ in range(options.rounds):
        batch = list(itertools.islice(numbers, options.requests))
        with server.frozen():
            times, expected = zip(*map(stock, batch), strict=True)
        rates["stock"].append(len(batch) / sum(times))
        seconds, files = timed(in_parallel, batch)
        rates["server"].append(len(batch) / seconds)
        for image, file in zip(expected, files, strict=True):
            difference = np.asarray(image, int) - np.asarray(Image.open(io.BytesIO(file)))
            error = max(error, int(np.abs(difference).max()))
        for number in itertools.islice(numbers, max(1, options.requests // 3)):
            with server.frozen():
                alone["stock"].append(stock(number)[0])
            alone["server"].append(timed(served, number)[0])

    if error > 1:
        raise SystemExit(f"the server's images differ from stock by up to {error} of 255")
    return {
        "machine": f"{platform.machine()}, {torch.get_num_threads()} threads, {pipeline.device}",
        "workers": {worker["id"]: worker["batch_tokens"] for worker in workers},
        "images_per_second": summary(rates),
        "seconds_alone": summary(alone),
        "largest_pixel_error": error,
    }


def timed(function: Callable[[Any], Any], argument: Any) -> tuple[float, Any]:
    began = time.perf_counter()
    result = function(argument)
    return time.perf_counter() - began, result


def summary(samples: dict[str, list[float]]) -> dict[str, Any]:
    medians = {side: statistics.median(values) for side, values in samples.items()}
    spreads = {
        side: f"{medians[side]:.3f} ({min(values):.3f} to {max(values):.3f})"
        for side, values in samples.items()
    }
    # Each measurement against its neighbour in time, as a machine's speed drifts.
    ratios = [
        ours / theirs for ours, theirs in zip(samples["server"], samples["stock"], strict=True)
    ]
    return {**spreads, "ratio": round(statistics.median(ratios), 3)}


if __name__ == "__main__":
    main()
