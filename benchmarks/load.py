"""A load generator for Triptych, or for any server of OpenAI's image API.

A request is timed from when it was due, so a client that falls behind hides no waiting.
"""

import argparse
import asyncio
import base64
import itertools
import json
import os
import random
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import numpy as np

from benchmarks.harness.workloads import WORKLOADS, Request
from launch.flags import positive


@dataclass(frozen=True)
class Target:
    urls: Sequence[str]
    """Replicas, of which each request goes to the one that has the fewest."""
    api: str = "triptych"
    extra: Callable[[Request], Request] = lambda _: {}
    """Gives the fields to add to a request."""
    key: str | None = None
    under_way: Counter[str] = field(default_factory=Counter)


@dataclass(frozen=True)
class Response:
    request: Request
    due: float
    ended: float
    images: list[bytes] = field(default_factory=list)
    timings: dict[str, float] = field(default_factory=dict)
    error: str | None = None

    @property
    def seconds(self) -> float:
        return self.ended - self.due


def poisson(rate: float, count: int, seed: int = 0, burst: int = 1) -> list[float]:
    """Seconds from the start, at exactly this mean rate, with `burst` requests at a time."""
    chance = random.Random(seed)
    # A Poisson process with a given number of arrivals is that many uniform draws.
    times = sorted(chance.uniform(0, count / rate) for _ in range(0, count, burst))
    return [times[index // burst] for index in range(count)]


def closed_loop(target: Target, requests: Sequence[Request], clients: int) -> list[Response]:
    """Each client sends its next request when its last one is answered."""

    async def run() -> list[Response]:
        free = asyncio.Semaphore(clients)

        async def send(request: Request) -> Response:
            async with free:
                return await _send(session, target, request, time.time())

        async with _session(target) as session:
            return await asyncio.gather(*map(send, requests))

    return asyncio.run(run())


def open_loop(
    target: Target, requests: Sequence[Request], times: Sequence[float]
) -> list[Response]:
    """Each request is sent at its time, however the server is doing."""

    async def run() -> list[Response]:
        async def send(request: Request, offset: float) -> Response:
            await asyncio.sleep(began + offset - time.time())
            return await _send(session, target, request, began + offset)

        async with _session(target) as session:
            began = time.time()
            return await asyncio.gather(*itertools.starmap(send, zip(requests, times, strict=True)))

    return asyncio.run(run())


def all_good(answers: list[Response]) -> list[Response]:
    if error := next(filter(None, (answer.error for answer in answers)), None):
        raise RuntimeError(f"a request failed: {error}")
    return answers


def images_per_second(answers: Sequence[Response]) -> float:
    seconds = max(a.ended for a in answers) - min(a.due for a in answers)
    return sum(len(answer.images) for answer in answers) / seconds


def summarize(answers: Sequence[Response], within: float | None = None) -> dict[str, Any]:
    """Percentiles are of the requests that succeeded. The share `within` counts all."""
    good = [answer for answer in answers if not answer.error]
    summary: dict[str, Any] = {
        "requests": len(answers),
        "errors": dict(Counter(answer.error for answer in answers if answer.error)),
        "images_per_second": round(images_per_second(answers), 3),
    }
    if good:
        summary["seconds"] = _percentiles([answer.seconds for answer in good])
        summary["stage_seconds"] = {
            stage: _percentiles([answer.timings[stage] for answer in good])
            for stage in good[0].timings
        }
    if within is not None:
        summary["share_within"] = round(sum(a.seconds <= within for a in good) / len(answers), 3)
    return summary


def _percentiles(values: list[float]) -> dict[str, float]:
    return {f"p{n}": round(float(np.percentile(values, n)), 4) for n in (50, 95, 99)}


def _session(target: Target) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(total=3600),
        headers={"Authorization": f"Bearer {target.key}"} if target.key else {},
    )


async def _send(
    session: aiohttp.ClientSession, target: Target, request: Request, due: float
) -> Response:
    path, outputs, fields = "/generate", "outputs", {}
    if target.api == "openai":
        path, outputs = "/v1/images/generations", "data"
        fields = {"response_format": "b64_json", "output_format": "png"}
    body = {**request, **fields, **target.extra(request)}
    url = min(target.urls, key=lambda url: target.under_way[url])
    target.under_way[url] += 1
    try:
        async with session.post(url + path, json=body) as response:
            if response.status != 200:
                return Response(request, due, time.time(), error=f"HTTP {response.status}")
            job = await response.json()
        images = [base64.b64decode(output["b64_json"]) for output in job[outputs]]
    except (aiohttp.ClientError, TimeoutError, ValueError, KeyError, TypeError) as error:
        return Response(request, due, time.time(), error=type(error).__name__)
    finally:
        target.under_way[url] -= 1
    return Response(request, due, time.time(), images, job.get("timings") or {})


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="API_KEY holds a bearer key.")
    add = parser.add_argument
    add("url")
    add("--api", choices=["triptych", "openai"], default="triptych")
    add("--workload", choices=list(WORKLOADS), default="small")
    add("--fields", type=json.loads, default={}, help="a JSON object that overrides the workload's")
    add("--requests", type=positive(int), default=64)
    add("--clients", type=positive(int), default=16, help="in a closed loop")
    add("--rate", type=positive(float), help="requests a second, at random, in place of clients")
    add("--burst", type=positive(int), default=1, help="with --rate, how many come at once")
    add("--within", type=positive(float), help="a latency target, in seconds")
    options = parser.parse_args(argv)
    if not isinstance(options.fields, dict):
        parser.error("argument --fields: must be a JSON object")
    if options.burst > 1 and not options.rate:
        parser.error("argument --burst: needs --rate")

    url = options.url if "://" in options.url else f"http://{options.url}"
    url = url.rstrip("/").removesuffix("/v1")
    target = Target([url], options.api, lambda _: options.fields, os.environ.get("API_KEY"))
    requests = WORKLOADS[options.workload].requests(options.requests)
    if options.rate:
        times = poisson(options.rate, len(requests), burst=options.burst)
        answers = open_loop(target, requests, times)
    else:
        answers = closed_loop(target, requests, options.clients)
    print(json.dumps(summarize(answers, options.within), indent=2))
    if all(answer.error for answer in answers):
        raise SystemExit("error: no request succeeded")


if __name__ == "__main__":
    main()
