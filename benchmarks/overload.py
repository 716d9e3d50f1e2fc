"""A server under ten times the load that it can carry: refusals, throughput and memory.

First a closed loop finds the peak rate. Then jobs arrive at random, as a Poisson process, at a
multiple of it. A refusal is timed from when its request was due to be sent.
"""

import argparse
import asyncio
import itertools
import json
import random
import tempfile
import time
from typing import Any

import httpx
import numpy as np
import psutil

from benchmarks.harness import models
from benchmarks.harness.server import Server, running_server

CLIENTS = 24


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=120)
    parser.add_argument("--factor", type=float, default=10)
    parser.add_argument("--max-queue", type=int, default=256)
    parser.add_argument("--steps", type=int, default=20)
    options = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as folder:
        models.flux_9m().save_pretrained(folder)
        flags = ["--model", folder, "--denoisers", 2, "--max-queue", options.max_queue]
        with running_server(*flags, "--grace", 0) as server:
            figures = asyncio.run(
                Overload(server, options.steps, min(CLIENTS, options.max_queue)).measure(
                    options.seconds, options.factor
                )
            )
    print(json.dumps(figures, indent=2))


class Overload:
    def __init__(self, server: Server, steps: int, clients: int) -> None:
        self._client = httpx.AsyncClient(base_url=server.url, timeout=600, trust_env=False)
        self._process = psutil.Process(server.process.pid)
        self._steps = steps
        self._clients = clients
        self._numbers = itertools.count()

    async def measure(self, seconds: float, factor: float) -> dict[str, Any]:
        """The peak is measured on both sides of the overload, as a machine's speed drifts."""
        before = await self._peak(seconds / 2)
        rate, refusals, accepted, memory = await self._overload(factor * before, seconds)
        for job in reversed(accepted):
            await self._client.post(f"/jobs/{job}/cancel")
        after = await self._peak(seconds / 2)
        percentiles = np.percentile(refusals, [50, 99, 100]) * 1000
        return {
            "peak_per_second": [round(before, 2), round(after, 2)],
            "overloaded_per_second": round(rate, 2),
            "share_of_peak": round(2 * rate / (before + after), 3),
            "accepted": len(accepted),
            "refused": len(refusals),
            "refusal_ms": dict(zip(("p50", "p99", "max"), percentiles.round(1), strict=True)),
            "memory_mb_at_each_sixth": memory,
        }

    async def _peak(self, seconds: float) -> float:
        async def client() -> None:
            while not counting.done():
                (await self._client.post("/generate", json=self._request())).raise_for_status()

        counting = asyncio.create_task(self._rate(seconds))
        await asyncio.gather(*(client() for _ in range(self._clients)))
        return counting.result()

    async def _overload(
        self, offered: float, seconds: float
    ) -> tuple[float, list[float], list[str], dict[str, list[int]]]:
        refusals: list[float] = []
        accepted: list[str] = []
        memory: dict[str, list[int]] = {"server": [], "workers_and_ray": []}

        async def send(due: float) -> None:
            status, job = await self._submit()
            if status == 429:
                refusals.append(time.monotonic() - due)
            else:
                accepted.append(job["id"])

        async def weigh() -> None:
            children = self._process.children(recursive=True)
            for _ in range(6):
                await asyncio.sleep(seconds / 6)
                memory["server"].append(self._process.memory_info().rss >> 20)
                memory["workers_and_ray"].append(sum(c.memory_info().rss for c in children) >> 20)

        arrivals, due = random.Random(0), time.monotonic()
        async with asyncio.TaskGroup() as tasks:
            counting = tasks.create_task(self._rate(seconds))
            tasks.create_task(weigh())
            while not counting.done():
                due += arrivals.expovariate(offered)
                await asyncio.sleep(due - time.monotonic())
                tasks.create_task(send(due))
        return counting.result(), refusals, accepted, memory

    async def _submit(self) -> tuple[int, dict[str, Any]]:
        """On a bare socket: this client shares the cores with the server, and must be cheap."""
        url, body = self._client.base_url, json.dumps(self._request())
        reader, writer = await asyncio.open_connection(url.host, url.port)
        writer.write(f"POST /jobs HTTP/1.0\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
        head, _, answer = (await reader.read()).partition(b"\r\n\r\n")
        writer.close()
        return int(head.split()[1]), json.loads(answer)

    async def _rate(self, seconds: float) -> float:
        """Images decoded each second, once the pools are full."""

        async def decoded() -> int:
            workers = (await self._client.get("/status")).json()["workers"]
            return sum(worker["completed"] for worker in workers if worker["stage"] == "decoder")

        await asyncio.sleep(seconds / 10)
        first, began = await decoded(), time.monotonic()
        last = first
        # On a busy machine, a short window may see no image at all.
        while last == first:
            await asyncio.sleep(seconds * 0.9)
            last = await decoded()
        return (last - first) / (time.monotonic() - began)

    def _request(self) -> dict[str, Any]:
        settings = {
            "size": "128x128",
            "num_inference_steps": self._steps,
            "max_sequence_length": 64,
        }
        return {"prompt": f"photo {next(self._numbers)}", **settings}


if __name__ == "__main__":
    main()
