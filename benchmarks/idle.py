"""How many jobs a second pass through HTTP, the store and Ray, with workers that do nothing.

It is a real server of the demo model, with one worker for each stage. They answer every hand-out at
once: with nothing, and then with work and a file of the sizes that the suite's small workload has.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from typing import Any
from unittest import mock

import numpy as np

from benchmarks import load
from benchmarks.harness.server import announced, running
from engine.executors.ray.actor import ActorWorker
from engine.executors.ray.executor import RayExecutor
from engine.worker.protocol import Assignment, Header, Receipt
from launch import serve
from launch.flags import positive
from stages.checkpoint import DECODER
from stages.media.rendering import Media, Rendered
from stages.work import Packed, Record, Work

CLIENTS = 64
PAYLOADS = {"empty": (0, 0), "small": (66_000, 40_000)}
"""The bytes of a job's work and of its file, by its prompt."""


class IdleServingWorker(ActorWorker):
    async def run(self, assignment: Assignment, source: list[Any]) -> tuple[Any, Header]:
        for reference in filter(None, source):
            await reference
        work_bytes, file_bytes = PAYLOADS[assignment.arguments["prompt"]]
        if DECODER in self._thread.runner.model.stages:
            return Rendered((Media(bytes(file_bytes), "image/png", 128, 128),)), Receipt()
        work = Work({}, 0, (Record("", Packed(b"", (np.zeros(work_bytes, np.uint8),))),))
        return work, Receipt(tokens=128, size=work.nbytes)


def measure(jobs: int, rounds: int, clients: int = CLIENTS) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as state:
        command = [sys.executable, "-c", f"import {__spec__.name} as idle; idle.serve_idly()"]
        command += ["--port", "0", "--state-dir", state, "--batch-tokens", "1024"]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        with running(command, {}, **pipes) as process:
            target = load.Target([announced(process, r"reference is at (http://\S+)/docs").url])
            rates: dict[str, list[int]] = {prompt: [] for prompt in PAYLOADS}
            for prompt in [*PAYLOADS] * (rounds + 1):
                answers = load.all_good(
                    load.closed_loop(target, [{"prompt": prompt}] * jobs, clients)
                )
                rates[prompt].append(round(load.images_per_second(answers)))
    # The first round warms up.
    return {p: {"median": statistics.median(r[1:]), "rounds": r[1:]} for p, r in rates.items()}


def serve_idly() -> None:
    executor = RayExecutor(worker_class=IdleServingWorker, fork=True)
    with mock.patch("engine.core._executor", return_value=executor):
        serve.main()


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=positive(int), default=1000, help="a round")
    parser.add_argument("--rounds", type=positive(int), default=3)
    parser.add_argument("--clients", type=positive(int), default=CLIENTS)
    options = parser.parse_args(argv)
    print(json.dumps(measure(options.jobs, options.rounds, options.clients)))


if __name__ == "__main__":
    main()
