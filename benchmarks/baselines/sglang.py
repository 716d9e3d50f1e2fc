"""SGLang's diffusion server, from an environment of its own, on one thread.

On a CPU it refuses `--dp-size`, so a replica for each core is a server for each. Its batching is
left off, because release 1.0.1 crashes with it on the diffusers backend.
"""

import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import httpx

from benchmarks.baselines.ray_serve import KEEP_FREED_MEMORY
from benchmarks.harness.faults import until
from benchmarks.harness.server import Server, free_port, running
from benchmarks.harness.workloads import Request


def extra_fields(request: Request) -> Request:
    """Its diffusers backend would ignore the length of the text, and so encode 512 tokens."""
    passed = {key: request[key] for key in request.keys() & {"max_sequence_length"}}
    return {"generator_device": "cpu", "diffusers_kwargs": passed}


@contextmanager
def running_sglang(program: Path, folder: str, compiled: bool) -> Iterator[Server]:
    """Raises a `RuntimeError` with its last words if it does not start."""
    port, master, scheduler = free_port(), free_port(), free_port()
    flags = (
        "serve --model-type diffusion --backend diffusers --dit-precision fp32 --vae-precision fp32"
        f" --host 127.0.0.1 --port {port} --master-port {master} --scheduler-port {scheduler}"
        " --warmup-mode off --sleep-on-idle --log-level warning"
    ).split()
    flags += ["--model-path", folder, *["--enable-torch-compile"] * compiled]
    environment = {
        **KEEP_FREED_MEMORY,
        "PATH": f"{program.parent}{os.pathsep}{os.environ['PATH']}",
        "OMP_NUM_THREADS": "1",
        "HF_HUB_OFFLINE": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "TQDM_DISABLE": "1",
    }
    url = f"http://127.0.0.1:{port}"

    def answers() -> bool:
        try:
            return httpx.get(f"{url}/health", trust_env=False).is_success
        except httpx.TransportError:
            return False

    with (
        tempfile.TemporaryDirectory() as home,
        (Path(home) / "log").open("w") as log,
        running(
            [str(program), *flags], environment, stdout=log, stderr=subprocess.STDOUT, cwd=home
        ) as process,
    ):
        until(lambda: process.poll() is not None or answers(), 600)
        if process.poll() is not None:
            raise RuntimeError(Path(log.name).read_text().strip().rpartition("\n")[2])
        yield Server(url, process, "")
