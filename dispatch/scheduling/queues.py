"""The order in which waiting work is served: by priority, then tenant by tenant, then by key."""

import bisect
import itertools
import math
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")

SECONDS_PER_PRIORITY = 60.0
"""A priority gains one level for each such time that higher ones keep it waiting.

It loses the gain when it is next served.
"""

SECONDS_PER_DOUBLING = 60.0
"""In `Order.SHORTEST`, a job with half the work goes first if it comes up to this much later."""


class Order(StrEnum):
    OLDEST = "oldest"
    SHORTEST = "shortest"

    def key(self, submitted: float, work: float) -> float:
        if self is Order.OLDEST:
            return submitted
        return submitted + SECONDS_PER_DOUBLING * math.log2(max(work, 1))


class QueueKey(NamedTuple):
    priority: int
    tenant: str | None
    """An item without a tenant goes before every tenant's items, and does not wait for a turn."""
    key: tuple[float, ...]
    """Within a tenant, the lowest key goes first. No two items have the same key."""


@dataclass
class _Level:
    turns: OrderedDict[str | None, list[tuple[float, ...]]] = field(default_factory=OrderedDict)
    """Each tenant's sorted keys, starting with the tenant whose turn it is."""
    size: int = 0
    kept_waiting: float = 0.0


class FairQueue(Generic[T]):
    """A queue that serves by priority, and lets the tenants of one priority take turns.

    Only `position` gets slower with more items or tenants, apart from a list's memmove.

    A whole priority level ages, and only while a higher level is waiting too. If jobs aged one by
    one, a long backlog would go before every urgent new job, and before every other tenant.
    """

    def __init__(self) -> None:
        self._levels: dict[int, _Level] = {}
        self._items: dict[QueueKey, T] = {}
        self._aged_at = 0.0

    def __len__(self) -> int:
        return len(self._items)

    @property
    def top_priority(self) -> int:
        return max(self._levels)

    @property
    def priorities(self) -> list[int]:
        return list(self._levels)

    def count(self, priority: int) -> int:
        return self._levels[priority].size if priority in self._levels else 0

    def age(self, now: float) -> None:
        """Age the lower priorities. Call this before any change that happens at `now`."""
        if len(self._levels) > 1:
            top = self.top_priority
            for priority, level in self._levels.items():
                level.kept_waiting += (now - self._aged_at) * (priority < top)
        self._aged_at = now

    def add(self, place: QueueKey, item: T) -> None:
        level = self._levels.setdefault(place.priority, _Level())
        bisect.insort(level.turns.setdefault(place.tenant, []), place.key)
        level.size += 1
        self._items[place] = item

    def remove(self, place: QueueKey, served: bool = False) -> None:
        """Remove an item. If it was `served`, its tenant and its level have used their turn."""
        level = self._levels[place.priority]
        keys = level.turns[place.tenant]
        del keys[bisect.bisect_left(keys, place.key)], self._items[place]
        level.size -= 1
        if served:
            level.turns.move_to_end(place.tenant)
            level.kept_waiting = 0.0
        if not keys:
            del level.turns[place.tenant]
        if not level.size:
            del self._levels[place.priority]

    def upcoming(self, allowed: Callable[[int], bool] = lambda _: True) -> Iterator[T]:
        """Yield the items of the `allowed` priorities, in the order of serving."""
        for priority in filter(
            allowed, sorted(self._levels, key=self._aged_priority, reverse=True)
        ):
            turns = self._levels[priority].turns
            yield from (self._items[QueueKey(priority, None, key)] for key in turns.get(None, ()))
            for turn in itertools.count():
                exhausted = True
                for tenant, keys in turns.items():
                    if tenant is not None and turn < len(keys):
                        exhausted = False
                        yield self._items[QueueKey(priority, tenant, keys[turn])]
                if exhausted:
                    break

    def would_lead(self, place: QueueKey) -> bool:
        """Say whether an item with this key would go first within its tenant and priority."""
        keys = self._levels.get(place.priority, _Level()).turns.get(place.tenant)
        return bool(keys and place.key < keys[0])

    def position(self, place: QueueKey) -> int:
        """Return the item's position, counted from 1.

        This assumes that every item has a tenant, and that no lower priority gets a turn by aging.
        """
        ahead = sum(level.size for p, level in self._levels.items() if p > place.priority)
        turns = self._levels[place.priority].turns
        rounds = bisect.bisect_left(turns[place.tenant], place.key) + 1
        for tenant, keys in turns.items():
            ahead += min(len(keys), rounds)
            # The tenants after this one get one turn fewer before the item.
            rounds -= tenant == place.tenant
        return ahead

    def _aged_priority(self, priority: int) -> tuple[float, int]:
        return priority + self._levels[priority].kept_waiting / SECONDS_PER_PRIORITY, priority
