"""What each stage of a model costs on one device."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from dispatch.messages import Stage


@dataclass(frozen=True)
class Profile:
    """The measured costs of one model. Times are seconds on a GPU, or on one thread of a CPU."""

    origin: str
    """Who measured it, and on what."""
    encode: float
    step: Mapping[int, float]
    """The time of a step for each batch size, up to the largest batch that is worth running."""
    decode: float
    steps: int
    setup: float = 0.0
    """What a sample costs its denoiser besides the steps."""
    weights: Mapping[Stage, float] = field(default_factory=dict)
    """The size of each stage's weights, in bytes."""
    cores: int | None = None
    """The cores of the one machine that all workers share, or None for a GPU's profile."""
    speedup: float = 1.0
    """How many times faster a worker runs when it has all those cores."""
    parallel: Mapping[int, float] = field(default_factory=dict)
    """How many times faster a step is when so many denoisers share it."""
    tokens: int = 1
    """The size of a sample, beside those of the other profiles in one simulation."""

    def __post_init__(self) -> None:
        if 1 not in self.step or min(self.step) < 1 or min(self.step.values()) <= 0:
            raise ValueError("step must have the seconds for a batch of 1, and all above 0")
        if min(self.encode, self.decode, self.setup, *self.weights.values()) < 0:
            raise ValueError("encode, decode, setup and weights cannot be negative")
        if min(self.steps, self.cores or 1) < 1 or self.speedup <= 0:
            raise ValueError("steps and cores must be at least 1, and speedup above 0")
        if min((self.tokens + 1, *self.parallel)) < 2 or min((1, *self.parallel.values())) <= 0:
            raise ValueError("tokens must be at least 1, and parallel above 0 for degrees from 2")

    @property
    def batch(self) -> int:
        return max(self.step)

    def step_seconds(self, samples: int, degree: int = 1) -> float:
        """Return the time of a step. More denoisers than were measured gain nothing more."""
        speeds = {1: 1.0, **self.parallel}
        return _interpolated(self.step, samples) / _interpolated(speeds, min(degree, max(speeds)))

    def seconds(self, stage: Stage, samples: int = 1) -> float:
        """Return how much of a busy worker's time one job takes in this stage."""
        if stage is Stage.DENOISER:
            return samples * (self.setup + self.steps * self.step[self.batch] / self.batch)
        return self.encode if stage is Stage.ENCODER else samples * self.decode


def _interpolated(points: Mapping[int, float], at: int) -> float:
    below, above = max(x for x in points if x <= at), min(x for x in points if x >= at)
    return points[below] + (at - below) / (above - below or 1) * (points[above] - points[below])
