"""Triptych beside its alternatives and beside itself, on this machine's cores, in float32.

Results go to FOLDER/results.json and to plots beside it. Parts that are not run keep theirs.
"""

import argparse
import json
import logging
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from benchmarks import idle
from benchmarks.harness.workloads import WORKLOADS
from benchmarks.suite import ablations, machine, plots, starts
from benchmarks.suite.chains import chains
from benchmarks.suite.comparison import ON_SMALL, compare
from benchmarks.suite.loras import loras
from benchmarks.suite.service import paid_service
from benchmarks.suite.setting import Setting
from benchmarks.suite.trades import trades


def coordinator(setting: Setting) -> dict[str, Any]:
    """In a process without torch, as the server is."""
    command = [sys.executable, "-m", "benchmarks.coordinator", f"--samples={setting.count(4000)}"]
    printed = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
    figures: dict[str, Any] = json.loads(printed.splitlines()[-1])
    return figures


PARTS: dict[str, Callable[[Setting], dict[str, Any]]] = {
    "pools": ablations.pools,
    "policies": ablations.policies,
    "order": ablations.order,
    "trades": trades,
    "loras": loras,
    "chains": chains,
    "paid-service": paid_service,
    "steadiness": starts.steadiness,
    "first-image": starts.first_image,
    "coordinator": coordinator,
    "idle": lambda setting: idle.measure(setting.count(1000), setting.rounds),
}


def run(setting: Setting, chosen: list[str]) -> Iterator[dict[str, Any]]:
    yield {"machine": machine.describe(setting)}
    models = {name: workload.model for name, workload in WORKLOADS.items()}
    models |= dict.fromkeys(ON_SMALL, models["small"])
    for model in dict.fromkeys(models[name] for name in models if name in chosen):
        yield from compare(
            setting, model, [n for n in models if n in chosen and models[n] == model]
        )
    for name, part in PARTS.items():
        if name in chosen:
            yield {name: part(setting)}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.suite", description=__doc__)
    add, everything = parser.add_argument, [*WORKLOADS, *ON_SMALL, *PARTS]
    add("--out", type=Path, default=Path("results"), metavar="FOLDER")
    add("--only", nargs="+", choices=everything, default=everything)
    add("--sglang", type=Path, metavar="PROGRAM", help="bin/sglang of an environment that has it")
    add("--rounds", type=int, default=3)
    add("--scale", type=float, default=1, help="of the number of requests; raise it with the cores")
    add("--no-compile", action="store_true", help="leave out all that needs a C++ compiler")
    options = parser.parse_args(argv)
    if options.rounds < 1 or not options.scale > 0:
        parser.error("--rounds and --scale must be more than 0")
    if options.sglang and not options.sglang.is_file():
        parser.error(f"--sglang: there is no program at {options.sglang}")
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%X")
    logging.getLogger("benchmarks").setLevel(logging.INFO)

    options.out.mkdir(parents=True, exist_ok=True)
    file = options.out / "results.json"
    results = json.loads(file.read_text()) if file.exists() else {}
    program = options.sglang and options.sglang.absolute()
    with tempfile.TemporaryDirectory() as scratch:
        compiling = not options.no_compile
        setting = Setting(Path(scratch), options.rounds, options.scale, compiling, program)
        for figures in run(setting, options.only):
            results |= figures
            file.write_text(json.dumps(results, indent=1))
            plots.draw(results, options.out)
    print(f"wrote {file}")


if __name__ == "__main__":
    main()
