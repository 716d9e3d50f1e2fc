"""Workers as threads of this process, with one CUDA context, one allocator, and no Ray.

Torch keeps its random generators and its default dtype for the whole process. So the workers take
turns: only one computes at a time, with all the cores, and a turn lasts one pass or one load.
"""

import asyncio
import gc
import math
import os
import threading
from collections.abc import AsyncIterator, Collection, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import psutil
import torch

from dispatch.cluster.placement import DeviceId, Node
from dispatch.cluster.sizing import MAX_WORKERS
from dispatch.messages import Heartbeat, Report, WorkerId
from engine.errors import ExecutorLost
from engine.executors.executor import (
    PATIENCE_SECONDS,
    Executor,
    Method,
    T,
    Ts,
    WorkerClient,
    WorkerRaised,
)
from engine.worker.protocol import DevicePoisoned, WorkerStats
from engine.worker.worker import Worker
from stages.runtime.process import has_gpu
from stages.runtime.randomness import Randomness


class LocalExecutor(Executor):
    """Has one node, with the first GPU that torch can see."""

    @contextmanager
    def connected(self) -> Iterator[None]:
        gpus = int(torch.accelerator.is_available() or has_gpu())
        self._cores = min(torch.get_num_threads(), len(os.sched_getaffinity(0)))
        resources = {"CPU": self._cores, "memory": psutil.virtual_memory().total}
        resources |= {"GPU": 1} if gpus else {}
        self._node = Node("local", "127.0.0.1", self._cores, 3 * MAX_WORKERS, gpus, resources)
        yield

    async def nodes(self) -> dict[str, Node]:
        return {self._node.id: self._node}

    async def spawn(self, device: DeviceId) -> WorkerClient:
        return ThreadClient(ThreadWorker(self._cores))

    async def end(self, workers: Collection["ThreadClient"]) -> None:
        """A thread cannot be killed. One that is inside an operation ends when that returns."""
        if ending := [asyncio.wrap_future(worker.end()) for worker in workers]:
            await asyncio.wait(ending, timeout=PATIENCE_SECONDS)


class Turn:
    """One worker's use of the lock that all workers of the process share."""

    _computing, _next = threading.Lock(), threading.Lock()

    def __init__(self) -> None:
        self.waiting = False

    def __enter__(self) -> None:
        self.waiting = True
        # With one lock alone, a denoiser would take it straight back after every step.
        with self._next:
            self._computing.acquire()
        self.waiting = False

    def __exit__(self, *_: object) -> None:
        try:
            Randomness.give_back()  # The program around the engine may draw next.
        finally:
            self._computing.release()


class ThreadWorker(Worker):
    """A worker that shares its process, and so cannot count on being killed."""

    _turn: Turn

    def __init__(self, cores: int) -> None:
        super().__init__(Turn())
        self._cores = cores

    async def ping(self, worker: WorkerId) -> tuple[Heartbeat, WorkerStats | None]:
        """Waiting for a turn is no stall."""
        heartbeat, stats = await super().ping(worker)
        return replace(heartbeat, busy=heartbeat.busy and not self._turn.waiting), stats

    async def set_threads(self, count: int) -> None:
        await super().set_threads(self._cores)

    async def abort(self, attempt: int, patience: float) -> bool:
        """A replacement would have to wait for the same operation, so it is never asked for."""
        return await super().abort(attempt, math.inf)

    async def stop(self) -> None:
        async with self._importing:
            if thread := vars(self).get("_thread"):
                await asyncio.wrap_future(thread.stop())


class ThreadClient(WorkerClient):
    """Runs a worker's event loop on a thread of its own."""

    def __init__(self, worker: ThreadWorker) -> None:
        self._worker = worker
        self._loop, self._ending = asyncio.new_event_loop(), asyncio.Event()
        self._ended: Future[None] = Future()
        self._ended.set_running_or_notify_cancel()
        threading.Thread(target=self._serve, name="worker", daemon=True).start()

    async def call(self, method: Method[*Ts, T], *args: *Ts) -> T:
        result: T = await self._result(self._bound(method)(*args))
        return result

    def send(self, method: Method[*Ts, None], *args: *Ts) -> None:
        asyncio.run_coroutine_threadsafe(self._bound(method)(*args), self._loop)

    async def request(self, method: Method[*Ts, tuple[Any, T]], *args: *Ts) -> tuple[Any, T]:
        payload, header = await self.call(method, *args)
        return _Reference(payload), header

    async def fetch(self, reference: Any) -> Any:
        return await reference

    async def progress(self) -> AsyncIterator[list[Report]]:
        stream = self._worker.progress()

        async def following() -> list[Report] | None:
            return await anext(stream, None)

        while reports := await self._result(following()):
            yield reports

    def end(self) -> Future[None]:
        with suppress(RuntimeError):  # Its loop has closed already.
            self._loop.call_soon_threadsafe(self._ending.set)
        return self._ended

    def _bound(self, method: Method[*Ts, T]) -> Any:
        return getattr(self._worker, method.__name__)

    async def _result(self, call: Any) -> Any:
        try:
            if self._ending.is_set():
                call.close()
                raise RuntimeError("it has been ended")
            running = asyncio.run_coroutine_threadsafe(call, self._loop)
            # As on Ray, a caller that stops waiting does not cancel the call.
            return await asyncio.shield(asyncio.wrap_future(running))
        except DevicePoisoned as error:
            raise ExecutorLost(f"this process can no longer use its device: {error}") from None
        except Exception as error:
            raise WorkerRaised(error) from None

    def _serve(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._ending.wait())
            runner.run(self._worker.stop())
        del self._worker
        gc.collect()
        self._ended.set_result(None)


class _Reference:
    """A payload that any event loop can await."""

    def __init__(self, payload: Any) -> None:
        self._payload = payload

    def __await__(self) -> Any:
        yield from ()
        return self._payload
