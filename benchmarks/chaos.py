"""Kill and freeze the workers of a loaded server, and check that no job notices.

Every job must end once, as its webhook shows, with the image that stock diffusers makes. Some are
cancelled, and pools are drained and resized along the way. Usage must then add up to the outputs
and to the workers' time. `--nodes` instead kills a whole node and cuts its link, and needs root.
"""

import argparse
import functools
import io
import itertools
import json
import random
import statistics
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

import httpx
import numpy as np
import torch
from diffusers import DiffusionPipeline
from PIL import Image

from benchmarks.harness import cluster as namespaces
from benchmarks.harness.faults import Fault, Saboteur, until
from benchmarks.harness.server import running_server
from stages.checkpoint import STAGES
from stages.demo import CHECKPOINT
from stages.demo.scenes import random_scene

Job = dict[str, Any]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=1000, help="more follow while faults last")
    parser.add_argument("--faults", type=int, default=36)
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--parallel", help="as for serve, with one more denoiser; try 2:3")
    parser.add_argument("--nodes", action="store_true")
    parser.add_argument("--cut-seconds", type=float, default=60)
    options = parser.parse_args(argv)
    with ExitStack() as stack:
        flags: list[object] = ["--denoisers", 2, "--webhook-host", "127.0.0.1"]
        flags += ["--parallel", options.parallel, "--denoisers", 3] * bool(options.parallel)
        nodes = stack.enter_context(namespaces.cluster()) if options.nodes else None
        if nodes:
            nodes.start_head()
            nodes.start(1)
            nodes.start(2)
            flags += ["--ray-address", namespaces.ADDRESS]
        server = stack.enter_context(running_server(*flags, env=nodes.environment if nodes else {}))
        client = stack.enter_context(httpx.Client(base_url=server.url, timeout=60, trust_env=False))
        load = Traffic(client, *stack.enter_context(webhooks()), options.seed)
        saboteur = Saboteur(client, random.Random(options.seed))
        if nodes:
            figures = {}
            plan: list[Callable[[], None]] = [
                lambda: saboteur.kill_node(nodes, 1),
                lambda: saboteur.cut_link(nodes, 2, options.cut_seconds),
            ]
        else:
            figures = {} if options.parallel else {"alone": alone(load, saboteur)}
            client.patch("/pools", json={"encoders": 2, "decoders": 2}).raise_for_status()
            plan = worker_faults(saboteur, options.faults)
        before = len(load.endings)
        load.run(options.requests, options.clients, plan)
        jobs, images = load.collect()
        usage, busy = (
            client.get("/usage").json()["data"],
            client.get("/status").json()["busy_seconds"],
        )
    figures |= {"under_load": summarise(jobs[before:], saboteur.faults)}
    billed = {key: sum(row[key] for row in usage) for key in ("jobs", "outputs", "device_seconds")}
    figures["usage"] = billed | {"delivered": len(images), "busy_seconds": busy}
    problems = Counter(load.problems(jobs, images)) + Counter(misbilled(figures["usage"], jobs))
    print(json.dumps({**figures, "problems": problems}, indent=2))
    if problems:
        raise SystemExit(f"promises were broken: {dict(problems)}")


def misbilled(usage: dict[str, float], jobs: list[Job]) -> Iterator[str]:
    if (usage["jobs"], usage["outputs"]) != (len(jobs), usage["delivered"]):
        yield "usage has other jobs or outputs than there were"
    if abs(usage["device_seconds"] / usage["busy_seconds"] - 1) > 0.05:
        yield "device seconds are more than 5% from the workers' busy time"


