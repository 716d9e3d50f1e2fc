"""How much more a worker can take, and how fast it has recently worked."""

from collections.abc import Container, Hashable
from dataclasses import dataclass, field, replace

ALONE = -1
"""This stands in place of a sample's tokens when the sample must have a worker to itself."""

HALF_LIFE_SECONDS = 30.0
"""The half-life of a measurement, in busy time. An idle worker keeps the speed that it last had."""


@dataclass
class Throughput:
    """A moving average of one worker's work per second."""

    _work: float = 0.0
    _seconds: float = 0.0
    _since: float = 0.0

    @property
    def speed(self) -> float | None:
        return self._work / self._seconds if self._work and self._seconds else None

    def wake(self, now: float) -> None:
        """Note that the worker was idle until now, so that this time is not counted."""
        self._since = now

    def credit(self, work: float, now: float) -> None:
        elapsed, self._since = now - self._since, now
        kept = 0.5 ** (elapsed / HALF_LIFE_SECONDS)
        self._work, self._seconds = self._work * kept + work, self._seconds * kept + elapsed


@dataclass
class Slots:
    """One worker's capacity: a count of samples, and the tokens that are worth running at once."""

    total: int
    batch_tokens: int | None
    can_pause: bool = False
    degrees: tuple[int, int] = (1, 1)
    node: str = ""
    reserved: bool = False
    """It gets no new work, for the sake of a team."""
    taken: dict[int, int | None] = field(default_factory=dict)
    """The tokens of each attempt. None means an unknown size, and 0 a sample about to leave."""
    suspect: bool = False
    draining: bool = False
    throughput: Throughput = field(default_factory=Throughput)
    adapters: frozenset[str] = frozenset()

    @property
    def open(self) -> bool:
        return not (self.suspect or self.draining)

    @property
    def room(self) -> Hashable:
        """A key that is equal for workers with the same `free` slots at every size.

        None means full.
        """
        if self._is_closed or len(self.taken) >= self.total:
            return None
        sizes = self._sizes(self.batch_tokens or 0)
        return self.total, len(sizes), self.batch_tokens, sum(sizes), max(sizes, default=0)

    def without(self, attempts: Container[int]) -> "Slots":
        """Return these slots as they will be once those attempts have left."""
        return replace(self, taken={a: size for a, size in self.taken.items() if a not in attempts})

    def free(self, tokens: int | None) -> int:
        """How many samples of this size would fit. An empty worker takes one of any size."""
        if self._is_closed:
            return 0
        if tokens == ALONE:
            return 0 if self.taken else 1
        unused = self.total - len(self.taken)
        budget = self.batch_tokens
        if budget is None:
            return unused
        sizes = self._sizes(budget)
        # A sample of unknown size counts as the largest one here. If there is none, it counts as
        # filling the worker.
        fitting = (budget - sum(sizes)) // (tokens or max(sizes, default=0) or budget)
        return min(unused, max(fitting, 0 if any(sizes) else 1))

    @property
    def _is_closed(self) -> bool:
        return not self.open or self.reserved or ALONE in self.taken.values()

    def _sizes(self, unknown: int) -> list[int]:
        return [unknown if size is None else size for size in self.taken.values()]
