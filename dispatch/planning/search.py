"""Finding the pools that serve a load best."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from dispatch.cluster.sizing import Size
from dispatch.messages import Stage
from dispatch.planning.profiles import Profile
from dispatch.planning.simulator import DoesNotFit, Setup, SimulationResult, Simulator
from dispatch.planning.traffic import Arrival, poisson

CLEAR_GAIN = 1.02
"""Splitting must beat fusing by more than the simulation's own noise."""


@dataclass(frozen=True)
class Goal:
    rate: float
    """The load, in requests per second."""
    p95: float = math.inf
    samples: int = 1
    """The number of samples in each request."""
    degrees: tuple[int, int] = (1, 1)
    """The value of `--parallel`."""


@dataclass(frozen=True)
class Prediction:
    setup: Setup
    capacity: float
    """The most requests per second that the setup can serve."""
    coordinator: float
    """The share of the time in which the serving process is busy at that capacity."""
    at_rate: SimulationResult | None
    """The result at the goal's rate, or None if the setup cannot keep up with it."""

    @property
    def p95(self) -> float:
        return self.at_rate.percentile(95) if self.at_rate else math.inf

    @property
    def gpus(self) -> int:
        return min(self.setup.gpus, sum(size.most for size in self.setup.sizes.values()))

    def meets(self, goal: Goal) -> bool:
        return self.at_rate is not None and self.p95 <= goal.p95

    def merit(self, goal: Goal) -> tuple[int, float]:
        """Score the setup: by capacity if it meets the goal, and by latency if it only keeps up."""
        if self.at_rate and not self.meets(goal):
            return 1, 1 / self.p95
        return 2 * self.meets(goal), self.capacity


@dataclass(frozen=True)
class PoolPlan:
    """A prediction for each way of serving, or the reason why that way does not fit the GPUs."""

    split: Prediction | str
    fused: Prediction | str
    replicas: Prediction | str
    """Whole pipelines that take one image at a time, like stock diffusers behind a balancer."""
    best: Prediction | None


def plan(profile: Profile, gpus: int, gpu_bytes: float, goal: Goal) -> PoolPlan:
    base = Setup(profile, {}, gpus, gpu_bytes, degrees=goal.degrees)
    whole = replace(base, sizes=fixed({Stage.DENOISER: gpus or profile.cores or 1}))
    tried = [_try(replace(base, sizes=sizes), goal) for sizes in _splits(base, goal)]
    fitting = [prediction for prediction in tried if isinstance(prediction, Prediction)]
    split = max(fitting, key=lambda prediction: prediction.merit(goal), default=tried[-1])
    fused = _try(whole, goal)
    best = split if isinstance(split, Prediction) else None
    if isinstance(fused, Prediction):
        tier, score = fused.merit(goal)
        best = best if best and best.merit(goal) > (tier, CLEAR_GAIN * score) else fused
    singly = replace(whole, profile=replace(profile, step={1: profile.step[1]}), slots=1)
    singly = replace(singly, degrees=(1, 1))
    return PoolPlan(split, fused, _try(singly, goal), best)


def fewest_gpus(profile: Profile, most: int, gpu_bytes: float, goal: Goal) -> int:
    """Find the fewest GPUs that meet the goal. The caller knows that `most` GPUs meet it."""
    too_few = math.floor(goal.rate * sum(profile.seconds(stage, goal.samples) for stage in Stage))
    while most - too_few > 1:
        middle = (most + too_few) // 2
        best = plan(profile, middle, gpu_bytes, goal).best
        most, too_few = (middle, too_few) if best and best.meets(goal) else (most, middle)
    return most


def capacity(setup: Setup, samples: int = 1) -> tuple[float, SimulationResult]:
    """Measure requests per second while all workers are saturated, ignoring the start and end."""
    room = setup.sizes[Stage.DENOISER].most * min(setup.slots, setup.profile.batch + 1)
    clients = 2 * math.ceil(room / samples)
    count = max(4 * clients, 120)
    outcome = Simulator(setup).run([Arrival(0, "", samples)] * count, clients)
    # This is Little's law, applied to the requests that ran while all the clients were active.
    steady = outcome.latencies[clients : count - 2 * clients + clients // 2]
    return clients * len(steady) / sum(steady), outcome


def at_rate(setup: Setup, rate: float, samples: int = 1) -> SimulationResult:
    count = max(600 // samples, 10 * setup.gpus)
    return Simulator(setup).run(poisson(rate, count, samples))


def _try(setup: Setup, goal: Goal) -> Prediction | str:
    try:
        most, flat_out = capacity(setup, goal.samples)
    except DoesNotFit as reason:
        return str(reason)
    loaded = at_rate(setup, goal.rate, goal.samples) if goal.rate < most else None
    return Prediction(setup, most, flat_out.coordinator, loaded)


def _splits(base: Setup, goal: Goal) -> Iterator[dict[Stage, Size]]:
    """Yield the pool sizes that are worth trying.

    Each has enough encoders and decoders for their share of the work, either on GPUs of their own
    or beside the denoisers.
    """
    devices = base.gpus or base.profile.cores or 1
    seconds = {stage: base.profile.seconds(stage, goal.samples) for stage in Stage}
    share = {stage: devices * seconds[stage] / sum(seconds.values()) for stage in Stage}
    counts = ([0, max(1, math.ceil(share[stage]))] for stage in (Stage.ENCODER, Stage.DECODER))
    for encoders, decoders in itertools.islice(itertools.product(*counts), 1, None):
        apart = {0, max(encoders, decoders), encoders + decoders} if base.gpus else {0}
        for denoisers in (devices - taken for taken in sorted(apart) if taken < devices):
            yield fixed(dict(zip(Stage, (encoders, denoisers, decoders), strict=True)))


def fixed(counts: Mapping[Stage, int]) -> dict[Stage, Size]:
    return {stage: Size(count, count) for stage, count in counts.items() if count}
