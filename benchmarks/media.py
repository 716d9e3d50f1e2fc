"""The memory that large files and long videos take.

`files` uploads a WAV, has a job make one of the same length from it, and downloads that. `videos`
has a decoder make a video, and then one that is ten times as long. Each size gets a new server.
"""

import argparse
import json
import re
import secrets
import tempfile
import wave
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import diffusers
import httpx
import numpy as np
import torch

from benchmarks.harness import models
from benchmarks.harness.faults import until
from benchmarks.harness.server import Server, running_server
from benchmarks.harness.services import Rabbit
from launch.flags import positive

RATE = 48_000
MEGABYTES, FRAMES, SIDE = 200, 1001, 128
REQUEST = {"prompt": "a cat", "num_inference_steps": 2, "guidance_scale": 1, "seed": 0}


def files(scratch: Path, scale: float, through_a_broker: bool) -> dict[str, Any]:
    torch.manual_seed(0)
    autoencoder = models.oobleck(2, (10, 10, 12, 16), RATE, width=2)
    models.ace_step(autoencoder).save_pretrained(scratch / "sound")
    flags = ["--model", scratch / "sound", "--max-seconds", 3600]
    figures = {}
    for name, megabytes in (("small", MEGABYTES * scale / 10), ("large", MEGABYTES * scale)):
        _write_noise(source := scratch / "in.wav", int(megabytes * 1e6))
        with _servers(flags, through_a_broker) as servers, _client(servers[0]) as client:
            until(lambda: client.get("/health").is_success)
            before = [_reset_peak(server.process.pid) for server in servers]
            with source.open("rb") as file:
                upload = client.post("/uploads", content=file).raise_for_status().json()["id"]
            with client.stream("GET", _made(client, audio={"upload": upload})["url"]) as answer:
                size = sum(map(len, answer.raise_for_status().iter_bytes()))
            rises = [_peak(s.process.pid) - idle for s, idle in zip(servers, before, strict=True)]
        figures[name] = {"in_mb": megabytes, "out_mb": round(size / 1e6, 1), "rise_mb": rises}
    pairs = zip(figures["large"]["rise_mb"], figures["small"]["rise_mb"], strict=True)  # type: ignore[call-overload]
    return {**figures, "more_mb": [large - small for large, small in pairs]}


def videos(scratch: Path, scale: float) -> dict[str, Any]:
    torch.manual_seed(0)
    parts = models.small_wan().components | {"transformer_2": None}
    diffusers.WanPipeline(**parts).save_pretrained(scratch / "video")
    short = 1 + 4 * round(FRAMES * scale / 40)
    figures: dict[str, Any] = {}
    for name, frames in (("short", short), ("long", 10 * short - 9)):
        with running_server("--model", scratch / "video") as server, _client(server) as client:
            workers = client.get("/status").json()["workers"]
            [decoder] = (worker["pid"] for worker in workers if worker["stage"] == "decoder")
            idle = _reset_peak(decoder)
            output = _made(client, width=SIDE, height=SIDE, num_frames=frames, fps=25)
            figures[name] = {"frames": round(25 * output["duration"]), "idle_mb": idle}
            figures[name]["peak_mb"] = _peak(decoder)
    return figures | {"ratio": round(figures["long"]["peak_mb"] / figures["short"]["peak_mb"], 3)}


@contextmanager
def _servers(flags: Sequence[object], through_a_broker: bool) -> Iterator[list[Server]]:
    """The one that has the HTTP routes comes first."""
    with ExitStack() as stack:
        if not through_a_broker:
            yield [stack.enter_context(running_server(*flags))]
            return
        broker = "--broker", stack.enter_context(Rabbit()).url, "--queue-name", secrets.token_hex(4)
        front_end = stack.enter_context(running_server(*broker, command="frontend"))
        yield [front_end, stack.enter_context(running_server(*broker, *flags, "--no-http"))]


def _client(server: Server) -> httpx.Client:
    return httpx.Client(base_url=server.url, timeout=1800, trust_env=False)


def _made(client: httpx.Client, **fields: Any) -> Any:
    path = f"/jobs/{client.post('/jobs', json=REQUEST | fields).raise_for_status().json()['id']}"
    client.get(f"{path}/events")
    if (job := client.get(path).json())["status"] != "succeeded":
        raise RuntimeError(f"the job is {job['status']}: {job['error']}")
    return job["outputs"][0]


def _write_noise(path: Path, size: int) -> None:
    with wave.open(str(path), "wb") as file:
        file.setparams((2, 2, RATE, 0, "NONE", ""))
        file.writeframes(np.random.default_rng(0).integers(-9999, 9999, size // 2, np.int16).data)


def _reset_peak(pid: int) -> int:
    Path(f"/proc/{pid}/clear_refs").write_text("5")
    return _peak(pid)


def _peak(pid: int) -> int:
    """Give the largest resident size in MB, with shared and mapped pages."""
    kilobytes = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return round(int(kilobytes[0]) * 1024 / 1e6)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.media", description=__doc__)
    parser.add_argument("parts", nargs="+", choices=["files", "broker", "videos"])
    parser.add_argument("--scale", type=positive(float), default=1, help="of the sizes")
    options = parser.parse_args(argv)
    for part in options.parts:
        with tempfile.TemporaryDirectory() as scratch:
            setting = Path(scratch), options.scale
            figures = videos(*setting) if part == "videos" else files(*setting, part == "broker")
        print(json.dumps({part: figures}), flush=True)


if __name__ == "__main__":
    main()
