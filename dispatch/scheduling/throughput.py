"""How fast a worker has lately got through its work."""

from dataclasses import dataclass

HALF_LIFE_SECONDS = 30.0
"""Of busy time. A worker that is left idle keeps the speed that it last had."""


@dataclass
class Throughput:
    _work: float = 0.0
    _seconds: float = 0.0
    _since: float = 0.0

    @property
    def speed(self) -> float | None:
        return self._work / self._seconds if self._work and self._seconds else None

    def wake(self, now: float) -> None:
        """The worker was idle until now."""
        self._since = now

    def credit(self, work: float, now: float) -> None:
        elapsed, self._since = now - self._since, now
        kept = 0.5 ** (elapsed / HALF_LIFE_SECONDS)
        self._work, self._seconds = self._work * kept + work, self._seconds * kept + elapsed
