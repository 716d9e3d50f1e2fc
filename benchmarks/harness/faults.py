"""Things to do to a running server. Each returns once it has been undone, if it is to be."""

import contextlib
import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import httpx
import psutil

from benchmarks.harness.cluster import Cluster

T = TypeVar("T")


def until(condition: Callable[[], T], seconds: float = 120) -> T:
    began = time.monotonic()
    while not (result := condition()):
        if (waited := time.monotonic() - began) > seconds:
            raise TimeoutError("the condition never came true")
        # Asking takes the cores from whoever is being waited for.
        time.sleep(min(max(waited / 20, 0.02), 0.25))
    return result


@dataclass(frozen=True)
class Fault:
    kind: str
    workers: tuple[str, ...]
    at: float


class Saboteur:
    def __init__(self, client: httpx.Client, rng: random.Random) -> None:
        self.faults: list[Fault] = []
        self._client = client
        self._rng = rng

    def ready(self, stage: str | None = None) -> list[dict[str, Any]]:
        workers = self._client.get("/status").json()["workers"]
        return [w for w in workers if w["state"] == "ready" and stage in (None, w["stage"])]

    def kill(self, stage: str) -> None:
        self._strike("SIGKILL", stage).kill()

    def freeze(self, stage: str) -> None:
        self._strike("SIGSTOP", stage).suspend()

    def freeze_and_thaw(self, stage: str) -> None:
        """For about as long as it takes to be given up, so that its results may come too late."""
        process = self._strike("SIGSTOP, then SIGCONT", stage)
        process.suspend()
        time.sleep(self._rng.uniform(4, 14))
        with contextlib.suppress(psutil.NoSuchProcess):
            process.resume()

    def drain(self, stage: str) -> None:
        self._client.post(f"/workers/{self._victim(stage)['id']}/drain")

    def resize(self, stage: str) -> None:
        self._client.patch("/pools", json={f"{stage}s": self._rng.choice([1, 2, 3])})

    def kill_node(self, cluster: Cluster, node: int) -> None:
        self._note_node("node killed", node)
        cluster.kill(node)
        until(lambda: not self._on_node(node))
        cluster.start(node)
        self._see_it_work(node)

    def cut_link(self, cluster: Cluster, node: int, seconds: float) -> None:
        self._note_node("link cut", node)
        cluster.link(node, up=False)
        time.sleep(seconds)
        cluster.link(node, up=True)
        # Ray ends on a node that its head has given up on, and a supervisor would start it again.
        until(lambda: self._on_node(node) or not cluster.running(node), 600)
        if not cluster.running(node):
            cluster.kill(node)
            cluster.start(node)
        self._see_it_work(node)

    def _on_node(self, node: int) -> list[dict[str, Any]]:
        return [worker for worker in self.ready() if worker["node"] == Cluster.address(node)]

    def _see_it_work(self, node: int) -> None:
        def worked() -> bool:
            return any(w["completed"] for w in self._on_node(node) if w["stage"] == "denoiser")

        until(worked, 600)

    def _note_node(self, kind: str, node: int) -> None:
        until(lambda: any(worker["active"] for worker in self._on_node(node)))
        self.faults.append(Fault(kind, tuple(w["id"] for w in self._on_node(node)), time.time()))

    def _strike(self, kind: str, stage: str) -> psutil.Process:
        victim = self._victim(stage)
        self.faults.append(Fault(kind, (victim["id"],), time.time()))
        return psutil.Process(victim["pid"])

    def _victim(self, stage: str) -> dict[str, Any]:
        """One that is at work, if any is within a few seconds."""
        patience = time.monotonic() + 3

        def candidates() -> list[dict[str, Any]]:
            running = [worker for worker in self.ready(stage) if _runs(worker["pid"])]
            spans = self._client.get("/timeline", params={"seconds": 0.5}).json()["spans"]
            helping = {span["worker"] for span in spans if span["leader"]}
            working = [w for w in running if w["active"] or w["id"] in helping]
            return running if time.monotonic() > patience else working

        return self._rng.choice(until(candidates))


def _runs(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() not in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False
