"""Learning how many tokens are worth putting in one pass, from the passes of real samples.

A batch is allowed until it is shown not to pay. To find out, some full passes are each followed by
one of half the size, and the two are compared. They are timed in pairs because a machine's speed
drifts by more than the gain. Every timed pass does wanted work, so learning costs next to nothing.
"""

import math
import statistics
from collections.abc import Callable, Hashable
from dataclasses import replace

from stages.options import BatchSize

QUICK_SECONDS = 0.5
"""A pass of up to this long delays nobody much, so it is allowed without proof that it pays."""
FEW_TOKENS = 512
"""With no more than these, reading the weights from memory can take as long as multiplying."""
QUICK_GAIN, SLOW_GAIN = 1.01, 1.05
"""Doubling a batch must raise throughput by this much, for a quick pass and for a slower one."""
CLEAR_GAIN = 1.05
FEWEST_PAIRS, MOST_PAIRS = 3, 9
LONE_TIMINGS = 3
RETRY_PASSES = 2048
"""After this many passes a ceiling is lifted, in case it came from noise or uncompiled code."""
MOST_KINDS = 1024


class BatchSizer:
    """Owns what is known about a denoiser's batch size. It has no clock, and is given the times.

    A `kind` stands for all that affects a pass's time, except for its number of samples.
    """

    def __init__(self, most_samples: int) -> None:
        self.known = BatchSize()
        self._most = most_samples
        self._lone: dict[Hashable, int] = {}
        self._gains: dict[tuple[Hashable, int], list[float]] = {}
        self._full: tuple[Hashable, int, float] | None = None
        """This is the kind, the count and the seconds of a pass whose half is to come."""
        self._passes = 0

    def plan(self, kind: Hashable, count: int, tokens: Callable[[], int]) -> tuple[int, bool]:
        """Say how many of `count` samples to run, and whether to time them.

        `tokens` gives the size of each. Counting takes time, which a lone sample is spared.
        """
        self._passes += 1
        if self._passes % RETRY_PASSES == 0:
            self.known = replace(self.known, ceiling=None)
        if self._full and self._full[0] == kind:
            if count >= (half := self._full[1] // 2):
                return half, True
            self._full = None
        if count == 1:
            return 1, self._lone.get(kind, 0) < LONE_TIMINGS
        # A pair is given up if another kind of pass begins one.
        return count, count * tokens() > self.known.paying

    def note(
        self, kind: Hashable, tokens: int, count: int, seconds: float, streams: bool = False
    ) -> None:
        """Take the time of a pass that `plan` wanted timed, and whether it streamed weights."""
        if len(self._lone) + len(self._gains) > MOST_KINDS:
            self._lone, self._gains = {}, {}
        # It is rounded up, so that any sample with a quick pass is tried beside another.
        quick = math.ceil(QUICK_SECONDS / max(seconds, 1e-9) * count)
        # A slow pass may spend its time on moving weights, which a second sample gets for free.
        quick = min(max(quick, 1 + (streams or tokens <= FEW_TOKENS)), self._most)
        self.known = replace(self.known, allowed=max(self.known.allowed, quick * tokens))
        self._lone[kind] = self._lone.get(kind, 0) + (count == 1)
        if self._full and self._full[0] == kind and count == self._full[1] // 2:
            (_, full, full_seconds), self._full = self._full, None
            gains = self._gains.setdefault((kind, full), [])
            gains.append(seconds / count / (full_seconds / full))
            clear = len(gains) >= FEWEST_PAIRS and min(gains) >= CLEAR_GAIN
            if clear or len(gains) == MOST_PAIRS:
                self._judge(tokens, full, full_seconds, self._gains.pop((kind, full)))
        elif count > 1:
            self._full = kind, count, seconds

    def _judge(self, tokens: int, count: int, seconds: float, gains: list[float]) -> None:
        known = self.known
        if statistics.median(gains) >= (QUICK_GAIN if seconds <= QUICK_SECONDS else SLOW_GAIN):
            allowed = max(known.allowed, min(2 * count, self._most) * tokens)
            self.known = replace(known, allowed=allowed, paying=max(known.paying, count * tokens))
        else:
            self.known = replace(known, ceiling=max(known.paying, count // 2 * tokens))
