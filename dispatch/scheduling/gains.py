"""How much faster a step was seen to be on several workers, by its size."""

import math
from collections import defaultdict
from dataclasses import dataclass

from dispatch import messages as m

FEWEST_PASSES = 3
KEPT_SHARE = 0.8
"""Each report leaves the earlier ones this much of their weight."""
STALE_SECONDS = 300.0
"""A degree that has not been used for this long is tried again, in case it was judged by noise."""


def size_class(tokens: int) -> int:
    return round(2 * math.log2(max(tokens, 1)))


@dataclass
class _Record:
    at: float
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
        if not (record := records.get(report.degree)) or now - record.at > STALE_SECONDS:
            record = records[report.degree] = _Record(now)
        record.at, record.passes = now, record.passes + report.passes
        record.alone = KEPT_SHARE * record.alone + report.alone
        record.seconds = KEPT_SHARE * record.seconds + report.seconds

    def known(self, size: int) -> dict[int, float]:
        """Give the speed at each degree, as a multiple of one worker's."""
        records = self._records.get(size, {}).items()
        return {d: r.alone / r.seconds for d, r in records if r.passes >= FEWEST_PASSES} | {1: 1.0}

    def is_due(self, size: int, degree: int, now: float) -> bool:
        record = self._records.get(size, {}).get(degree)
        return not record or record.passes < FEWEST_PASSES or now - record.at > STALE_SECONDS
