"""Processes that have done their imports, left where elastic workers stopped."""

import asyncio
import contextlib
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from ray.exceptions import RayError

from dispatch.cluster.placement import DeviceId
from engine.executors.ray.executor import PATIENCE_SECONDS, Nodes
from stages.checkpoint import Checkpoint


@dataclass(eq=False)
class _Spare:
    device: DeviceId
    actor: asyncio.Future[Any]
    ready: bool = False


class Standby:
    """A process belongs to its seat, because Ray fixes which GPU it sees when it starts."""

    def __init__(self, nodes: Nodes, most: int) -> None:
        self._nodes = nodes
        self._most = most
        self._spares: list[_Spare] = []

    @property
    def devices(self) -> set[DeviceId]:
        return {spare.device for spare in self._spares}

    @property
    def ready(self) -> int:
        return sum(spare.ready for spare in self._spares)

    async def add(self, device: DeviceId, checkpoints: Collection[Checkpoint]) -> None:
        """The oldest makes way if there are too many."""
        if not self._most:
            return
        spare = _Spare(device, asyncio.ensure_future(self._nodes.spawn(device)))
        self._spares.append(spare)
        if len(self._spares) > self._most:
            await self._nodes.end([await self._spares.pop(0).actor])
        with contextlib.suppress(RayError):
            await (await spare.actor).prepare.remote(checkpoints)
            spare.ready = True

    async def take(self, device: DeviceId) -> Any:
        """A process on this seat, which is a new one if no spare there is alive."""
        while spare := next((spare for spare in self._spares if spare.device == device), None):
            self._spares.remove(spare)
            actor = await spare.actor
            with contextlib.suppress(RayError, TimeoutError):
                await asyncio.wait_for(actor.pid.remote(), PATIENCE_SECONDS)
                return actor
            await self._nodes.end([actor])
        return await self._nodes.spawn(device)

    async def close(self) -> None:
        spares, self._spares = self._spares, []
        await self._nodes.end([await spare.actor for spare in spares])
