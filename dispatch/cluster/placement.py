"""Which node and device each worker gets."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from dispatch.messages import Cause, PoolId, Stage, WorkerId, WorkerLost

FIRST_BACKOFF_SECONDS = 15.0
LONGEST_BACKOFF_SECONDS = 240.0
SHARE_FOR_SEVERAL = 0.75
"""The share of a device's memory that several models' weights may fill.

Activations need the rest.
"""
CONTEXT_BYTES = 0.75e9
"""The GPU memory that a process needs for CUDA and its libraries. `benchmarks.gpu` measures it."""
HEADROOM = 1.2
"""An allocator needs more than the tensors that it holds."""
FOREIGN_SECONDS = 60.0
"""How long we assume that another program keeps its memory on a GPU where we have no worker."""
_USUAL_ADVICE = "use fewer workers, more GPUs or a smaller dtype"


@dataclass(frozen=True)
class Node:
    id: str
    address: str
    cores: float
    """A node without cores, like a head with `--num-cpus 0`, gets only workers tied to it."""
    room: int
    """How many processes its memory allows."""
    gpus: int = 0
    """How many of its GPUs no other program has reserved."""
    resources: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Needs:
    """What each worker of a pool takes of its node."""

    gpu: bool = False
    resources: Mapping[str, float] = field(default_factory=dict)
    weight_bytes: float = 0
    working_bytes: float = 0
    """The memory for a worker's context, adapters and activations.

    It is counted in full for each worker on a GPU, because all may be at their peak together.
    """
    span: int = 1
    """How many GPUs it has. It shares none of several, and the bytes are those on its fullest."""


class DeviceId(NamedTuple):
    node: str
    gpu: int | None
    """This number only tells this server's GPUs on the node apart. Ray picks the physical ones."""
    span: int = 1
    """How many GPUs the number stands for."""


_ByNode = Mapping[str, list[WorkerId]]
"""The workers on each node, by the node's id."""
_Pools = Collection[PoolId]
_Workers = Collection[WorkerId]


def placement_order(pool: PoolId) -> int:
    """Sort pools so that the stage whose weights are usually largest chooses its devices first."""
    return [Stage.DENOISER, Stage.ENCODER, Stage.DECODER].index(pool.stage)


