"""How many cores other programs leave to this process while it works."""

import os
import time
from collections.abc import Callable
from typing import NamedTuple

import psutil

WINDOW_SECONDS = 0.2
"""The kernel counts idle time in hundredths of a second."""


class Reading(NamedTuple):
    wall: float
    free: float
    """Seconds in which a core that this process may use was idle or ran this process."""


def read() -> Reading:
    cores = psutil.cpu_times(percpu=True)
    # Some containers show fewer cores here than the process may use, and number them anew.
    allowed = [cores[n] for n in os.sched_getaffinity(0) if n < len(cores)] or cores
    idle = sum(core.idle + core.iowait for core in allowed)
    return Reading(time.monotonic(), idle + time.process_time())


class FreeCores:
    """A step waits for its slowest thread, so one that shares its core holds up all the others.

    Only the time at work counts, because in between the cores go to the other stages.
    """

    def __init__(self, read: Callable[[], Reading] = read) -> None:
        self.count: int | None = None
        self._read = read
        self._last: Reading | None = None
        self._wall = self._free = 0.0

    def note_work(self, now: float) -> None:
        if not self._last or self._wall + now - self._last.wall >= WINDOW_SECONDS:
            self._last = self._take_reading()

    def note_rest(self) -> None:
        if self._last:
            self._take_reading()
            self._last = None

    def _take_reading(self) -> Reading:
        reading = self._read()
        if self._last:
            self._wall += reading.wall - self._last.wall
            self._free += reading.free - self._last.free
        if self._wall >= WINDOW_SECONDS:
            self.count = max(round(self._free / self._wall), 1)
            self._wall = self._free = 0.0
        return reading
