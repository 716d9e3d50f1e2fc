"""Show a running server's queue and pools."""

import json
from typing import Any

from engine import Client, JobError
from launch.flags import Parser, fail


def main(argv: list[str] | None = None) -> None:
    parser = Parser("status", __doc__)
    parser.add_argument("--url", default="localhost:8000", help="(default: %(default)s)")
    parser.add_argument("--api-key", help="or set TRIPTYCH_API_KEY")
    parser.add_argument("--json", action="store_true", help="print all of /status")
    options = parser.parse(argv)
    try:
        with Client(options.url, options.api_key, timeout=10) as client:
            status = client.status()
    except JobError as error:
        fail(error)
    print(json.dumps(status, indent=1) if options.json else describe(status))


def describe(status: dict[str, Any]) -> str:
    queue, latency = status["queue"], status["latency"]
    lines = [f"{queue['waiting']} of at most {queue['capacity']} jobs are waiting"]
    if latency["jobs"]:
        times = f"median {latency['p50']:g} s, p95 {latency['p95']:g} s"
        lines += [f"{latency['jobs']} succeeded in the last 5 minutes: {times}"]
    if "broker" in status:
        lines += [f"The broker is {status['broker']}, with {len(status['engines'])} engines"]
    for model in status["models"]:
        pools = ", ".join(f"{name} {size}" for name, size in model.get("pools", {}).items())
        lines += ["", f"{model['name']} is {model['state']}: {model['error'] or pools}".strip(": ")]
        lines += _table([_row(w) for w in status["workers"] if model["name"] in w["models"]])
    return "\n".join(lines)


def _row(worker: dict[str, Any]) -> list[str]:
    return [
        "/".join(filter(None, (worker.get("engine"), worker["id"]))),
        worker["state"],
        worker["device"] or "",
        f"{worker['active']} of {worker['slots']} slots",
        f"{worker['completed']} done",
        f"{worker['memory_bytes'] / 1e9:.1f} GB",
        f"{worker['restarts']} restarted" if worker["restarts"] else "",
        worker["error"] or "",
    ]


def _table(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


if __name__ == "__main__":
    main()
