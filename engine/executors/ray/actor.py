"""A worker as a Ray actor, and the client that calls it."""

import gc
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import ray
from ray import exceptions

from dispatch.messages import Cause, Stepped
from engine.executors.executor import (
    Method,
    PayloadLost,
    T,
    Ts,
    WorkerClient,
    WorkerError,
    WorkerRaised,
)
from engine.worker.protocol import Identity, LoadSpec
from engine.worker.worker import Worker
from stages.runtime.process import die_with_parent


class ActorWorker(Worker):
    """A worker with a process of its own, in which the collector can leave the model alone."""

    def __init__(self) -> None:
        die_with_parent()
        gc.disable()  # Imports make many objects that stay, and hardly any garbage.
        super().__init__()

    async def identify(self, device_name: str) -> Identity:
        """Torch sees only the GPU that Ray gave to this process, and calls it number 0."""
        identity = await super().identify(device_name)
        if identity.device == "cpu" or not (gpus := ray.get_gpu_ids()):
            return identity
        return replace(identity, device=f"{identity.device.partition(':')[0]}:{gpus[0]}")

    async def load(self, load_spec: LoadSpec) -> dict[str, int]:
        is_new, weights = load_spec.id not in self._thread.runners, await super().load(load_spec)
        if is_new:
            gc.freeze()
            gc.enable()
        return weights

    async def forget(self, model: str) -> None:
        gc.unfreeze()
        await super().forget(model)
        gc.freeze()


class ActorClient(WorkerClient):
    def __init__(self, actor: Any) -> None:
        self.actor = actor

    async def call(self, method: Method[*Ts, T], *args: *Ts) -> T:
        result: T = await self.fetch(getattr(self.actor, method.__name__).remote(*args))
        return result

    def send(self, method: Method[*Ts, None], *args: *Ts) -> None:
        getattr(self.actor, method.__name__).remote(*args)

    async def request(self, method: Method[*Ts, tuple[Any, T]], *args: *Ts) -> tuple[Any, T]:
        """A Ray object dies with its owner, and a returned one is owned by the caller."""
        payload, header = getattr(self.actor, method.__name__).options(num_returns=2).remote(*args)
        return payload, await self.fetch(header)

    async def fetch(self, reference: Any) -> Any:
        with _as_worker_error():
            return await reference

    async def progress(self) -> AsyncIterator[list[Stepped]]:
        with _as_worker_error():
            async for reports in self.actor.progress.remote():
                yield await reports


@contextmanager
def _as_worker_error() -> Iterator[None]:
    try:
        yield
    except exceptions.RayTaskError as error:
        raise WorkerRaised(error.cause) from None
    except exceptions.ActorUnavailableError:
        raise WorkerError(Cause.SILENT, "its connection broke") from None
    except exceptions.OutOfMemoryError:
        raise WorkerError(Cause.OUT_OF_MEMORY) from None
    except exceptions.RayError as error:
        # Ray says why in its last line.
        why = str(error).strip().rpartition("\n")[2]
        if "connection error code" in why:
            why = "it crashed, or was killed by a person or for lack of memory"
        kind = PayloadLost if isinstance(error, exceptions.ObjectLostError) else WorkerError
        raise kind(Cause.DIED, why[:300]) from None
