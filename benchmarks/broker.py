"""What a broker costs: the same engine behind a front end, and by itself."""

import argparse
import json
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import httpx
import psutil

from benchmarks import load
from benchmarks.faults import until
from benchmarks.server import processor_seconds, running_server
from benchmarks.services import Postgres, Rabbit
from benchmarks.suite.arena import Arena, Contender, ratio, spread
from benchmarks.suite.setting import Setting


def measure(setting: Setting, shared: bool) -> dict[str, Any]:
    workload = setting.workload("small")
    folder = setting.checkpoint(workload.model)
    pools = ["--denoisers", setting.cores, "--batch-tokens", 1024]
    with Rabbit() as rabbit, Postgres() as postgres, Arena() as arena:
        # Whoever is frozen sends no heartbeats.
        broker = ["--broker", f"{rabbit.url}?heartbeat=600"]
        store = ["--database-url", postgres.new_database(), "--output-url", setting.scratch / "out"]
        arena.add_triptych("direct", folder, *pools)
        engine = running_server("--model", folder, "--device", "cpu", *pools, *broker, "--no-http")
        front = running_server(*broker, *store * shared, command="frontend")
        servers = [arena.admit(front), arena.admit(engine)]
        arena.contenders["broker"] = Contender(servers, load.Target([servers[0].url]))

        seconds: defaultdict[str, list[float]] = defaultdict(list)
        rates: defaultdict[str, list[float]] = defaultdict(list)
        costs: defaultdict[str, list[float]] = defaultdict(list)
        for number in range(setting.rounds + 1):
            for name in sorted(arena.contenders, reverse=number % 2 == 1):
                with arena.turn(name) as contender:
                    health = f"{contender.servers[0].url}/health"
                    until(lambda: httpx.get(health, trust_env=False).is_success)  # noqa: B023
                    # The smallest request, so that the model's own jitter hides nothing.
                    tiny = [workload.request(32, 1) for _ in range(setting.count(15))]
                    lone = statistics.median(a.seconds for a in contender.run(tiny, 1))
                    parts = {"serving process": contender.servers[-1].processes[:1]}
                    if name == "broker":
                        parts["front end"] = servers[0].processes
                        parts |= {"RabbitMQ": rabbit.processes, "PostgreSQL": postgres.processes}
                    before = _clocks(parts)
                    many = contender.run(workload.requests(setting.count(48 if number else 8)))
                    after = _clocks(parts)
                    time.sleep(0.5)  # or it is frozen with its last acknowledgements unsent
                if number:
                    seconds[name].append(lone)
                    for part in after:
                        spent = after[part] - before[part]
                        costs[f"{name}: {part}"].append(1000 * spent / len(many))
                    rates[name].append(load.images_per_second(many))
    added = [1000 * (b - d) for b, d in zip(seconds["broker"], seconds["direct"], strict=True)]
    return {
        "direct_ms": spread([1000 * each for each in seconds["direct"]]),
        "added_ms": spread(added),
        "direct_images_per_second": spread(rates["direct"]),
        "throughput_kept": ratio(rates["broker"], rates["direct"]),
        "processor_ms_an_image": {name: spread(values) for name, values in costs.items()},
    }


def _clocks(parts: dict[str, list[psutil.Process]]) -> dict[str, float]:
    used = {name: processor_seconds(processes) for name, processes in parts.items()}
    return {**used, "idle": psutil.cpu_times().idle + psutil.cpu_times().iowait}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--sqlite", action="store_true", help="in place of PostgreSQL")
    options = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as scratch:
        setting = Setting(Path(scratch), options.rounds)
        print(json.dumps(measure(setting, not options.sqlite), indent=1))


if __name__ == "__main__":
    main()
