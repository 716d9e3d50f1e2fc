"""What one client's excess, or a busy machine, costs everybody else. It serves the demo model."""

import argparse
import asyncio
import base64
import contextlib
import functools
import io
import json
import socket
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import httpx
import psutil
from PIL import Image

from benchmarks.harness.faults import until
from benchmarks.harness.server import Server, free_port, running_server
from engine.store.sqlite import Sqlite

Figures = dict[str, Any]
FUSED = ("--encoders", 0, "--decoders", 0, "--batch-tokens", 4096, "--max-steps", 10**6)
REQUEST = {"prompt": "a red circle on a blue background", "num_inference_steps": 20}


@contextlib.contextmanager
def serving(*flags: object, **options: Any) -> Iterator[tuple[Server, httpx.Client]]:
    with (
        running_server(*FUSED, *flags, **options) as server,
        httpx.Client(base_url=server.url, timeout=600, trust_env=False) as client,
    ):
        yield server, client


@contextlib.contextmanager
def busy_loops(count: int) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            loop = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while 1: pass"]))
            stack.callback(loop.kill)
        yield


def timed(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def meanwhile(action: Callable[[], object], probe: Callable[[], object]) -> Figures:
    """How long the action takes, and how long the probe does in that time."""
    with ThreadPoolExecutor(1) as thread:
        running, probes = thread.submit(timed, action), [timed(probe)]
        while not running.done():
            time.sleep(0.02)
            probes.append(timed(probe))
    return {"seconds": running.result(), "median": statistics.median(probes), "most": max(probes)}


def store_with(folder: Path, count: int, finished: bool) -> None:
    """Jobs of the tenant `a`, or unfinished ones of a server without keys."""
    (folder / "outputs").mkdir()
    Sqlite(folder).close()
    rows, now = [], time.time()
    for number in range(count):
        request = {**REQUEST, "num_inference_steps": 10**5, "seed": 1, "request_id": str(number)}
        output = {"seed": 1, "width": 1, "height": 1, "content_type": "image/png", "workers": []}
        output["file"] = f"{number:032x}.png"
        result = {"outputs": [output], "warnings": [], "failovers": [], "error": None}
        end = ("succeeded", json.dumps(result), now) if finished else ("queued", None, None)
        rows.append(("tenant:a" * finished, str(number), json.dumps(request), now, *end))
        if finished:
            (folder / "outputs" / str(output["file"])).write_bytes(b"1")
    with contextlib.closing(sqlite3.connect(folder / "jobs.sqlite3")) as database, database:
        database.executemany(
            "INSERT INTO jobs (tenant, id, request, created_at, status, result, ended_at, model,"
            " detached, base_url) VALUES (?, ?, ?, ?, ?, ?, ?, 'demo', 1, '')",
            rows,
        )


def delete(folder: Path) -> Figures:
    """One tenant deletes 100,000 jobs while another makes one-step pictures."""
    store_with(folder, 100_000, finished=True)
    (keys := folder / "keys.toml").write_text('tenants.a.keys = ["a"]\ntenants.b.keys = ["b"]')
    with serving("--state-dir", folder, "--keys-file", keys) as (_, client):

        def generate() -> None:
            request = REQUEST | {"num_inference_steps": 1}
            client.post("/generate", json=request, headers={"Authorization": "Bearer b"})

        usual = meanwhile(lambda: time.sleep(5), generate)
        headers = {"Authorization": "Bearer a"}
        during = meanwhile(lambda: client.delete("/jobs", headers=headers), generate)
    return {"usual": usual, "during": during}


def cancel(_: Path) -> Figures:
    """From the cancel of a 4096x4096 job until a small one is done, for at most a minute."""
    with serving("--grace", 0) as (_server, client):
        job = client.post("/jobs", json=REQUEST | {"size": 4096}).json()["id"]
        time.sleep(15)
        client.post(f"/jobs/{job}/cancel")
        with contextlib.suppress(httpx.TimeoutException):
            return {"seconds": timed(lambda: client.post("/generate", json=REQUEST, timeout=60))}
    return {"seconds": None}


def bodies(_: Path) -> Figures:
    """Bodies of 1.9 million parts, with `/live` as the probe."""
    many = dict.fromkeys(map(str, range(1_900_000)), 0)
    cases: dict[str, tuple[str, Figures]] = {
        "metadata": ("/generate", {"metadata": many}),
        "sigmas": ("/generate", {"pipeline_args": {"sigmas": [1] * len(many)}}),
        "fields": ("/v1/images/generations", many),
    }
    figures = {}
    with serving() as (_server, client):
        for name, (route, fields) in cases.items():
            post = functools.partial(client.post, route, content=json.dumps(REQUEST | fields))
            figures[name] = meanwhile(post, lambda: client.get("/live"))
    return figures


def backlog(folder: Path) -> Figures:
    """`/live` during a start with 9,500 stored jobs, and then two calls with and without them."""
    Image.new("RGB", (64, 64)).save(file := io.BytesIO(), "png")
    request = REQUEST | {"image": base64.b64encode(file.getvalue()).decode()}
    figures = {}
    for count in (8, 9500):
        (state := folder / str(count)).mkdir()
        store_with(state, count, finished=False)
        port = free_port()
        flags = "--state-dir", state, "--port", port, "--max-queue", 10**4, "--grace", 0
        with contextlib.ExitStack() as stack:
            client = stack.enter_context(
                httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=600, trust_env=False)
            )
            starter = stack.enter_context(ThreadPoolExecutor(1))
            started = starter.submit(stack.enter_context, serving(*flags))
            until(functools.partial(_answers, client))
            start = meanwhile(started.result, functools.partial(client.get, "/live"))
            calls = {
                "submit": functools.partial(client.post, "/jobs", json=request),
                "list": functools.partial(client.get, "/jobs?limit=8"),
            }
            medians = {n: statistics.median(timed(c) for _ in range(50)) for n, c in calls.items()}
            figures[str(count)] = {"live_at_most": start["most"], **medians}
    return figures


