"""Times by which something must happen to a job."""

import bisect
import math

from dispatch.messages import JobId


class Deadlines:
    def __init__(self) -> None:
        self._times: dict[JobId, float] = {}
        self._sorted: list[tuple[float, JobId]] = []

    def __len__(self) -> int:
        return len(self._times)

    @property
    def earliest(self) -> float:
        return self._sorted[0][0] if self._sorted else math.inf

    def set(self, job: JobId, time: float) -> None:
        self.clear(job)
        self._times[job] = time
        bisect.insort(self._sorted, (time, job))

    def clear(self, job: JobId) -> None:
        if job in self._times:
            del self._sorted[bisect.bisect_left(self._sorted, (self._times.pop(job), job))]

    def passed(self, now: float) -> list[JobId]:
        end = bisect.bisect_right(self._sorted, now, key=lambda entry: entry[0])
        return [job for _, job in self._sorted[:end]]
