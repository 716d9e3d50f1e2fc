"""Ray's nodes: which there are, and getting a process on one of them."""

import asyncio
import threading
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any, TypeVar

import ray
from ray._private.state import available_resources_per_node
from ray.autoscaler.sdk import request_resources
from ray.exceptions import RayError
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
from ray.util.scheduling_strategies import (
    NodeAffinitySchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)

from dispatch.cluster.placement import DeviceId, Node
from engine.errors import ExecutorLost
from engine.worker.inbox import Inbox
from engine.worker.worker import Worker
from stages.errors import one_line

T = TypeVar("T")

PATIENCE_SECONDS = 20
"""Ray counts as dead once its head has not answered for this long."""
PROCESS_BYTES = 300e6
"""What a worker takes before it has loaded any weights."""


class Nodes:
    """Every call here waits for Ray's head, so they are made in order on a thread of their own."""

    def __init__(self, worker_class: type = Worker) -> None:
        self._actor: Any = ray.remote(num_cpus=0)(worker_class)
        self._inbox = Inbox()
        self._gpus: dict[DeviceId, PlacementGroup] = {}
        self._demanded: list[dict[str, float]] = []
        self._lost = self._closed = False
        threading.Thread(target=self._serve, name="nodes", daemon=True).start()

    async def survey(self) -> dict[str, Node]:
        return await self._ask(self._survey)

    async def spawn(self, device: DeviceId) -> Any:
        return await self._ask(lambda: self._spawn(device))

    async def end(self, actors: Collection[Any]) -> None:
        await self._ask(lambda: [ray.kill(actor) for actor in actors])

    async def keep_gpus(self, taken: Collection[DeviceId]) -> None:
        """Give back every other."""
        await self._ask(lambda: self._give_back(self._gpus.keys() - set(taken)))

    async def demand(self, bundles: list[dict[str, float]]) -> None:
        """Ask Ray's autoscaler for a cluster that holds these. It replaces the last request."""
        if bundles != self._demanded:
            self._demanded = bundles
            await self._ask(lambda: request_resources(bundles=bundles))

    def close(self) -> None:
        self._inbox.put(lambda: setattr(self, "_closed", True))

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
        available, ours = available_resources_per_node(), Counter(s.node for s in self._gpus)
        free = {key: int(available.get(key, {}).get("GPU", 0)) + ours[key] for key in nodes}
        return {key: replace(node, gpus=min(node.gpus, free[key])) for key, node in nodes.items()}

    def _spawn(self, device: DeviceId) -> Any:
        if device.gpu is None:
            node = NodeAffinitySchedulingStrategy(device.node, soft=False)
            return self._actor.options(scheduling_strategy=node).remote()
        if device not in self._gpus:
            # A bundle for each GPU. Given bare fractions, Ray would choose who shares with whom.
            selector = {"ray.io/node-id": device.node}
            self._gpus[device] = placement_group([{"GPU": 1}], bundle_label_selector=[selector])
        bundle = PlacementGroupSchedulingStrategy(self._gpus[device], 0)
        return self._actor.options(num_gpus=0.001, scheduling_strategy=bundle).remote()

    def _give_back(self, devices: Collection[DeviceId]) -> None:
        for device in devices:
            remove_placement_group(self._gpus.pop(device))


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
