"""Time spent on one thing by one thread, which another thread can read."""

import time


class Stopwatch:
    def __init__(self) -> None:
        # The total and the start time are one value, so that a reader never sees half a change.
        self._state: tuple[float, float | None] = 0.0, None

    @property
    def seconds(self) -> float:
        total, since = self._state
        return total if since is None else total + time.monotonic() - since

    def __enter__(self) -> None:
        self._state = self._state[0], time.monotonic()

    def __exit__(self, *_: object) -> None:
        self._state = self.seconds, None
