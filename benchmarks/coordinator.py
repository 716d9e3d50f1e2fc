"""How many samples a second the coordinator moves through three stages that do nothing.

The real `Coordinator`, supervisor and scheduler run, without HTTP and the store. The workers are
Ray actors, or else objects in this process, of which there can be hundreds.
"""

import argparse
import asyncio
import inspect
import itertools
import json
import statistics
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from dispatch.cluster.placement import DeviceId, Node
from dispatch.messages import Ending, Heartbeat, JobId, Submitted, WorkerId
from engine.config import Config
from engine.executors.executor import Executor, Method, T, Ts, WorkerClient
from engine.executors.ray.executor import RayExecutor
from engine.executors.ray.relay import Relay
from engine.requests.spec import Spec
from engine.runtime.coordinator import Coordinator
from engine.runtime.deployment import Deployment
from engine.runtime.execution import Execution
from engine.telemetry.timeline import Timeline
from engine.worker.protocol import Assignment, Identity, LoadSpec, Receipt
from stages import demo
from stages.checkpoint import DECODER, Checkpoint
from stages.media.rendering import Media, OutputSpec, Rendered
from stages.probe.results import Capabilities, ProbeResults
from stages.recipe import Recipe
from stages.work import Work

WORKERS_ON_A_NODE = 6
JOBS_FOR_EACH_WORKER = {"saturated": 6.0, "mostly_idle": 0.5}


class IdleWorker:
    """Answers every call of `engine.worker.worker.Worker` at once."""

    async def pid(self) -> int:
        return 0

    async def identify(self, *_: Any) -> Identity:
        return Identity("cpu", 2**40, "float32")

    async def load(self, load_spec: LoadSpec) -> dict[str, int]:
        decodes = DECODER in load_spec.stages
        self._result = Rendered((Media(b"", "image/png", 1, 1),)) if decodes else Work({}, 0)
        return {}

    async def warm_up(self, *_: Any) -> tuple[dict[str, Work], ProbeResults]:
        return {"text": Work({}, 0)}, ProbeResults(None, Capabilities())

    async def batch_size(self, _: None) -> int:
        return 1024

    async def set_threads(self, _: int) -> None:
        pass

    async def ping(self, worker: WorkerId) -> tuple[Heartbeat, None]:
        return Heartbeat(worker), None

    async def run(self, _: Assignment, source: list[Any]) -> tuple[Any, Receipt]:
        for reference in filter(inspect.isawaitable, source):
            await reference
        return self._result, Receipt(tokens=128)

    async def progress(self) -> AsyncIterator[Any]:
        yield await asyncio.Future()


class IdleActor(Relay, IdleWorker):
    pass


class DirectClient(WorkerClient):
    """Calls an `IdleWorker` on the coordinator's own event loop."""

    def __init__(self) -> None:
        self._worker = IdleWorker()

    async def call(self, method: Method[*Ts, T], *args: *Ts) -> Any:
        return await getattr(self._worker, method.__name__)(*args)

    async def request(self, method: Method[*Ts, tuple[Any, T]], *args: *Ts) -> Any:
        return await self.call(method, *args)

    def send(self, method: Method[*Ts, None], *args: *Ts) -> None:
        pass

    async def fetch(self, reference: Any) -> Any:
        return reference

    def progress(self) -> AsyncIterator[Any]:
        return self._worker.progress()


class SimulatedExecutor(Executor):
    def __init__(self, nodes: int) -> None:
        self._nodes = {str(i): Node(str(i), str(i), 8, WORKERS_ON_A_NODE) for i in range(nodes)}

    def connected(self) -> nullcontext[None]:
        return nullcontext()

    async def nodes(self) -> dict[str, Node]:
        return self._nodes

    async def spawn(self, device: DeviceId) -> WorkerClient:
        return DirectClient()

    async def end(self, *_: Any) -> None:
        pass


