"""Policies that pick one worker of a pool."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence


class DispatchPolicy(ABC):
    """Picks instances by index. Safe to share between threads.

    A list of counts may be older than a `resize`, so entries past the end of the pool are ignored
    and missing ones count as 0.
    """

    def __init__(self, num_instances: int, max_slots_per_instance: int = 1) -> None:
        if max_slots_per_instance < 1:
            raise ValueError(
                f"max_slots_per_instance must be at least 1, not {max_slots_per_instance}"
            )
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
        if num_instances < 1:
            raise ValueError(f"num_instances must be at least 1, not {num_instances}")
        with self._lock:
            self._last_picked = _fit(self._last_picked, num_instances)
            self._outstanding = _fit(self._outstanding, num_instances)

    def select(self, active_counts: Sequence[int] | None = None) -> int:
        """Pick an instance even if all are full.

        Without `active_counts` the policy goes by its own picks, less `record_completion`.
        """
        with self._lock:
            counts = self._outstanding if active_counts is None else active_counts
            free = [self.max_slots_per_instance - n for n in _fit(counts, self.num_instances)]
            return self._pick(range(len(free)), free)

    def select_with_capacity(self, free_slots: Sequence[int]) -> int | None:
        """Pick an instance that has a free slot, or None if there is none."""
        with self._lock:
            free = _fit(free_slots, self.num_instances)
            candidates = [index for index, slots in enumerate(free) if slots > 0]
            return self._pick(candidates, free) if candidates else None

    def record_completion(self, instance_id: int) -> None:
        with self._lock:
            if 0 <= instance_id < self.num_instances and self._outstanding[instance_id]:
                self._outstanding[instance_id] -= 1

    @abstractmethod
    def _choose(self, candidates: Sequence[int], free_slots: Sequence[int]) -> int:
        """One of `candidates`, which is ascending and never empty. Called under the lock."""

    def _pick(self, candidates: Sequence[int], free_slots: Sequence[int]) -> int:
        index = self._choose(candidates, free_slots)
        self._picks += 1
        self._last_picked[index] = self._picks
        self._outstanding[index] += 1
        return index


class RoundRobin(DispatchPolicy):
    """Takes the instances in turn, passing over those that are full."""

    _next = 0

    def _choose(self, candidates: Sequence[int], free_slots: Sequence[int]) -> int:
        index = next((i for i in candidates if i >= self._next), candidates[0])
        self._next = index + 1
        return index


class MaxFreeSlotsFirst(DispatchPolicy):
    """Takes the emptiest instance, and among equals the one that has waited longest."""

    def _choose(self, candidates: Sequence[int], free_slots: Sequence[int]) -> int:
        return min(candidates, key=lambda i: (-free_slots[i], self._last_picked[i]))


POLICIES: dict[str, type[DispatchPolicy]] = {
    "round_robin": RoundRobin,
    "max_free_slots": MaxFreeSlotsFirst,
}


def create_dispatch_policy(name: str, num_instances: int, **options: int) -> DispatchPolicy:
    policy = POLICIES.get(name.lower().replace("-", "_"))
    if policy is None:
        raise ValueError(f"unknown dispatch policy {name!r}; choose from {', '.join(POLICIES)}")
    return policy(num_instances, **options)


def _fit(counts: Sequence[int], length: int) -> list[int]:
    return [*counts[:length], *[0] * (length - len(counts))]
