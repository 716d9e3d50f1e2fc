"""Policies that pick one worker of a pool."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

JOINED_SHARE = 0.5
"""Work in a sample's own batch delays it by this share, compared with work that takes turns."""


class LoadEstimate(NamedTuple):
    """The work that one sample would share a worker with, and that worker's speed."""

    work: float
    """The sample's own work."""
    joined: float
    """The remaining work of the worker's samples that could share a batch with this one."""
    other: float
    """The remaining work of the worker's other samples."""
    speed: float | None
    """The worker's throughput in work per second, or None if it has not been measured yet."""


LoadEstimator = Callable[[int], LoadEstimate]


class DispatchPolicy(ABC):
    """Picks the instances of one pool by index, and owns the count of what it has picked.

    It has a lock, so threads may share it.

    A list of counts may be older than a `resize`, so entries past the end of the pool are ignored
    and missing ones count as 0.
    """

    def __init__(self, num_instances: int, max_slots_per_instance: int = 1) -> None:
        _require_positive("max_slots_per_instance", max_slots_per_instance)
        self.max_slots_per_instance = max_slots_per_instance
        self._lock = threading.Lock()
        self._picks = 0
        self._last_picked: list[int] = []
        self._outstanding: list[int] = []
        self.resize(num_instances)

    @property
    def num_instances(self) -> int:
        return len(self._outstanding)

    def resize(self, num_instances: int) -> None:
        _require_positive("num_instances", num_instances)
        with self._lock:
            self._last_picked = _fit(self._last_picked, num_instances)
            self._outstanding = _fit(self._outstanding, num_instances)

    def select(self, active_counts: Sequence[int] | None = None) -> int:
        """Pick an instance even if all are full.

        Without `active_counts`, the policy counts its own picks, minus those that were reported to
        `record_completion`.
        """
        with self._lock:
            counts = self._outstanding if active_counts is None else active_counts
            free = [self.max_slots_per_instance - n for n in _fit(counts, self.num_instances)]
            return self._pick(dict(enumerate(free)), None)

    def select_with_capacity(
        self, free_slots: Sequence[int] | Mapping[int, int], outlook: LoadEstimator | None = None
    ) -> int | None:
        """Pick an instance that has a free slot, or None if there is none.

        A mapping names only the instances that are to be considered.
        """
        pairs = free_slots.items() if isinstance(free_slots, Mapping) else enumerate(free_slots)
        with self._lock:
            free = {i: slots for i, slots in pairs if slots > 0 and i < len(self._outstanding)}
            return self._pick(free, outlook) if free else None

    def record_completion(self, instance_id: int) -> None:
        with self._lock:
            if 0 <= instance_id < self.num_instances and self._outstanding[instance_id]:
                self._outstanding[instance_id] -= 1

    @abstractmethod
    def _choose(self, free_slots: Mapping[int, int], estimate: LoadEstimator | None) -> int:
        """Choose an instance from `free_slots`, which is never empty. The caller holds the lock."""

    def _pick(self, free_slots: Mapping[int, int], estimate: LoadEstimator | None) -> int:
        index = self._choose(free_slots, estimate)
        self._picks += 1
        self._last_picked[index] = self._picks
        self._outstanding[index] += 1
        return index


class RoundRobin(DispatchPolicy):
    """Takes the instances in turn, passing over those that are full."""

    _next = 0

    def _choose(self, free_slots: Mapping[int, int], estimate: LoadEstimator | None) -> int:
        index = min(free_slots, key=lambda i: (i < self._next, i))
        self._next = index + 1
        return index


class MaxFreeSlotsFirst(DispatchPolicy):
    """Takes the emptiest instance, and among equals the one that has waited longest."""

    def _choose(self, free_slots: Mapping[int, int], estimate: LoadEstimator | None) -> int:
        return min(free_slots, key=lambda i: (-free_slots[i], self._last_picked[i], i))


class LeastWork(MaxFreeSlotsFirst):
    """Takes the instance that would finish the sample first, and among equals the emptiest."""

    def _choose(self, free_slots: Mapping[int, int], estimate: LoadEstimator | None) -> int:
        if estimate is None:
            return super()._choose(free_slots, None)
        estimates = {index: estimate(index) for index in free_slots}
        # An instance that is not measured yet counts as the fastest, so that it gets work and is
        # measured.
        fastest = max((e.speed for e in estimates.values() if e.speed), default=1.0)
        seconds = {
            index: (e.work + JOINED_SHARE * e.joined + e.other) / (e.speed or fastest)
            for index, e in estimates.items()
        }
        least = min(seconds.values())
        return super()._choose({i: free_slots[i] for i in seconds if seconds[i] == least}, None)


POLICIES: dict[str, type[DispatchPolicy]] = {
    "round_robin": RoundRobin,
    "max_free_slots": MaxFreeSlotsFirst,
    "least_work": LeastWork,
}


def create_dispatch_policy(name: str, num_instances: int, **options: int) -> DispatchPolicy:
    policy = POLICIES.get(name.lower().replace("-", "_"))
    if policy is None:
        raise ValueError(f"unknown dispatch policy {name!r}; choose from {', '.join(POLICIES)}")
    return policy(num_instances, **options)


def _require_positive(name: str, value: int) -> None:
    if value < 1:
        raise ValueError(f"{name} must be at least 1, not {value}")


def _fit(counts: Sequence[int], length: int) -> list[int]:
    return [*counts[:length], *[0] * (length - len(counts))]
