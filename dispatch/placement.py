"""Which node and device each worker gets."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from dispatch.messages import Stage, WorkerId

FIRST_SHUN_SECONDS = 15.0
LONGEST_SHUN_SECONDS = 240.0


@dataclass(frozen=True)
class Node:
    id: str
    address: str
    cores: float
    """Without any, as on a head with `--num-cpus 0`, it gets only workers that are tied to it."""
    room: int
    """How many processes its memory allows."""
    gpus: int = 0
    """Those that no other program has reserved."""
    resources: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Needs:
    """What each worker of a stage takes of its node."""

    gpu: bool = False
    resources: Mapping[str, float] = field(default_factory=dict)


class Seat(NamedTuple):
    node: str
    gpu: int | None
    """Only tells this server's GPUs on the node apart. Ray chooses which ones they are."""


class Seating:
    """Every worker takes the seat where it has the least bad neighbours.

    Two workers mind each other equally, so each move lowers the sum over all, and moving ends.
    """

    def __init__(self, needs: Mapping[Stage, Needs]) -> None:
        self.needs = dict(needs)
        self.nodes: dict[str, Node] = {}
        self.seats: dict[WorkerId, Seat] = {}
        self._shunned: dict[tuple[str, Stage], tuple[float, float]] = {}
        """Until when, and for how long."""

    def take(self, worker: WorkerId, now: float) -> Seat | None:
        """Seat a worker, anew if it had a seat. A shunned node is the last resort."""
        before = self.seats.pop(worker, None)
        neighbours = self._by_node()

        def drawbacks(seat: Seat) -> tuple[object, ...]:
            shunned_until = max(self._shunned.get((seat.node, worker.stage), (now,))[0], now)
            crowding = self._crowding(worker, seat, neighbours)
            return shunned_until, crowding, seat != before, -self.nodes[seat.node].cores

        if seat := min(self._vacancies(worker.stage, neighbours), key=drawbacks, default=None):
            self.seats[worker] = seat
        return seat

    def better_seat(self, now: float) -> tuple[Stage, Seat] | None:
        """A seat for a new worker, in which it would be better off than one of its pool is."""
        neighbours = self._by_node()
        for stage in sorted(self.needs, key=lambda stage: stage is not Stage.DENOISER):
            pool = [worker for worker in self.seats if worker.stage is stage]
            if not pool:
                continue
            worst = self.most_crowded(pool)
            least, best = self._crowding(worst, self.seats[worst], neighbours), None
            for seat in self._vacancies(stage, neighbours):
                shunned = self._shunned.get((seat.node, stage), (now,))[0] > now
                if not shunned and (crowding := self._crowding(worst, seat, neighbours)) < least:
                    least, best = crowding, seat
            if best:
                return stage, best
        return None

    def most_crowded(self, workers: Collection[WorkerId]) -> WorkerId:
        neighbours = self._by_node()
        return max(workers, key=lambda w: (self._crowding(w, self.seats[w], neighbours), w.index))

    def shun(self, node: str, stage: Stage, now: float) -> None:
        """Avoid a node on which a worker could not start, for twice as long each time."""
        _, seconds = self._shunned.get((node, stage), (now, FIRST_SHUN_SECONDS / 2))
        seconds = min(2 * seconds, LONGEST_SHUN_SECONDS)
        self._shunned[node, stage] = now + seconds, seconds

    def trust(self, node: str, stage: Stage) -> None:
        self._shunned.pop((node, stage), None)

    def has_untried_seat(self, worker: WorkerId) -> bool:
        vacancies = self._vacancies(worker.stage, self._by_node())
        return any((seat.node, worker.stage) not in self._shunned for seat in vacancies)

    def explain_no_seat(self, worker: WorkerId) -> str:
        needs = self.needs[worker.stage]
        wants = [f"{key}={amount:g}" for key, amount in needs.resources.items()]
        if wants := ["a GPU", *wants] if needs.gpu else wants:
            flags = f"--device and --{worker.stage}-resources"
            return f"no node has {' and '.join(wants)} for {worker}; see {flags}"
        return f"no node has the cores and memory for {worker}"

    def explain_misfit(
        self,
        seat: Seat,
        weight_bytes: Mapping[Stage, int],
        memory: int,
        absent: Collection[WorkerId] = (),
    ) -> str | None:
        """Say so if the device of this seat cannot hold the weights of all who sit there."""
        tenants = [w for w, taken in self.seats.items() if taken == seat and w not in absent]
        needed = sum(weight_bytes[worker.stage] for worker in tenants)
        if needed <= memory:
            return None
        return (
            f"the weights of {', '.join(map(str, tenants))} need {needed / 1e9:.1f} GB, but their "
            f"{'machine' if seat.gpu is None else 'GPU'} has {memory / 1e9:.1f} GB; "
            "use fewer workers, more GPUs or a smaller dtype"
        )

    def _by_node(self) -> Mapping[str, list[WorkerId]]:
        neighbours = defaultdict(list)
        for worker, seat in self.seats.items():
            neighbours[seat.node].append(worker)
        return neighbours

    def _vacancies(self, stage: Stage, neighbours: Mapping[str, list[WorkerId]]) -> Iterator[Seat]:
        needs = self.needs[stage]
        for node in self.nodes.values():
            all_needs = [needs, *(self.needs[worker.stage] for worker in neighbours[node.id])]
            fits = all(
                round(sum(n.resources.get(key, 0) for n in all_needs), 6)
                <= node.resources.get(key, 0)
                for key in needs.resources
            )
            if fits and (node.cores or needs.resources) and len(all_needs) <= node.room:
                taken = (self.seats[worker].gpu for worker in neighbours[node.id])
                in_use = sorted({gpu for gpu in taken if gpu is not None})
                unused = (gpu for gpu in range(node.gpus) if gpu not in in_use)
                gpus = [*in_use, *unused][: max(node.gpus, len(in_use))]
                yield from (Seat(node.id, gpu) for gpu in (gpus if needs.gpu else [None]))

    def _crowding(
        self, worker: WorkerId, seat: Seat, neighbours: Mapping[str, list[WorkerId]]
    ) -> tuple[float, ...]:
        """Worst first: sharing a GPU, a denoiser's above all; then a node with its own pool."""
        others = [other for other in neighbours[seat.node] if other != worker]
        sharers = [o for o in others if seat.gpu is not None and self.seats[o] == seat]
        denoisers = [[worker.stage, other.stage].count(Stage.DENOISER) for other in sharers]
        replicas = sum(other.stage is worker.stage for other in others)
        cores = self.nodes[seat.node].cores or 1
        return *map(denoisers.count, (2, 1, 0)), replicas / cores, len(others) / cores
