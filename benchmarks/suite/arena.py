"""Contenders that take turns on the same cores. All but the one whose turn it is are frozen."""

import io
import logging
import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import httpx
import numpy as np
from PIL import Image

from benchmarks import load
from benchmarks.baselines import stock
from benchmarks.harness.faults import until
from benchmarks.harness.server import Server, running_server
from benchmarks.harness.workloads import Request, Workload
from benchmarks.load import Response, Target, all_good
from dispatch.scheduling.health import PING_SECONDS

log = logging.getLogger(__name__)

CLIENTS = 16
FINALIST_SHARE = 0.8
"""After one round, a baseline runs on only if it has this share of the best baseline's rate."""


@dataclass(frozen=True)
class Contender:
    """Either servers with their `target`, or a `pipeline` that is called in this process."""

    servers: Sequence[Server] = ()
    target: Target | None = None
    pipeline: Any = field(default=None, repr=False)
    compiles: bool = False
    """It is Triptych, and compiles in the background."""

    @property
    def ours(self) -> bool:
        return self.target is not None and self.target.api == "triptych"

    def run(self, requests: Sequence[Request], clients: int = CLIENTS) -> list[Response]:
        if self.target is None:
            return stock.loop(self.pipeline, requests)
        return all_good(load.closed_loop(self.target, requests, clients))

    def workers(self) -> list[dict[str, Any]]:
        key = self.target and self.target.key
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        status = httpx.get(
            f"{self.servers[0].url}/status", headers=headers, trust_env=False, timeout=60
        )
        workers: list[dict[str, Any]] = status.raise_for_status().json()["workers"]
        return workers

    def warm_up(self, workload: Workload) -> None:
        """Every size, alone and in batches, until nothing is left to compile."""
        self._run_every_size(workload)
        if self.compiles:
            # Compiled code is checked against the eager result at its first use.
            self.wait_for_compilers()
            self._run_every_size(workload)
            self.wait_for_compilers()

    def wait_for_compilers(self) -> None:
        time.sleep(1.2 * PING_SECONDS)  # The status is that of the last heartbeat.
        until(lambda: not any(worker["compiling"] for worker in self.workers()), 3600)
        if error := next(filter(None, (w["compile_error"] for w in self.workers())), None):
            raise RuntimeError(f"a block was not compiled: {error}")

    def _run_every_size(self, workload: Workload) -> None:
        for side in workload.sides:
            # Sixteen, because a replica that gets none of them would compile on the clock.
            for count, clients in ((4, 1), (CLIENTS, CLIENTS), (4, 4)):
                self.run([workload.request(side, 1) for _ in range(count)], clients)
                if self.target is None:
                    break
            for count in list(workload.counts)[1:2]:
                self.run([workload.request(side, 1, count) for _ in range(4)], 4)


class Arena(ExitStack):
    def __init__(self) -> None:
        super().__init__()
        self.contenders: dict[str, Contender] = {}
        self.absent: dict[str, str] = {}
        """Why a baseline does not take part."""
        self._ice: dict[int, ExitStack] = {}

    def admit(self, starting: AbstractContextManager[Server]) -> Server:
        server = self.enter_context(starting)
        # Left before the server is, which could not stop while frozen.
        ice = self._ice[server.process.pid] = self.enter_context(ExitStack())
        ice.enter_context(server.frozen())
        return server

    def add_triptych(self, name: str, folder: str, *flags: object, key: str | None = None) -> None:
        log.info("starting %s", name)
        server = self.admit(running_server("--model", folder, "--device", "cpu", *flags))
        self.contenders[name] = Contender(
            [server], Target([server.url], key=key), compiles="--compile" in flags
        )

    @contextmanager
    def turn(self, name: str) -> Iterator[Contender]:
        contender = self.contenders[name]
        for server in contender.servers:
            self._ice[server.process.pid].close()
        try:
            if contender.ours:
                until(lambda: all(worker["state"] == "ready" for worker in contender.workers()))
            yield contender
        finally:
            for server in contender.servers:
                self._ice[server.process.pid].enter_context(server.frozen())

    def warm_up(self, workload: Workload) -> None:
        for name, contender in list(self.contenders.items()):
            log.info("warming up %s", name)
            try:
                with self.turn(name):
                    contender.warm_up(workload)
            except RuntimeError as error:
                if contender.ours:
                    raise
                log.warning("%s drops out: %s", name, error)
                self.absent[name] = str(error)
                del self.contenders[name]

    def race(self, workload: Workload, rounds: int) -> dict[str, dict[str, Any]]:
        """Images a second in each round, and how far the images are from the first contender's."""
        names = list(self.contenders)
        results: dict[str, dict[str, Any]] = {n: {"rates": [], "pixel_error": 0} for n in names}
        for number in range(rounds):
            requests, answers = workload.requests(workload.turn, seed=number), {}
            # Back and forth, so that a drift in the machine's speed favours nobody.
            for name in reversed(names) if number % 2 else names:
                with self.turn(name) as contender:
                    answers[name] = contender.run(requests)
                results[name]["rates"].append(round(_rate(contender, answers[name]), 3))
                log.info("%s: %.2f images a second", name, results[name]["rates"][-1])
            for name, result in ((name, results[name]) for name in names):
                error = pixel_error(answers[name], answers[names[0]])
                result["pixel_error"] = max(result["pixel_error"], error)
                if error > 1 and self.contenders[name].ours:
                    raise RuntimeError(f"{name} is {error} of 255 away from {names[0]}")
            rivals = {n: results[n]["rates"][0] for n in names if not self.contenders[n].ours}
            slow = {n for n, rate in rivals.items() if rate < FINALIST_SHARE * max(rivals.values())}
            names = [name for name in names if name not in slow or name == names[0]]
        return results


def _rate(contender: Contender, answers: list[Response]) -> float:
    if contender.target:
        return load.images_per_second(answers)
    return sum(len(a.images) for a in answers) / sum(a.seconds for a in answers)


def pixel_error(answers: Sequence[Response], expected: Sequence[Response]) -> int:
    def levels(file: bytes) -> np.ndarray:
        return np.asarray(Image.open(io.BytesIO(file)).convert("RGB"), int)

    return max(
        int(np.abs(levels(ours) - levels(theirs)).max())
        for answer, oracle in zip(answers, expected, strict=True)
        for ours, theirs in zip(answer.images, oracle.images, strict=True)
    )


def spread(values: Sequence[float]) -> dict[str, float]:
    figures = {"median": statistics.median(values), "least": min(values), "most": max(values)}
    return {name: round(value, 3) for name, value in figures.items()}


def ratio(ours: Sequence[float], theirs: Sequence[float]) -> dict[str, float]:
    """Round by round, as a machine's speed drifts. A slow baseline has only the first."""
    return spread([a / b for a, b in zip(ours, theirs, strict=False)])


def fastest(results: Mapping[str, Mapping[str, Any]], names: Sequence[str]) -> str:
    return max(names, key=lambda name: statistics.median(results[name]["rates"]))
