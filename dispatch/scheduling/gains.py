"""How much faster a step was seen to be on several workers, by its size."""

import math
from collections import defaultdict
from dataclasses import dataclass

from dispatch import messages as m

CLEAR_GAIN = 1.05
"""A larger team must be this much faster than a smaller one."""
FEWEST_PASSES = 3
KEPT_SHARE = 0.95
"""Each report leaves the earlier ones this much of their weight."""
FIRST_RETRY_SECONDS, LAST_RETRY_SECONDS = 5.0, 300.0
"""An unused degree is tried again, in case it was judged by noise. The wait doubles each time."""


def size_class(tokens: int) -> int:
    return round(2 * math.log2(max(tokens, 1)))


@dataclass
class _Record:
    at: float
    lasts: float = FIRST_RETRY_SECONDS
    passes: int = 0
    alone: float = 0.0
    seconds: float = 0.0


class Gains:
    """Owns one pool's measurements. A *degree* is the number of workers that share a step."""

    def __init__(self) -> None:
        self._records: defaultdict[int, dict[int, _Record]] = defaultdict(dict)

    def note(self, report: m.Shared, now: float) -> None:
        if not report.passes:
            return
        records = self._records[report.size]
        record = records.setdefault(report.degree, _Record(now))
        if (
            record.passes >= FEWEST_PASSES
            and not self._pays(report)
            and now - record.at > record.lasts
        ):
            record = records[report.degree] = _Record(
                now, min(2 * record.lasts, LAST_RETRY_SECONDS)
            )
        record.at, record.passes = now, record.passes + report.passes
        record.alone = KEPT_SHARE * record.alone + report.alone
        record.seconds = KEPT_SHARE * record.seconds + report.seconds

    def known(self, size: int) -> dict[int, float]:
        """Give the speed at each degree, as a multiple of one worker's."""
        records = self._records.get(size, {}).items()
        return {d: r.alone / r.seconds for d, r in records if r.passes >= FEWEST_PASSES} | {1: 1.0}

    def is_due(self, size: int, degree: int, now: float) -> bool:
        record = self._records.get(size, {}).get(degree)
        return not record or record.passes < FEWEST_PASSES or now - record.at > record.lasts

    def _pays(self, report: m.Shared) -> bool:
        """One that does is kept however long its steps take, and however seldom it is used."""
        speeds = self.known(report.size)
        smaller = max(speed for degree, speed in speeds.items() if degree < report.degree)
        return speeds[report.degree] >= CLEAR_GAIN * smaller