def worker_faults(saboteur: Saboteur, count: int) -> list[Callable[[], None]]:
    signals = [saboteur.kill, saboteur.freeze, saboteur.kill, saboteur.freeze_and_thaw]
    plan: list[Callable[[], None]] = []
    for number in range(count):
        plan.append(functools.partial(signals[number % 4], STAGES[number % 3]))
        if number % 5 == 4:
            change = saboteur.resize if number % 2 else saboteur.drain
            plan.append(functools.partial(change, STAGES[number // 5 % 3]))
    return plan


class Traffic:
    def __init__(
        self, client: httpx.Client, hook: str, endings: dict[str, list[Job]], seed: int
    ) -> None:
        self.client = client
        self.endings = endings
        self._hook = hook
        self._seed = seed
        self._numbers = itertools.count()
        self._requests: dict[str, dict[str, Any]] = {}
        self._cancelled: set[str] = set()

    def submit(self, steps: int | None = None) -> str:
        number = next(self._numbers)
        rng, name = random.Random(f"{self._seed} {number}"), str(number)
        request = self._requests[name] = {
            "prompt": random_scene(rng).prompt,
            "num_inference_steps": steps or rng.choices([4, 20, 150], [10, 9, 1])[0],
        }
        fields = {"seed": number, "request_id": name, "priority": int(rng.random() < 0.1)}
        body = {**request, **fields, "webhook_url": self._hook}
        self.client.post("/jobs", json=body).raise_for_status()
        if not steps and rng.random() < 0.02:
            time.sleep(rng.random())
            self._cancelled.add(name)
            self.client.post(f"/jobs/{name}/cancel").raise_for_status()
        return name

    def run(self, requests: int, clients: int, plan: list[Callable[[], None]]) -> None:
        """Closed loops, with the faults spread evenly over the requests."""
        before, over = len(self._requests), threading.Event()

        def loop() -> None:
            while not over.is_set() or len(self._requests) - before < requests:
                until(functools.partial(self.endings.get, self.submit()), 600)

        with ThreadPoolExecutor(clients) as threads:
            loops = [threads.submit(loop) for _ in range(clients)]
            try:
                for place, fault in enumerate(plan, 1):
                    due = before + place * requests / (len(plan) + 1)
                    until(lambda: len(self._requests) >= due, 600)  # noqa: B023
                    fault()
            finally:
                over.set()
        for done in loops:
            done.result()

    def collect(self) -> tuple[list[Job], dict[str, bytes]]:
        jobs = [self.client.get(f"/jobs/{name}").json() for name in sorted(self._requests, key=int)]
        made = (job for job in jobs if job["outputs"])
        return jobs, {job["id"]: self.client.get(job["outputs"][0]["url"]).content for job in made}

    def problems(self, jobs: list[Job], images: dict[str, bytes]) -> Iterator[str]:
        pipeline = DiffusionPipeline.from_pretrained(CHECKPOINT)
        pipeline.set_progress_bar_config(disable=True)
        for job in jobs:
            name = job["id"]
            if self.endings[name] != [job]:
                yield "ended twice, or changed after its end"
            if name in images:
                generator = torch.Generator("cpu").manual_seed(int(name))
                expected = pipeline(**self._requests[name], generator=generator).images[0]
                served = Image.open(io.BytesIO(images[name]))
                if np.abs(np.asarray(expected, int) - np.asarray(served)).max() > 1:
                    yield "not the stock image"
            elif job["status"] != "cancelled" or name not in self._cancelled:
                yield f"lost: {job['error']}"


def alone(load: Traffic, saboteur: Saboteur) -> dict[str, Any]:
    """One job of 200 steps, whose denoiser is hit at step 150 while the other is ready."""

    def hit(fault: Callable[[str], None]) -> dict[str, Any]:
        name = load.submit(steps=200)

        def step() -> int:
            return int(load.client.get(f"/jobs/{name}").json()["progress"]["step"])

        until(lambda: step() >= 150)
        fault("denoiser")
        struck, reached = saboteur.faults.pop().at, step()
        [failover] = until(lambda: load.client.get(f"/jobs/{name}").json()["failovers"])
        until(lambda: step() > reached)
        figures = {
            "struck_at_step": reached,
            "steps_done_again": failover["steps_lost"],
            "seconds_until_given_up": round(failover["at"] - struck, 2),
            "seconds_until_further_than_before": round(time.time() - struck, 2),
        }
        until(lambda: name in load.endings and len(saboteur.ready("denoiser")) == 2)
        return figures

    return {"SIGKILL": hit(saboteur.kill), "SIGSTOP": hit(saboteur.freeze)}


def summarise(jobs: list[Job], faults: list[Fault]) -> dict[str, Any]:
    """A sample resumes, counted from the fault, when it next takes a step or finishes a stage."""
    seconds: defaultdict[str, list[float]] = defaultdict(list)
    failovers = [failover for job in jobs for failover in job["failovers"]]
    for failover in (f for f in failovers if f["resumed_after"] is not None):
        earlier = [fault for fault in faults if fault.at <= failover["at"]]
        # A worker that was struck long ago may now only have waited for another's tensors.
        recent = (fault for fault in earlier if failover["at"] - fault.at < 30)
        causes = [fault for fault in recent if failover["worker"] in fault.workers] or earlier
        seconds[causes[-1].kind].append(failover["at"] + failover["resumed_after"] - causes[-1].at)
    return {
        "jobs": Counter(job["status"] for job in jobs),
        "faults": Counter(fault.kind for fault in faults),
        "workers_hit": Counter(w.partition("-")[0] for fault in faults for w in fault.workers),
        "failovers": len(failovers),
        "outputs_by_degree": Counter(o["parallel"] for job in jobs for o in job["outputs"]),
        "seconds_to_resume": {
            kind: {"median": round(statistics.median(times), 2), "most": round(max(times), 2)}
            for kind, times in seconds.items()
        },
        "steps": sum(job["progress"]["step"] for job in jobs),
        "steps_done_again": sum(failover["steps_lost"] for failover in failovers),
    }


@contextmanager
def webhooks() -> Iterator[tuple[str, dict[str, list[Job]]]]:
    """A URL, and the jobs that were posted to it by their ids."""
    endings: dict[str, list[Job]] = {}

    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            job = json.loads(self.rfile.read(int(self.headers["content-length"])))
            endings.setdefault(job["id"], []).append(job)
            self.send_response_only(204)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Receiver) as receiver:
        threading.Thread(target=receiver.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{receiver.server_port}/", endings
        receiver.shutdown()


if __name__ == "__main__":
    main()
