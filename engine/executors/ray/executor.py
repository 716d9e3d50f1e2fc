"""Ray's nodes: which there are, and getting a process on one of them."""

import asyncio
import functools
import logging
import os
import shlex
import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, TypeVar

import ray
from ray.autoscaler.sdk import request_resources
from ray.exceptions import RayError
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
from ray.util.scheduling_strategies import (
    NodeAffinitySchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)

from dispatch.cluster.placement import DeviceId, Node
from engine.errors import ExecutorLost
from engine.executors.executor import PATIENCE_SECONDS, Executor
from engine.executors.ray.actor import ActorWorker
from engine.executors.ray.cluster import joined_ray, private_ray
from engine.executors.ray.fork_server import ADDRESS, STAND_IN, fork_server
from engine.executors.ray.preload import preload
from engine.executors.ray.private import available_resources_per_node
from engine.executors.ray.relay import ActorClient
from engine.worker.inbox import Inbox
from stages.errors import one_line

log = logging.getLogger(__name__)
T = TypeVar("T")

PROCESS_BYTES = 300e6
"""What a worker takes before it has loaded any weights."""


class RayExecutor(Executor):
    """Owns the actors, and a placement group for each GPU that they use.

    Every call waits for Ray's head, so they are made in order on a thread of their own.
    """

    def __init__(
        self, address: str | None = None, worker_class: type = ActorWorker, fork: bool = False
    ) -> None:
        """Without the `address` of a cluster, it starts a private Ray, whose workers can `fork`."""
        self._address, self._fork = address, fork and not address
        self._runtime_envs: dict[str, dict[str, Any]] = {}
        """How workers are started, for each node where that is not Ray's usual way."""
        self._actor: Any = ray.remote(num_cpus=0)(worker_class)
        self._inbox = Inbox()
        self._gpus: dict[DeviceId, PlacementGroup] = {}
        self._wanted: list[dict[str, float]] = []
        self._lost = self._closed = False

    @contextmanager
    def connected(self) -> Iterator[None]:
        log.info(f"joining Ray at {self._address}" if self._address else "starting Ray")
        with ExitStack() as stack:
            # It comes first, and does its imports while Ray starts. One that is running is shared.
            forks = os.getenv(ADDRESS) if self._fork else None
            try:
                if self._fork and not forks:
                    forks = stack.enter_context(fork_server(preload))
            except OSError as error:
                log.warning("each worker will do its own imports: %s", one_line(error))
            stack.enter_context(joined_ray(self._address) if self._address else private_ray())
            if forks:
                stand_in = {"py_executable": shlex.join(STAND_IN), "env_vars": {ADDRESS: forks}}
                self._runtime_envs = {ray.get_runtime_context().get_node_id(): stand_in}
            threading.Thread(target=self._serve, name="nodes", daemon=True).start()
            try:
                yield
            finally:
                self._inbox.put(lambda: setattr(self, "_closed", True))

    def has_gpus(self) -> bool | None:
        return bool(ray.cluster_resources().get("GPU")) if self._address else None

    async def nodes(self) -> dict[str, Node]:
        return await self._ask(self._survey)

    async def spawn(self, device: DeviceId) -> ActorClient:
        return ActorClient(await self._ask(lambda: self._spawn(device)))

    async def end(self, workers: Collection[ActorClient]) -> None:
        await self._ask(lambda: [ray.kill(worker.actor) for worker in workers])

    async def reserve(self, held: Collection[DeviceId], wanted: list[dict[str, float]]) -> None:
        def reserve() -> None:
            for device in self._gpus.keys() - set(held):
                remove_placement_group(self._gpus.pop(device))
            if self._address and wanted != self._wanted:
                self._wanted = wanted
                request_resources(bundles=wanted)  # This replaces the last request.

        await self._ask(reserve)

    def _serve(self) -> None:
        while not self._closed:
            self._inbox.get()()

    async def _ask(self, function: Callable[[], T]) -> T:
        if not self._lost:
            answer = asyncio.wrap_future(self._inbox.call(function))
            # Second by second, so that the time does not count while this machine is suspended.
            for _ in range(PATIENCE_SECONDS):
                await asyncio.wait([answer], timeout=1)
                if answer.done():
                    if isinstance(error := answer.exception(), RayError):
                        raise ExecutorLost(f"Ray failed: {one_line(error)}") from error
                    return answer.result()
            self._lost = True
        raise ExecutorLost(f"Ray's head has not answered for {PATIENCE_SECONDS} s")

    def _survey(self) -> dict[str, Node]:
        nodes = {node["NodeID"]: _describe(node) for node in ray.nodes() if node["Alive"]}
        if ray.get_runtime_context().get_node_id() not in nodes:
            raise ExecutorLost("Ray has stopped on the server's own node")
        if not any(node.gpus for node in nodes.values()):
            return nodes
        available = available_resources_per_node()
        ours = Counter(device.node for device in self._gpus for _ in range(device.span))
        free = {key: int(available.get(key, {}).get("GPU", 0)) + ours[key] for key in nodes}
        return {key: replace(node, gpus=min(node.gpus, free[key])) for key, node in nodes.items()}

    def _spawn(self, device: DeviceId) -> Any:
        options = functools.partial(
            self._actor.options, runtime_env=self._runtime_envs.get(device.node)
        )
        if device.gpu is None:
            node = NodeAffinitySchedulingStrategy(device.node, soft=False)
            return options(scheduling_strategy=node).remote()
        if device not in self._gpus:
            # A bundle for each GPU. Given bare fractions, Ray would choose who shares with whom.
            selector = {"ray.io/node-id": device.node}
            self._gpus[device] = placement_group(
                [{"GPU": device.span}], bundle_label_selector=[selector]
            )
        bundle = PlacementGroupSchedulingStrategy(self._gpus[device], 0)
        share = device.span if device.span > 1 else 0.001
        return options(num_gpus=share, scheduling_strategy=bundle).remote()


def _describe(node: dict[str, Any]) -> Node:
    resources = dict(node["Resources"])
    memory = resources.pop("memory", 0) + resources.pop("object_store_memory", 0)
    return Node(
        id=node["NodeID"],
        address=node["NodeManagerAddress"],
        cores=resources.get("CPU", 0),
        room=int(memory // PROCESS_BYTES),
        gpus=int(resources.get("GPU", 0)),
        resources={key: amount for key, amount in resources.items() if "_group_" not in key},
    )
