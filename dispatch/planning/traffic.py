"""Requests to simulate."""

import itertools
import random
from collections.abc import Sequence
from typing import NamedTuple

PRODUCTION_IMAGES = {1: 57.8, 2: 8.2, 4: 19.1, 8: 14.8}
"""The percent of requests for each number of images.

This and the figures below are from Alibaba's cluster-trace-v2026-GenAI.
"""
PRODUCTION_MODELS = (31, 12, 12, *[32 / 7] * 7, *[13 / 76] * 76)
"""The top 1, 3 and 10 of 86 models get 31%, 55% and 87% of requests, evenly between those marks."""
PRODUCTION_PEAK = 9.2
"""The rate of the busiest hour, divided by the mean rate."""
_BESIDE_THE_PEAK = 2.5


class Arrival(NamedTuple):
    time: float
    model: str = ""
    samples: int = 1
    size: str = ""
    """This names one of the simulation's other profiles."""


def poisson(rate: float, count: int, samples: int = 1, seed: int = 0) -> list[Arrival]:
    """Draw Poisson arrivals, and scale their times so that the rate is exactly `rate`."""
    chance = random.Random(seed)
    times = list(itertools.accumulate(chance.expovariate(1) for _ in range(count)))
    return [Arrival(time * count / rate / times[-1], "", samples) for time in times]


def production_day(requests: int, models: Sequence[str], seed: int = 0) -> list[Arrival]:
    """Draw a day of requests.

    The rate rises to its peak in two hourly jumps, and falls likewise.
    """
    busy = {13: _BESIDE_THE_PEAK, 14: PRODUCTION_PEAK, 15: _BESIDE_THE_PEAK}
    rates = [busy.get(hour, (24 - sum(busy.values())) / 21) for hour in range(24)]
    chance = random.Random(seed)
    hours = chance.choices(range(24), rates, k=requests)
    names = chance.choices(models, PRODUCTION_MODELS[: len(models)], k=requests)
    images = chance.choices([*PRODUCTION_IMAGES], [*PRODUCTION_IMAGES.values()], k=requests)
    times = (3600 * (hour + chance.random()) for hour in hours)
    return sorted(map(Arrival, times, names, images))