def _answers(client: httpx.Client) -> bool:
    with contextlib.suppress(httpx.TransportError):
        return client.get("/live").is_success
    return False


def neighbour(_: Path) -> Figures:
    """Seconds for a lone step: on a quiet machine, and while another program takes a core."""

    def step(client: httpx.Client) -> float:
        made = (client.post("/generate", json=REQUEST).json() for _ in range(5))
        return float(statistics.median(job["timings"]["denoise"] for job in made) / 20)

    figures = {}
    for name, variables in {
        "usual": {},
        "one_core": {"RAY_OVERRIDE_RESOURCES": '{"CPU": 1}'},
    }.items():
        with serving(env=variables) as (_server, client):
            quiet = step(client)
            with busy_loops(1):
                figures[name] = {"quiet": quiet, "busy": step(client)}
    return figures


def listening(
    server: Server, job: str, count: int, stack: contextlib.ExitStack
) -> list[socket.socket]:
    port, lines = int(server.url.rpartition(":")[2]), []
    for _ in range(count):
        lines.append(line := stack.enter_context(socket.socket()))
        line.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        line.connect(("127.0.0.1", port))
        line.sendall(f"GET /jobs/{job}/events HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
    return lines


def listeners(_: Path) -> Figures:
    """A job of 600 steps with 1 and with 500 listeners, with `/live` as the probe."""

    async def read(lines: list[socket.socket]) -> None:
        async def one(line: socket.socket) -> None:
            reader, writer = await asyncio.open_connection(sock=line)
            while b"succeeded" not in (text := await reader.readline()) and text:
                pass
            writer.close()

        await asyncio.gather(*map(one, lines))

    def run(count: int) -> Figures:
        job = client.post("/jobs", json=REQUEST | {"num_inference_steps": 600}).json()["id"]
        with contextlib.ExitStack() as stack:
            lines = listening(server, job, count, stack)
            arriving = timed(lambda: client.get("/live"))
            live = meanwhile(lambda: asyncio.run(read(lines)), lambda: client.get("/live"))
        seconds = client.get(f"/jobs/{job}").json()["timings"]["total"]
        return {"job": seconds, "live_behind_their_requests": arriving, "live": live["most"]}

    with serving() as (server, client):
        return {f"{turn}: {count}": run(count) for turn in range(2) for count in (1, 500)}


def deaf(folder: Path) -> Figures:
    """450 listeners that never read, on a job with previews, as they are 45 s after its end."""
    with (
        (folder / "log").open("w") as log,
        serving("--decoders", 1, stderr=log) as (server, client),
        contextlib.ExitStack() as stack,
    ):
        fields = {"num_inference_steps": 100, "previews": 8, "size": 160}
        job = client.post("/jobs", json=REQUEST | fields).json()["id"]
        ends = {line.getsockname() for line in listening(server, job, 450, stack)}
        until(lambda: client.get(f"/jobs/{job}").json()["status"] == "succeeded")
        time.sleep(45)
        connections = psutil.Process(server.process.pid).net_connections()
        held = sum(connection.raddr in ends for connection in connections)
    return {"open": held, "complaints": (folder / "log").read_text().count("without completing")}


def compiling(folder: Path) -> Figures:
    """Until two denoisers under steady load have kernels, for at most six minutes."""
    flags = "--denoisers", 2, "--compile", "--compile-dir", folder
    with serving(*flags) as (_server, client), ThreadPoolExecutor(4) as threads:
        began, latencies, seconds = time.monotonic(), [], None

        def keep_asking() -> None:
            while seconds is None and time.monotonic() - began < 360:
                latencies.append(timed(lambda: client.post("/generate", json=REQUEST)))

        clients = [threads.submit(keep_asking) for _ in range(4)]
        while seconds is None and not all(asking.done() for asking in clients):
            time.sleep(2)
            if all(w["compiled_calls"] for w in client.get("/status").json()["workers"]):
                seconds = time.monotonic() - began
    return {"seconds": seconds, "median_request": statistics.median(latencies)}


CASES = [delete, cancel, bodies, backlog, neighbour, listeners, deaf, compiling]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[case.__name__ for case in CASES])
    only = parser.parse_args().only
    for case in (case for case in CASES if not only or case.__name__ in only):
        with tempfile.TemporaryDirectory() as folder:
            text = json.dumps({case.__name__: case(Path(folder))})
        print(json.dumps(json.loads(text, parse_float=lambda n: round(float(n), 4))), flush=True)


if __name__ == "__main__":
    main()
