"""An index of a pool's ready workers, which finds free slots as fast among 600 as among 6."""

from collections import OrderedDict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from itertools import islice

from dispatch.scheduling.slots import Slots

CHOICES = 8
"""A policy sees this many workers with the same free capacity: those that have had it longest."""


class CapacityIndex:
    """Owns the slots of one pool's ready workers, grouped by how much each can still take.

    Read `slots` freely, but change them only inside `changing`, which keeps the groups right. This
    runs on the engine's event loop and has no lock.
    """

    def __init__(self) -> None:
        self.slots: dict[int, Slots] = {}
        self.total = 0
        """The sum of all the workers' slots."""
        self.open = 0
        """How many workers take work."""
        self._by_room: dict[Hashable, OrderedDict[int, Slots]] = {}

    @property
    def has_room(self) -> bool:
        return bool(self._by_room)

    def add(self, index: int, slots: Slots) -> None:
        if index not in self.slots:
            self.slots[index] = slots
            self.total += slots.total
            self.open += slots.open
            self._file(index, slots.room)

    def remove(self, index: int) -> None:
        if slots := self.slots.pop(index, None):
            self.total -= slots.total
            self.open -= slots.open
            self._unfile(index, slots.room)

    @contextmanager
    def changing(self, index: int) -> Iterator[Slots]:
        slots = self.slots[index]
        before, was_open = slots.room, slots.open
        yield slots
        self.open += slots.open - was_open
        if (after := slots.room) != before:
            self._unfile(index, before)
            self._file(index, after)

    def free_slots(self, tokens: int | None) -> dict[int, int]:
        """Return free slots by worker index, for some workers of each group that fits this size."""
        found: dict[int, int] = {}
        for alike in self._by_room.values():
            if free := next(iter(alike.values())).free(tokens):
                found |= dict.fromkeys(islice(alike, CHOICES), free)
        return found

    def holders(self, adapters: str, tokens: int | None) -> dict[int, int]:
        """Return free slots by worker index, for all workers that have these adapters loaded."""
        holding = ((i, s.free(tokens)) for i, s in self.slots.items() if adapters in s.adapters)
        return {index: free for index, free in holding if free > 0}

    def _file(self, index: int, room: Hashable) -> None:
        if room is not None:
            self._by_room.setdefault(room, OrderedDict())[index] = self.slots[index]

    def _unfile(self, index: int, room: Hashable) -> None:
        if room is not None:
            del self._by_room[room][index]
            if not self._by_room[room]:
                del self._by_room[room]
