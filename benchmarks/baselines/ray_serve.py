"""Ray Serve with a replica of the whole pipeline on each core, behind OpenAI's image route.

It serves `/single` and `/batch`, the second through `serve.batch`, each as `/eager` or `/compiled`.
Those merge a request's LoRA into the weights. `/adapters` chooses it with `set_adapters` instead.
"""

import asyncio
import base64
import os
import signal
import subprocess
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from benchmarks.harness.server import Server, announced, free_port, running
from benchmarks.harness.workloads import Request
from engine.executors.ray.cluster import private_ray
from engine.service import SIGNAL_SECONDS

MAX_BATCH = 8

KEEP_FREED_MEMORY = {
    "MALLOC_MMAP_THRESHOLD_": str(32 * 2**20),
    "MALLOC_TRIM_THRESHOLD_": str(128 * 2**20),
    "MALLOC_TOP_PAD_": str(64 * 2**20),
}
"""As Triptych's workers do."""
QUIET = {"TQDM_DISABLE": "1", "TRANSFORMERS_VERBOSITY": "error", "DIFFUSERS_VERBOSITY": "error"}


@contextmanager
def running_ray_serve(folder: str, replicas: int, loras: Path | None = None) -> Iterator[Server]:
    command = [sys.executable, "-m", __name__, folder, str(replicas), str(loras or "")]
    with running(command, {**KEEP_FREED_MEMORY, **QUIET}, stdout=subprocess.PIPE) as process:
        yield announced(process, r"Ray Serve is at (http://\S+)")


def _application(folder: str, replicas: int, batched: bool, loras: str) -> Any:
    from ray import serve

    class Replica:
        def __init__(self) -> None:
            import torch

            from benchmarks.baselines import stock

            self._thread = ThreadPoolExecutor(1, initializer=torch.set_num_threads, initargs=(1,))
            self._pipelines = {
                mode: stock.load(folder, tuned=True, compiled=mode == "compiled")
                for mode in ("eager", "compiled")
            }
            self._wear: dict[str, Callable[[Any], None]] = {}
            if loras:
                for mode, pipeline in self._pipelines.items():
                    self._wear[mode] = stock.MergedLoras(pipeline, Path(loras)).wear
                adapted = self._pipelines["adapters"] = stock.load(folder, tuned=True)
                for file in Path(loras).iterdir():
                    adapted.load_lora_weights(loras, f"lora{file.stem}", weight_name=file.name)
                self._wear["adapters"] = lambda name: adapted.set_adapters(f"lora{name}")
            self._warm: set[str] = set()

        async def __call__(self, http: Any) -> dict[str, Any]:
            asked = http.url.path.split("/")[2], await http.json()
            files = await self._together(asked) if batched else (await self._run([asked]))[0]
            return {"data": [{"b64_json": file} for file in files]}

        @serve.batch(max_batch_size=MAX_BATCH, batch_wait_timeout_s=0.02)
        async def _together(self, asked: list[tuple[str, Request]]) -> list[list[str]]:
            files: list[list[str]] = await self._run(asked)
            return files

        async def _run(self, asked: list[tuple[str, Request]]) -> list[list[str]]:
            return await asyncio.wrap_future(self._thread.submit(self._generate, asked))

        def _generate(self, asked: list[tuple[str, Request]]) -> list[list[str]]:
            from benchmarks.baselines import stock

            alike, files = defaultdict(list), {}
            for place, (mode, request) in enumerate(asked):
                steps = request["num_inference_steps"]
                alike[mode, request["size"], steps, request.get("lora")].append(place)
            for (mode, size, _, lora), places in alike.items():
                if loras:
                    self._wear[mode](lora)
                if batched and mode == "compiled" and size not in self._warm:
                    # A batch size that is first met on the clock would be compiled on the clock.
                    self._warm.add(size)
                    for count in (MAX_BATCH, 1, 2):
                        request = {**asked[places[0]][1], "n": count, "num_inference_steps": 1}
                        stock.generate(self._pipelines[mode], [request])
                made = stock.generate(self._pipelines[mode], [asked[p][1] for p in places])
                for place, images in zip(places, made, strict=True):
                    files[place] = [base64.b64encode(stock.as_png(i)).decode() for i in images]
            return [files[place] for place in range(len(asked))]

    deployment: Any = serve.deployment(
        num_replicas=replicas,
        # Without batches, one runs and the next waits behind it.
        max_ongoing_requests=MAX_BATCH if batched else 2,
        # The two applications share the cores, as only one is used at a time.
        ray_actor_options={"num_cpus": 0},
        # A replica is not to be replaced for having been frozen or compiling.
        health_check_period_s=3600,
        health_check_timeout_s=3600,
        logging_config={"enable_access_log": False, "log_level": "ERROR"},
    )
    return deployment(Replica).bind()


def main() -> None:
    from ray import serve

    folder, replicas, port, stop = sys.argv[1], int(sys.argv[2]), free_port(), threading.Event()
    with private_ray():
        signal.signal(signal.SIGTERM, lambda *_: stop.set())
        quiet = {"enable_access_log": False, "log_level": "ERROR"}
        serve.start(http_options={"host": "127.0.0.1", "port": port}, logging_config=quiet)
        for name in ("single", "batch"):
            application = _application(folder, replicas, name == "batch", sys.argv[3])
            serve.run(application, name=name, route_prefix=f"/{name}")
        print(f"Ray Serve is at http://127.0.0.1:{port}", flush=True)
        # Nobody reads the pipe from here on.
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        while not stop.wait(SIGNAL_SECONDS):
            pass


if __name__ == "__main__":
    main()
