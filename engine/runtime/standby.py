"""Processes that have done their imports, left where elastic workers stopped."""

import asyncio
import contextlib
from collections.abc import Collection
from dataclasses import dataclass

from dispatch.cluster.placement import DeviceId
from engine.executors.executor import PATIENCE_SECONDS, Executor, WorkerClient, WorkerError
from engine.worker.worker import Worker
from stages.checkpoint import Checkpoint


@dataclass(eq=False)
class _Spare:
    device: DeviceId
    client: asyncio.Future[WorkerClient]
    ready: bool = False


class Standby:
    """A process belongs to its device, because Ray fixes which GPU it sees when it starts."""

    def __init__(self, executor: Executor, most: int) -> None:
        self._executor = executor
        self._most = most
        self._spares: list[_Spare] = []

    @property
    def devices(self) -> set[DeviceId]:
        return {spare.device for spare in self._spares}

    @property
    def ready(self) -> int:
        return sum(spare.ready for spare in self._spares)

    async def add(self, device: DeviceId, checkpoints: Collection[Checkpoint]) -> None:
        """Start a spare process, and end the oldest one if there are then too many."""
        if not self._most:
            return
        spare = _Spare(device, asyncio.ensure_future(self._executor.spawn(device)))
        self._spares.append(spare)
        if len(self._spares) > self._most:
            await self._executor.end([await self._spares.pop(0).client])
        with contextlib.suppress(WorkerError):
            await (await spare.client).call(Worker.prepare, checkpoints)
            spare.ready = True

    async def clear_way(self, device: DeviceId) -> None:
        """End the spares whose GPUs a worker on this device may need under another number."""
        for spare in [
            s for s in self._spares if s.device.node == device.node and s.device != device
        ]:
            if max(spare.device.span, device.span) > 1 and spare in self._spares:
                self._spares.remove(spare)
                await self._executor.end([await spare.client])

    async def take(self, device: DeviceId) -> WorkerClient:
        """Give a spare process on this device, or a new one if no spare there is alive."""
        while spare := next((spare for spare in self._spares if spare.device == device), None):
            self._spares.remove(spare)
            client = await spare.client
            with contextlib.suppress(WorkerError, TimeoutError):
                await asyncio.wait_for(client.call(Worker.pid), PATIENCE_SECONDS)
                return client
            await self._executor.end([client])
        return await self._executor.spawn(device)

    async def take_all(self) -> list[WorkerClient]:
        spares, self._spares = self._spares, []
        return [await spare.client for spare in spares]
