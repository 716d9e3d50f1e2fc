"""What a broker costs: the same engine behind a front end, and by itself."""

import argparse
import json
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import httpx
import numpy as np
import psutil

from benchmarks import load
from benchmarks.harness.faults import until
from benchmarks.harness.server import processor_seconds, running_server
from benchmarks.harness.services import PostgresServer, Rabbit
from benchmarks.harness.workloads import Workload
from benchmarks.suite.arena import Arena, Contender, ratio, spread
from benchmarks.suite.setting import Setting


def measure(setting: Setting, shared: bool) -> dict[str, Any]:
    workload = setting.workload("small")
    folder = setting.checkpoint(workload.model)
    pools = ["--denoisers", setting.cores, "--batch-tokens", 1024]
    with Rabbit() as rabbit, PostgresServer() as postgres, Arena() as arena:
        # Whoever is frozen sends no heartbeats.
        broker = ["--broker", f"{rabbit.url}?heartbeat=600"]
        store = ["--database-url", postgres.new_database(), "--output-url", setting.scratch / "out"]
        arena.add_triptych("direct", folder, *pools)
        engine = running_server("--model", folder, "--device", "cpu", *pools, *broker, "--no-http")
        front = running_server(*broker, *store * shared, command="frontend")
        servers = [arena.admit(front), arena.admit(engine)]
        arena.contenders["broker"] = Contender(servers, load.Target([servers[0].url]))

        extras = {
            "front end": servers[0].processes,
            "RabbitMQ": rabbit.processes,
            "PostgreSQL": postgres.processes,
        }
        return _latency(arena, workload, setting) | _throughput(arena, workload, setting, extras)


def _latency(arena: Arena, workload: Workload, setting: Setting) -> dict[str, Any]:
    """Lone requests in pairs, and the smallest, so that neither drift nor the model hides much."""
    milliseconds: defaultdict[str, list[float]] = defaultdict(list)
    with _turn(arena, "direct"), _turn(arena, "broker"):
        for number in range(setting.count(200)):
            for name in sorted(arena.contenders, reverse=number % 2 == 1):
                (answer,) = arena.contenders[name].run([workload.request(32, 1)], 1)
                milliseconds[name].append(1000 * answer.seconds)
                time.sleep(0.02)  # what follows an answer is not the next request's cost
    added = np.subtract(milliseconds["broker"], milliseconds["direct"])
    return {
        "direct_ms": spread(milliseconds["direct"]),
        "added_ms": {f"p{p}": round(float(np.percentile(added, p)), 1) for p in (25, 50, 75)},
    }


def _throughput(
    arena: Arena, workload: Workload, setting: Setting, extras: dict[str, list[psutil.Process]]
) -> dict[str, Any]:
    rates: defaultdict[str, list[float]] = defaultdict(list)
    costs: defaultdict[str, list[float]] = defaultdict(list)
    for name in arena.contenders:
        with _turn(arena, name) as contender:
            contender.run(workload.requests(setting.count(16)))
    for number in range(setting.rounds):
        for name in sorted(arena.contenders, reverse=number % 2 == 1):
            with _turn(arena, name) as contender:
                parts = {"serving process": contender.servers[-1].processes[:1]}
                if name == "broker":
                    parts |= extras
                before = _clocks(parts)
                answers = contender.run(workload.requests(setting.count(48)))
                for part, clock in _clocks(parts).items():
                    costs[f"{name}: {part}"].append(1000 * (clock - before[part]) / len(answers))
            rates[name].append(load.images_per_second(answers))
    return {
        "direct_images_per_second": spread(rates["direct"]),
        "throughput_kept": ratio(rates["broker"], rates["direct"]),
        "processor_ms_an_image": {name: spread(values) for name, values in costs.items()},
    }


@contextmanager
def _turn(arena: Arena, name: str) -> Iterator[Contender]:
    with arena.turn(name) as contender:
        until(lambda: httpx.get(f"{contender.servers[0].url}/health", trust_env=False).is_success)
        yield contender
        time.sleep(0.5)  # or it is frozen with its last acknowledgements unsent


def _clocks(parts: dict[str, list[psutil.Process]]) -> dict[str, float]:
    used = {name: processor_seconds(processes) for name, processes in parts.items()}
    return {**used, "idle": psutil.cpu_times().idle + psutil.cpu_times().iowait}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--sqlite", action="store_true", help="in place of PostgreSQL")
    options = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as scratch:
        setting = Setting(Path(scratch), options.rounds)
        print(json.dumps(measure(setting, not options.sqlite), indent=1))


if __name__ == "__main__":
    main()
