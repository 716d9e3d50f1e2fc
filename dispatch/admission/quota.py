"""How much a tenant may ask for in a day and in a minute. Times are seconds since 1970."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

DAY, MINUTE = 86_400, 60


class Tally(NamedTuple):
    """What a tenant has had since midnight in UTC, and what its unfinished jobs will add."""

    outputs: int = 0
    seconds: float = 0
    outputs_to_come: int = 0
    seconds_to_come: float = 0
    """This is an estimate."""
    arrivals: Sequence[float] = ()
    """Its jobs of the last minute were accepted at these times, the oldest first."""


class Exceeded(NamedTuple):
    problem: str
    retry_after: int


@dataclass(frozen=True)
class Quota:
    """None means no limit."""

    max_outputs_per_day: int | None = None
    max_device_seconds_per_day: float | None = None
    max_requests_per_minute: int | None = None

    def __bool__(self) -> bool:
        return any(limit is not None for limit in vars(self).values())

    def refusal(self, tally: Tally, outputs: int, now: float) -> Exceeded | None:
        """Say why a job of so many outputs must wait. The limit that lasts longest comes first."""
        midnight = math.ceil(DAY - now % DAY)
        most, had = self.max_outputs_per_day, tally.outputs + tally.outputs_to_come
        if most is not None and had + outputs > most:
            problem = f"{max(most - had, 0)} of {most} are left today, and the job has {outputs}"
            return Exceeded(f"max_outputs_per_day: {problem}", midnight)
        seconds = math.inf if (given := self.max_device_seconds_per_day) is None else given
        if tally.seconds >= seconds:
            return Exceeded(f"max_device_seconds_per_day: all {seconds:g} are used up", midnight)
        if tally.seconds + tally.seconds_to_come >= seconds:
            problem = f"unfinished jobs are expected to use up the rest of {seconds:g}"
            return Exceeded(f"max_device_seconds_per_day: {problem}", min(MINUTE, midnight))
        if (most := self.max_requests_per_minute) and len(tally.arrivals) >= most:
            wait = min(max(math.ceil(tally.arrivals[-most] + MINUTE - now), 1), MINUTE)
            return Exceeded(f"max_requests_per_minute: {most} were accepted already", wait)
        return None
