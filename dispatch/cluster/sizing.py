"""How many workers one pool should have."""

import math
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from dispatch.scheduling.loads import Load

MAX_WORKERS = 1024
"""The most workers in one pool."""
FIRST_START_SECONDS = 30.0
"""The start-up time that is assumed until a start has been timed."""
SHORTEST_START_SECONDS = 1.0
RATE_SECONDS = 120.0
POPULARITY_SECONDS = 3600.0
"""Roughly how long an arrival counts toward a pool's popularity. `RATE_SECONDS` is for its rate."""


class Size(NamedTuple):
    least: int
    most: int
    lingers: bool = False
    """Whether idle workers stay until another pool needs their device."""

    @classmethod
    def parse(cls, text: int | str) -> "Size":
        """Parse `N` or `MIN:MAX`."""
        if not (found := re.fullmatch(r"\s*(?:([0-9]{1,99})\s*:\s*)?([0-9]{1,99})\s*", str(text))):
            raise ValueError("must be a whole number, or MIN:MAX like 0:8")
        size = cls(int(found[1] or found[2]), int(found[2]))
        if size.least > size.most:
            raise ValueError("must be MIN:MAX, with the smaller first")
        if size.most > MAX_WORKERS:
            raise ValueError(f"must be less than or equal to {MAX_WORKERS}")
        return size

    @property
    def elastic(self) -> bool:
        return self.least < self.most

    def __str__(self) -> str:
        return f"{self.least}:{self.most}" if self.elastic else str(self.most)


def shared_size(asked: Collection[Size], only_model: bool) -> Size:
    """Size a pool by the largest that any of its models asks for.

    If none asks, it has one worker, which gives way to other models when devices are short.
    """
    if not asked:
        return Size(1, 1) if only_model else Size(0, 1, lingers=True)
    return Size(max(size.least for size in asked), max(size.most for size in asked))


@dataclass(frozen=True)
class Rules:
    idle_timeout: float = 300.0
    reserve: int = 0
    reserve_timeout: float = 3600.0
    prewarm: bool = True


class Sizer:
    """Owns one pool's history of load, and computes how many workers the pool should have.

    The pool grows with the present need, and shrinks to the highest need within the idle timeout.
    Idle time is measured for the whole pool and not for each worker, because the policies spread
    even light work over all workers. The `Scaler` calls this on the engine's event loop.
    """

    def __init__(self, size: Size, rules: Rules) -> None:
        self.size = size
        self.load = Load()
        self.need = 0.0
        """The workers needed to keep up with arrivals and clear the queue in one start-up time."""
        self.wanted = 0
        self.urgent = False
        """Whether any work is waiting only for this pool."""
        self._rules = rules
        self._starts: float | None = None
        self._speed: float | None = None
        self._wanted_at: list[float] = []
        """When the first worker was last wanted, the second, and so on."""
        self._recent = self._lasting = self._weighed_at = 0.0

    @property
    def start_seconds(self) -> float:
        return max(self._starts or FIRST_START_SECONDS, SHORTEST_START_SECONDS)

    @property
    def popularity(self) -> float:
        return self._lasting / self._speed if self._speed else 0.0

    def note_start(self, seconds: float, ready: int, now: float) -> None:
        """Note how long a start took. The new worker gets a whole idle timeout from now."""
        self._starts = seconds if self._starts is None else (self._starts + seconds) / 2
        self._stamp(ready, now)

    def weigh(self, load: Load, now: float, wished: bool = False, urgent: bool = False) -> None:
        """Update the need from the load.

        A pool that is `wished` gets a worker even without load.
        """
        elapsed, arrived = now - self._weighed_at, load.offered - self.load.offered
        self._recent = self._recent * math.exp(-elapsed / RATE_SECONDS) + arrived
        self._lasting = self._lasting * math.exp(-elapsed / POPULARITY_SECONDS) + arrived
        self.load, self._weighed_at, self._speed = load, now, load.speed or self._speed
        self.urgent = urgent or load.samples > 0
        work_a_second = self._recent / RATE_SECONDS + load.work / self.start_seconds
        self.need = work_a_second / self._speed if self._speed else 0.0
        first = wished or self.urgent or (load.near and self._rules.prewarm)
        self.wanted = min(max(first, min(math.ceil(self.need), load.samples)), self.size.most)
        self._stamp(1, now if load.coming else load.used_at)
        self._stamp(self.wanted, now)

    def target(self, present: int, reserved: bool, now: float) -> int:
        """Return the size that the pool should have.

        Need in the past keeps workers that are `present`, but never starts a new one.
        """
        rules = self._rules
        kept = present if self.size.lingers else 0
        for place, wanted_at in enumerate(self._wanted_at[:present]):
            longer = rules.reserve_timeout if reserved and place < rules.reserve else 0
            kept += now - wanted_at < max(rules.idle_timeout, longer)
        return min(max(self.size.least, self.wanted, min(kept, present)), self.size.most)

    def _stamp(self, count: int, time: float) -> None:
        stamps = self._wanted_at
        stamps += [time] * (count - len(stamps))
        stamps[:count] = [max(stamp, time) for stamp in stamps[:count]]