class CoordinatorBench:
    """A sixth of the workers encode, a sixth decode, and the rest denoise."""

    def __init__(self, workers: int, executor: Executor, policy: str) -> None:
        sixth = workers // 6
        pools = {"encoders": sixth, "denoisers": workers - 2 * sixth, "decoders": sixth}
        config = Config.model_validate({**pools, "batch_tokens": 1024, "dispatch_policy": policy})
        self._model = Deployment(config.served[0], Checkpoint.find(demo.CHECKPOINT))
        self.workers = workers
        self.coordinator = Coordinator(
            config, executor, Timeline(), Path(tempfile.gettempdir()), _crash
        )
        self._endings: dict[Execution, asyncio.Future[Ending]] = {}
        self._names = map(str, itertools.count())

    async def start(self) -> None:
        self._following = asyncio.create_task(self._follow())
        await self.coordinator.start()
        await self.coordinator.add(self._model)

    async def samples_per_second(self, samples: int, at_once: int) -> float:
        left = iter(range(samples))

        async def client() -> None:
            for _ in left:
                await self._run_one()

        began = time.perf_counter()
        await asyncio.gather(*(client() for _ in range(at_once)))
        return samples / (time.perf_counter() - began)

    async def _run_one(self) -> None:
        demand = Submitted(JobId("", next(self._names)), model="demo")
        spec = Spec(demand, {"prompt": "a cat"}, 0, OutputSpec(), Recipe())
        execution = self.coordinator.submit(spec, self._model, demand.job.name)
        ending = self._endings[execution] = asyncio.Future()
        if await ending is not Ending.SUCCEEDED:
            raise RuntimeError(f"a job did not succeed: {ending.result()}")

    async def _follow(self) -> None:
        while True:
            update = await self.coordinator.updates.get()
            if isinstance(update, Execution) and update.end and update in self._endings:
                self._endings.pop(update).set_result(update.end.ending)


def _crash(error: BaseException) -> None:
    raise SystemExit(f"the coordinator crashed: {error!r}")


async def simulated(sizes: list[int], samples: int, policy: str) -> dict[str, Any]:
    """Microseconds a sample, by load and by the number of workers, which take turns."""
    benches = [
        CoordinatorBench(n, SimulatedExecutor(-(-n // WORKERS_ON_A_NODE)), policy) for n in sizes
    ]
    for bench in benches:
        await bench.start()
    figures = {}
    for load, each in JOBS_FOR_EACH_WORKER.items():
        rounds = [
            [1e6 / await b.samples_per_second(samples, int(each * b.workers)) for b in benches]
            for _ in range(3)
        ]
        costs = [round(statistics.median(column)) for column in zip(*rounds, strict=True)]
        ratio = statistics.median(row[-1] / row[0] for row in rounds)
        figures[load] = {
            "microseconds": dict(zip(sizes, costs, strict=True)),
            "ratio": round(ratio, 2),
        }
    for bench in benches:
        await bench.coordinator.close()
    return figures


async def on_ray(executor: Executor, samples: int) -> list[int]:
    """Samples a second in each round, with six actors on this machine's cores."""
    bench = CoordinatorBench(6, executor, "max_free_slots")
    await bench.start()
    rates = [round(await bench.samples_per_second(samples, 72)) for _ in range(4)]
    await bench.coordinator.close()
    return rates[1:]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, nargs="+", default=[6, 600], help="simulated")
    parser.add_argument("--samples", type=int, default=4000, help="a round; half as many on Ray")
    options = parser.parse_args(argv)
    if min(options.workers) < 6 or options.samples < 5:
        parser.error("--workers must be at least 6, and --samples at least 5")
    figures: dict[str, Any] = {
        policy: asyncio.run(simulated(options.workers, options.samples, policy))
        for policy in ("max_free_slots", "least_work")
    }
    executor = RayExecutor(worker_class=IdleActor)
    with executor.connected():
        rates = asyncio.run(on_ray(executor, options.samples // 2))
    print(json.dumps({"simulated": figures, "samples_per_second_on_ray": rates}))


if __name__ == "__main__":
    main()
