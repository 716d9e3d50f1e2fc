"""Tries on a real card what a CPU cannot show, carries on past failures, and writes one report.

The models have the sizes of published ones, with random weights. One is on disk at a time, which
takes up to 35 GB. `--device cpu --tiny` runs anywhere, and skips what needs a card.
"""

import argparse
import json
import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from benchmarks.gpu.checklist import CHECKLIST, Check, Settings

SECONDS = 560
IMPORT_SECONDS = 60
"""What a process's first check gets besides its own time."""
GOOD = ("passed", "skipped")

Row = dict[str, Any]


def main(argv: list[str] | None = None) -> None:
    names = sorted({name for check in CHECKLIST for name in (check.name, check.model) if name})
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    add("--device", choices=["cuda", "cpu"], default="cuda")
    add("--tiny", action="store_true", help="small models of the same kinds")
    add("--only", nargs="+", choices=names, default=names, help="these checks, or these models")
    add("--compile", action="store_true", help="for parity too: the stages, and not stock")
    add("--steps", type=int, default=4)
    add("--batch", type=int, default=4)
    add("--seconds", type=float, default=SECONDS, help="for the whole run")
    add("--out", type=Path, default=Path("results"), metavar="FOLDER", help="for gpu.json")
    options = parser.parse_args(argv)
    if options.steps < 2 or options.batch < 2:
        parser.error("--steps and --batch must be 2 or more")

    chosen = [check for check in CHECKLIST if {check.name, check.model} & set(options.only)]
    options.out.mkdir(parents=True, exist_ok=True)
    report, rows = options.out / "gpu.json", []
    with tempfile.TemporaryDirectory() as scratch:
        sizes = options.tiny, options.compile, options.steps, options.batch
        for row in run(chosen, Settings(Path(scratch), options.device, *sizes), options.seconds):
            rows.append(row)
            print(json.dumps(row), flush=True)
            report.write_text(json.dumps(rows, indent=1))
    print(f"wrote {report}", file=sys.stderr)
    if bad := [row for row in rows if row["outcome"] not in GOOD]:
        lines = (f"{row['check']} {row['model'] or ''}: {row['why']}" for row in bad)
        raise SystemExit("\n".join(lines))


def run(checks: Sequence[Check], settings: Settings, seconds: float) -> Iterator[Row]:
    """A row for each. Checks share a process until one fails, since imports take so long."""
    deadline, waiting = time.monotonic() + seconds, list(checks)
    while waiting and time.monotonic() < deadline:
        for row in _in_one_process(tuple(waiting), settings, deadline):
            yield _named(waiting.pop(0)) | row
            if row.get("stops_all"):
                deadline = 0
    for check in waiting:
        why = "the time was up; run it with --only" if deadline else "the device is of no use"
        yield _named(check) | {"outcome": "not reached", "why": why}


def _named(check: Check) -> Row:
    return {"check": check.name, "model": check.model}


def _in_one_process(checks: Sequence[Check], settings: Settings, deadline: float) -> Iterator[Row]:
    reading, writing = os.pipe()
    process = subprocess.Popen(
        [sys.executable, "-m", "benchmarks.gpu.trying", str(writing)],
        stdin=subprocess.PIPE,
        stdout=sys.stderr,
        pass_fds=[writing],
        process_group=0,
        env={**os.environ, "HF_HUB_OFFLINE": "1", "TQDM_DISABLE": "1"},
    )
    os.close(writing)
    lines: queue.SimpleQueue[str] = queue.SimpleQueue()
    threading.Thread(target=_read, args=(reading, lines), daemon=True).start()
    try:
        assert process.stdin
        with process.stdin:
            pickle.dump((checks, settings), process.stdin)
        for check in checks:
            began, allowed = time.monotonic(), check.seconds + IMPORT_SECONDS * (check is checks[0])
            try:
                line = lines.get(timeout=max(0, min(allowed, deadline - began)))
            except queue.Empty:
                row = {"outcome": "failed", "why": "it was stopped for taking too long"}
            else:
                died = "" if line else f"its process ended with status {process.wait()}"
                row = json.loads(line) if line else {"outcome": "failed", "why": died}
            yield row | {"seconds": round(time.monotonic() - began, 1)}
            if row["outcome"] not in GOOD or check.spoils_process:
                return
    finally:
        # With whatever it has started, such as a compiler.
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _read(descriptor: int, lines: queue.SimpleQueue[str]) -> None:
    with open(descriptor) as pipe:
        for line in pipe:
            lines.put(line)
    lines.put("")
