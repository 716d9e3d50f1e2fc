"""Simulated time, and simulated processors that the busy workers share."""

import heapq
import itertools
import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

Action = Callable[[], None]


class Clock:
    def __init__(self) -> None:
        self.now = 0.0
        self._agenda: list[tuple[float, int, Action]] = []
        self._serial = itertools.count()

    def after(self, seconds: float, action: Action) -> None:
        heapq.heappush(self._agenda, (self.now + seconds, next(self._serial), action))

    def advance(self) -> None:
        self.now, _, action = heapq.heappop(self._agenda)
        action()


@dataclass(eq=False)
class Burst:
    """One uninterrupted piece of work on a processor.

    Both times are in the processor's own time, which passes more slowly while it is shared.
    """

    began: float
    ends: float
    then: Action


class Processor:
    """A GPU, or a CPU with several `cores`, where a lone worker runs `speedup` times as fast."""

    def __init__(self, clock: Clock, cores: int = 1, speedup: float = 1.0) -> None:
        self.busy_seconds = 0.0
        """The time in which the processor was busy, however many of its cores were in use."""
        self._clock = clock
        self._cores = cores
        self._speedup = speedup
        self._bursts: list[Burst] = []
        self._own_time = self._read_at = 0.0
        self._plan = 0

    def start(self, seconds: float, then: Action) -> Burst:
        self._catch_up()
        self._bursts.append(burst := Burst(self._own_time, self._own_time + seconds, then))
        self._replan()
        return burst

    def cut_short(self, burst: Burst, unit: float) -> int:
        """End the burst after the unit in progress, and return how many units it will have done."""
        self._catch_up()
        units = math.floor((self._own_time - burst.began) / unit) + 1
        burst.ends = min(burst.ends, burst.began + units * unit)
        self._replan()
        return units

    @property
    def _rate(self) -> float:
        share = self._cores / len(self._bursts)
        return share if share <= 1 else 1 + (self._speedup - 1) * (share - 1) / (self._cores - 1)

    def _catch_up(self) -> None:
        elapsed, self._read_at = self._clock.now - self._read_at, self._clock.now
        if self._bursts:
            self._own_time += elapsed * self._rate
            self.busy_seconds += elapsed

    def _replan(self) -> None:
        self._plan = plan = self._plan + 1
        if self._bursts:
            first = min(self._bursts, key=lambda burst: burst.ends)
            seconds = max(first.ends - self._own_time, 0) / self._rate
            self._clock.after(seconds, lambda: self._end(first) if plan == self._plan else None)

    def _end(self, burst: Burst) -> None:
        self._catch_up()
        self._bursts.remove(burst)
        self._replan()
        burst.then()


class SimulatedThread:
    """Runs its tasks on a processor one after another."""

    def __init__(self, processor: Processor) -> None:
        self.seconds = 0.0
        self._processor = processor
        self._waiting: deque[tuple[float, Action]] = deque()

    def do(self, seconds: float, then: Action = lambda: None) -> None:
        self.seconds += seconds
        self._waiting.append((seconds, then))
        if len(self._waiting) == 1:
            self._processor.start(seconds, self._done)

    def _done(self) -> None:
        _, then = self._waiting.popleft()
        if self._waiting:
            self._processor.start(self._waiting[0][0], self._done)
        then()