class Placement:
    """Owns the nodes, the known size of their devices, and the device that each worker has.

    A worker takes the device where it is least crowded. Two workers crowd each other equally, so
    each move lowers the total crowding, and workers cannot keep moving for ever. This runs on the
    engine's event loop and has no lock.
    """

    def __init__(self, needs: Mapping[PoolId, Needs], budget: float | None = None) -> None:
        """`budget` is the most bytes of weights on one device."""
        self.needs = dict(needs)
        self.nodes: dict[str, Node] = {}
        self.memory: dict[tuple[str, bool], float] = {}
        """The bytes of a device, by node and whether it is a GPU. Only a worker there can tell."""
        self.foreign: dict[DeviceId, tuple[float, float]] = {}
        """The bytes that other programs hold on a GPU, and when that was seen."""
        self.devices: dict[WorkerId, DeviceId] = {}
        self.leaving: set[WorkerId] = set()
        """Workers that are being drained.

        Their memory may be promised to another worker, which cannot use it until they have gone.
        """
        self.node_errors: dict[str, str] = {}
        """For each node, why the last worker that tried to start there failed."""
        self._budget = budget
        self._backoffs: dict[tuple[str, PoolId], tuple[float, float]] = {}
        """For each node and pool, when the back-off ends and how many seconds it lasts."""

    def set_nodes(self, nodes: Mapping[str, Node]) -> None:
        self.nodes = dict(nodes)
        self.node_errors = {node: why for node, why in self.node_errors.items() if node in nodes}

    def set_needs(self, pool: PoolId, needs: Needs) -> None:
        self.needs[pool] = needs

    def forget_pool(self, pool: PoolId) -> None:
        self.needs.pop(pool, None)

    def note_memory(self, device: DeviceId, size: float) -> None:
        self.memory[device.node, device.gpu is not None] = size

    def offers_gpu(self, resources: Collection[str]) -> bool:
        """Say whether any node that takes a worker with these resources has a GPU."""
        usable = (node for node in self.nodes.values() if node.cores or resources)
        return any(node.resources.keys() >= {"GPU", *resources} for node in usable)

    def take(self, worker: WorkerId, now: float, rivals: _Pools = ()) -> DeviceId | None:
        """Give a worker the best device, in place of any that it had, and return that device.

        A GPU that a pool in `rivals` uses is ruled out. A node under back-off is the last resort.
        """
        before = self.devices.pop(worker, None)
        neighbours = self._by_node()

        def drawbacks(device: DeviceId) -> tuple[object, ...]:
            avoided_until = max(self._backoffs.get((device.node, worker.pool), (now,))[0], now)
            crowding = self._crowding(worker, device, neighbours)
            return avoided_until, crowding, device != before, -self.nodes[device.node].cores

        vacancies = self._vacancies(worker.pool, neighbours, rivals)
        if device := min(vacancies, key=drawbacks, default=None):
            self.devices[worker] = device
        return device

    def vacate(self, worker: WorkerId) -> None:
        self.devices.pop(worker, None)
        self.leaving.discard(worker)

    def make_room(
        self, worker: WorkerId, candidates: Sequence[WorkerId], rivals: _Pools = ()
    ) -> tuple[DeviceId, list[WorkerId]] | None:
        """Find a device for the worker, and the candidates that must leave it first.

        It picks as few candidates as possible, and prefers those that are early in the list.
        """
        neighbours, gone = self._by_node(), defaultdict[str, list[WorkerId]](list)

        def vacancies(node: str, absent: _Workers) -> list[DeviceId]:
            staying = [other for other in neighbours[node] if other not in absent]
            return list(self._vacancies(worker.pool, {node: staying}, rivals))

        for candidate in candidates:
            absent = gone[node := self.devices[candidate].node]
            absent.append(candidate)
            if vacancies(node, absent):
                for other in reversed(absent[:-1]):
                    if vacancies(node, set(absent) - {other}):
                        absent.remove(other)
                return vacancies(node, absent)[0], absent
        return None

    def better_device(self, now: float) -> tuple[PoolId, DeviceId] | None:
        """Find a pool and a device where a new worker would be less crowded than a present one."""
        neighbours = self._by_node()
        for pool in sorted(self.needs, key=lambda pool: pool.stage is not Stage.DENOISER):
            workers = [worker for worker in self.devices if worker.pool == pool]
            if not workers:
                continue
            worst = self.most_crowded(workers)
            least, best = self._crowding(worst, self.devices[worst], neighbours), None
            for device in self._vacancies(pool, neighbours):
                avoided = self._backoffs.get((device.node, pool), (now,))[0] > now
                if not avoided and (crowding := self._crowding(worst, device, neighbours)) < least:
                    least, best = crowding, device
            if best:
                return pool, best
        return None

    def most_crowded(self, workers: _Workers) -> WorkerId:
        neighbours = self._by_node()
        return max(workers, key=lambda w: (self._crowding(w, self.devices[w], neighbours), w.index))

    def back_off(self, node: str, pool: PoolId, now: float) -> None:
        """Avoid a node on which a worker could not start, for twice as long each time."""
        _, seconds = self._backoffs.get((node, pool), (now, FIRST_BACKOFF_SECONDS / 2))
        seconds = min(2 * seconds, LONGEST_BACKOFF_SECONDS)
        self._backoffs[node, pool] = now + seconds, seconds

    def note_ready(self, worker: WorkerId, device: DeviceId) -> None:
        """End the back-off from the device's node, because a worker has started there."""
        self._backoffs.pop((device.node, worker.pool), None)
        self.node_errors.pop(device.node, None)

    def note_loss(self, loss: WorkerLost, ready: _Workers, now: float) -> None:
        """Avoid the lost worker's node if the node may be at fault.

        `ready` has the workers that were ready just before the loss.
        """
        node = self.devices[loss.worker].node
        others = (self.devices.get(worker) for worker in ready if worker != loss.worker)
        if loss.worker not in ready:
            self.node_errors[node] = str(loss)
            self.back_off(node, loss.worker.pool, now)
        elif loss.cause is Cause.SILENT and all(at and at.node != node for at in others):
            # Ray takes up to a minute to give up on a node, and would start nothing there.
            for pool in self.needs:
                self.back_off(node, pool, now)

    def has_untried_device(self, worker: WorkerId) -> bool:
        vacancies = self._vacancies(worker.pool, self._by_node([worker]))
        return any((device.node, worker.pool) not in self._backoffs for device in vacancies)

    def has_vacancy(self, pool: PoolId, absent: _Workers = ()) -> bool:
        return any(self._vacancies(pool, self._by_node(absent)))

    def workers_on(self, device: DeviceId) -> list[WorkerId]:
        return [worker for worker, taken in self.devices.items() if taken == device]

    def on_node(self, node: str) -> list[WorkerId]:
        return [worker for worker, device in self.devices.items() if device.node == node]

    def outside(self, nodes: Collection[str]) -> list[WorkerId]:
        return [worker for worker, device in self.devices.items() if device.node not in nodes]

    def is_being_vacated(self, device: DeviceId) -> bool:
        """Say whether the device is too full while some of its workers have yet to leave."""
        return self.is_overfull(device) and not self.leaving.isdisjoint(self.workers_on(device))

    def is_beside_a_denoiser(self, pool: PoolId) -> bool:
        """Say whether any of the pool's workers shares a GPU with a denoiser."""
        gpus = {at for w, at in self.devices.items() if w.pool == pool and at.gpu is not None}
        return any(w.stage is Stage.DENOISER and at in gpus for w, at in self.devices.items())

    def is_overfull(self, device: DeviceId) -> bool:
        pools = [worker.pool for worker in self.workers_on(device)]
        return self._excess(device, pools) > 0

    def note_free(self, device: DeviceId, free: float, contexts: int, now: float) -> None:
        """Work out how much memory other programs hold on a GPU.

        `free` was measured while our workers held nothing there except `contexts` CUDA contexts.
        """
        held = self.memory[device.node, True] - free - CONTEXT_BYTES * contexts
        self.foreign.pop(device, None)
        if held > 0:
            self.foreign[device] = held, now

    def forget_foreign(self, now: float) -> bool:
        """Forget old measurements of other programs' memory, and say whether there were any.

        This concerns only GPUs without a worker of ours, where only a new worker can measure again.
        """
        old = [device for device, (_, seen) in self.foreign.items() if now - seen > FOREIGN_SECONDS]
        return bool([self.foreign.pop(device) for device in old if not self.workers_on(device)])

    def would_place(self, needs: Mapping[PoolId, Needs], counts: Mapping[PoolId, int]) -> bool:
        """Say whether this many workers would all get a device, if no other worker had one."""
        empty = self._emptied(needs)
        pools = sorted(counts, key=placement_order)
        workers = (WorkerId(p.stage, index, p.name) for p in pools for index in range(counts[p]))
        return all(empty.take(worker, 0) for worker in workers)

    def with_gpus(self, count: int) -> "Placement":
        """Return an empty placement with `count` GPUs, adding to the node with the largest ones."""
        empty = self._emptied({})
        known = [node for node, gpu in self.memory if gpu and node in self.nodes]
        if best := max(known, key=lambda node: self.memory[node, True], default=None):
            added = count - sum(node.gpus for node in self.nodes.values())
            empty.nodes[best] = replace(self.nodes[best], gpus=self.nodes[best].gpus + added)
        return empty

    def _emptied(self, needs: Mapping[PoolId, Needs]) -> "Placement":
        empty = Placement(needs, self._budget)
        empty.nodes, empty.memory, empty.foreign = dict(self.nodes), self.memory, self.foreign
        return empty

    def demand(self, waiting: _Workers) -> list[dict[str, float]]:
        """List the Ray resources that a cluster needs for the placed and the waiting workers."""
        if not waiting:
            return []
        # Workers that share a GPU ask for it only once.
        placed = {w if device.gpu is None else device: w for w, device in self.devices.items()}
        needs = (self.needs[worker.pool] for worker in (*placed.values(), *waiting))
        return [
            {**({"GPU": n.span} if n.gpu else {"CPU": 1, "memory": n.weight_bytes}), **n.resources}
            for n in needs
        ]

    def awaits_measuring(self, worker: WorkerId) -> bool:
        """Say whether a device that might take the worker has yet to report its memory size."""
        candidates = self._candidates(worker.pool, self._by_node())
        unmeasured = (sharers and self._room(device) == math.inf for device, sharers in candidates)
        return self._budget is None and any(unmeasured)

    def explain_no_device(self, worker: WorkerId) -> str:
        if self.awaits_measuring(worker):
            return "the first worker on its device has yet to say how much memory that has"
        if misfit := self.explain_misfit(worker):
            return misfit
        if self.has_vacancy(worker.pool):
            return f"no GPU is free for {worker}"
        needs = self.needs[worker.pool]
        wants = [f"{key}={amount:g}" for key, amount in needs.resources.items()]
        if needs.span > 1:
            return f"no node has {needs.span} GPUs for {worker} alone; see --gpus-per-denoiser"
        if wants := ["a GPU", *wants] if needs.gpu else wants:
            flags = f"--device and --{worker.stage}-resources"
            return f"no node has {' and '.join(wants)} for {worker}; see {flags}"
        return f"no node has the cores and memory for {worker}"

    def explain_misfit(
        self, worker: WorkerId, absent: _Workers = (), advice: str = _USUAL_ADVICE
    ) -> str | None:
        """If only memory keeps the worker off every device, describe the one that is closest."""
        misfits = []
        for device, sharers in self._candidates(worker.pool, self._by_node(absent)):
            together = [*sharers, worker]
            misfits.append((self._excess(device, [w.pool for w in together]), device, together))
        if not misfits or any(excess <= 0 for excess, _, _ in misfits):
            return None
        _, device, together = min(misfits, key=lambda misfit: misfit[0])
        names, pools = ", ".join(map(str, together)), [worker.pool for worker in together]
        weights, working = self._weight(pools), self._working(pools)
        limit = self._limit(device, pools)
        need = f"the weights of {names} need {in_gb(weights)}"
        if working and weights + working > self._room(device):
            need, limit = f"{need}, and {in_gb(working)} more to work in", self._room(device)
        owner = f"their {'machine' if device.gpu is None else 'GPU'} has room for"
        bound = "--memory-budget is" if limit == self._budget else owner
        foreign = self.foreign.get(device)
        others = f" beside other programs' {in_gb(foreign[0])}" if foreign else ""
        return f"{need}, but {bound} {in_gb(limit)}{others}; {advice}"

    def _excess(self, device: DeviceId, pools: _Pools) -> float:
        """Return by how many bytes one worker of each of these pools would overfill the device."""
        weights, room = self._weight(pools), self._room(device)
        return max(weights - self._limit(device, pools), weights + self._working(pools) - room)

    def _working(self, pools: _Pools) -> float:
        return sum(self.needs[pool].working_bytes for pool in pools)

    def _room(self, device: DeviceId) -> float:
        memory = self.memory.get((device.node, device.gpu is not None), math.inf)
        return memory - self.foreign.get(device, (0, 0))[0]

    def _weight(self, pools: _Pools) -> float:
        return sum(self.needs[pool].weight_bytes for pool in pools)

    def _limit(self, device: DeviceId, pools: _Pools) -> float:
        """Return how many bytes of weights these pools may put on the device."""
        memory = self._room(device)
        if self._budget is not None:
            return min(self._budget, memory)
        if len(set(pools)) == len({pool.stage for pool in pools}):
            return memory
        # A second model waits until the first has found out how large the device is.
        return 0 if memory == math.inf else SHARE_FOR_SEVERAL * memory

    def _by_node(self, absent: _Workers = ()) -> _ByNode:
        """Group the workers by node, without those that are `absent` or leaving."""
        neighbours: _ByNode = {node: [] for node in self.nodes}
        gone = {*absent, *self.leaving}
        for worker, device in self.devices.items():
            if device.node in neighbours and not (gone and worker in gone):
                neighbours[device.node].append(worker)
        return neighbours

    def _vacancies(self, pool: PoolId, nodes: _ByNode, rivals: _Pools = ()) -> Iterator[DeviceId]:
        """Yield the devices of these nodes that could take one more worker of the pool."""
        for device, sharers in self._candidates(pool, nodes):
            pools = [sharer.pool for sharer in sharers]
            contested = device.gpu is not None and any(other in rivals for other in pools)
            if not contested and self._excess(device, [pool, *pools]) <= 0:
                yield device

    def _candidates(self, pool: PoolId, nodes: _ByNode) -> Iterator[tuple[DeviceId, _Workers]]:
        """Yield each device of the right kind whose node has room, with the workers on it."""
        for name, present in nodes.items():
            if not self._node_takes(self.nodes[name], pool, present):
                continue
            sharers, needs, count = defaultdict(list), self.needs[pool], self.nodes[name].gpus
            for worker in present:
                sharers[self.devices[worker]].append(worker)
            in_use = sorted(device for device in sharers if device.gpu is not None)
            free = count - sum(device.span for device in in_use)
            numbers = sorted(set(range(count)) - {device.gpu for device in in_use})
            unused = [
                DeviceId(name, n, needs.span) for n in numbers[: max(free - needs.span + 1, 0)]
            ]
            shared = [device for device in in_use if device.span == needs.span == 1]
            for device in [*shared, *unused] if needs.gpu else [DeviceId(name, None)]:
                yield device, sharers[device]

    def _node_takes(self, node: Node, pool: PoolId, present: list[WorkerId]) -> bool:
        """Say whether the node has the resources and the room for one more worker of the pool."""
        needs = self.needs[pool]
        all_needs = [needs, *(self.needs[worker.pool] for worker in present)]
        fits = all(
            round(sum(n.resources.get(key, 0) for n in all_needs), 6) <= node.resources.get(key, 0)
            for key in needs.resources
        )
        return fits and bool(node.cores or needs.resources) and len(all_needs) <= node.room

    def _crowding(self, worker: WorkerId, device: DeviceId, nodes: _ByNode) -> tuple[float, ...]:
        """Score how crowded the worker would be on the device. Lower is better.

        Sharing a GPU counts most, above all with a denoiser. Next comes sharing a node with workers
        of the same pool, and then with any worker.
        """
        others = [other for other in nodes[device.node] if other != worker]
        sharers = [o for o in others if device.gpu is not None and self.devices[o] == device]
        denoisers = [[worker.stage, other.stage].count(Stage.DENOISER) for other in sharers]
        replicas = sum(other.pool == worker.pool for other in others)
        cores = self.nodes[device.node].cores or 1
        return *map(denoisers.count, (2, 1, 0)), replicas / cores, len(others) / cores


def in_gb(size: float) -> str:
    return f"{size / 1e9:.3g} GB"
