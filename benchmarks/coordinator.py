"""How many samples a second the coordinator moves through three stages that do nothing.

The real `Coordinator`, fleet and scheduler run, without HTTP and the store. The workers are Ray
actors, or else objects in this process, of which there can be hundreds.
"""

import argparse
import asyncio
import inspect
import itertools
import json
import statistics
import time
from collections.abc import AsyncIterator, Callable
from types import SimpleNamespace
from typing import Any

import ray

from dispatch.admission.admission import Admission
from dispatch.cluster.placement import DeviceId, Node
from dispatch.messages import Heartbeat, JobId, Submitted, WorkerId
from engine.config import Config
from engine.executors.ray.cluster import private_ray
from engine.executors.ray.executor import Nodes
from engine.job_service.live_job import LiveJob
from engine.jobs import Status
from engine.requests.spec import Spec
from engine.runtime.coordinator import Coordinator
from engine.runtime.deployment import Deployment
from engine.store import Entry
from engine.worker.protocol import Assignment, Header, Identity, LoadSpec
from stages import demo
from stages.checkpoint import DECODER, Checkpoint
from stages.media.rendering import Media, OutputSpec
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
        self._result = Media(b"", "image/png", 1, 1) if decodes else Work({}, 0)
        return {}

    async def warm_up(self, *_: Any) -> tuple[dict[str, Work], ProbeResults]:
        return {"text": Work({}, 0)}, ProbeResults(None, Capabilities())

    async def limit_batches(self, tokens: int) -> int:
        return tokens

    async def set_threads(self, _: int) -> None:
        pass

    async def probe(self, worker: WorkerId) -> tuple[Heartbeat, None]:
        return Heartbeat(worker), None

    @ray.method(num_returns=2)
    async def run(self, _: Assignment, source: list[Any]) -> tuple[Any, Header]:
        for reference in source:
            if isinstance(reference, ray.ObjectRef):
                await reference
        return self._result, Header(tokens=128)

    async def progress(self) -> AsyncIterator[Any]:
        yield await asyncio.Future()


class SimulatedNodes(Nodes):
    def __init__(self, count: int) -> None:
        self._nodes = {str(i): Node(str(i), str(i), 8, WORKERS_ON_A_NODE) for i in range(count)}

    async def survey(self) -> dict[str, Node]:
        return self._nodes

    async def spawn(self, device: DeviceId) -> Any:
        methods = inspect.getmembers(IdleWorker(), inspect.ismethod)
        return SimpleNamespace(**{name: SimpleNamespace(remote=_as_ray(m)) for name, m in methods})

    async def end(self, *_: Any) -> None:
        pass

    async def keep_gpus(self, *_: Any) -> None:
        pass

    def close(self) -> None:
        pass


def _as_ray(method: Any) -> Callable[..., Any]:
    def two_results(*args: Any) -> list[asyncio.Future[Any]]:
        parts: list[asyncio.Future[Any]] = [asyncio.Future(), asyncio.Future()]

        def share_out(call: asyncio.Task[Any]) -> None:
            for part, value in zip(parts, call.result(), strict=True):
                if not part.cancelled():
                    part.set_result(value)

        asyncio.ensure_future(method(*args)).add_done_callback(share_out)
        return parts

    if inspect.isasyncgenfunction(method):
        return lambda *args: method(*args)
    if method.__name__ == "run":
        return two_results
    return lambda *args: asyncio.ensure_future(method(*args))


class CoordinatorBench:
    """A sixth of the workers encode, a sixth decode, and the rest denoise."""

    def __init__(self, workers: int, nodes: Nodes, policy: str) -> None:
        sixth = workers // 6
        pools = {"encoders": sixth, "denoisers": workers - 2 * sixth, "decoders": sixth}
        config = Config.model_validate({**pools, "batch_tokens": 1024, "dispatch_policy": policy})
        self._model = Deployment(config.served[0], Checkpoint.find(demo.CHECKPOINT))
        self.workers = workers
        self.coordinator = Coordinator(config, lambda *_: None, _crash, None, nodes)
        self._admission = Admission(10**9, 10**9, config.order)
        self._names = map(str, itertools.count())

    async def start(self) -> None:
        await self.coordinator.start()
        self.coordinator.add(self._model)
        await self.coordinator.fleet.open(self._model)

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
        self._admission.admit(demand, None, time.monotonic())
        job = LiveJob(Entry(demand.job, "demo", {"seed": 0}, False, "", 0), self._admission)
        spec = Spec(demand, {"prompt": "a cat"}, 0, OutputSpec(), Recipe())
        self.coordinator.submit(job, spec)
        await job.ended.wait()
        self._admission.release(job.id)
        if not job.outcome or job.outcome.status is not Status.SUCCEEDED:
            raise RuntimeError(f"a job did not succeed: {job.outcome}")


def _crash(error: BaseException) -> None:
    raise SystemExit(f"the coordinator crashed: {error!r}")


async def simulated(sizes: list[int], samples: int, policy: str) -> dict[str, Any]:
    """Microseconds a sample, by load and by the number of workers, which take turns."""
    benches = [
        CoordinatorBench(n, SimulatedNodes(-(-n // WORKERS_ON_A_NODE)), policy) for n in sizes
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


async def on_ray(samples: int) -> list[int]:
    """Samples a second in each round, with six actors on this machine's cores."""
    bench = CoordinatorBench(6, Nodes(IdleWorker), "max_free_slots")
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
    with private_ray():
        rates = asyncio.run(on_ray(options.samples // 2))
    print(json.dumps({"simulated": figures, "samples_per_second_on_ray": rates}))


if __name__ == "__main__":
    main()
