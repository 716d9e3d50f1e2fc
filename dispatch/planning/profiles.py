"""What each stage of a model costs on one device."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from dispatch.messages import Stage


@dataclass(frozen=True)
class Profile:
    """Times are seconds: on a GPU, or with one thread of a CPU."""

    origin: str
    """Who measured it, and on what."""
    encode: float
    step: Mapping[int, float]
    """By the number of samples in the batch, up to the largest that pays."""
    decode: float
    steps: int
    setup: float = 0.0
    """What a sample costs its denoiser besides the steps."""
    weights: Mapping[Stage, float] = field(default_factory=dict)
    """In bytes."""
    cores: int | None = None
    """Of the one machine that all workers share. None for GPUs."""
    speedup: float = 1.0
    """Of a worker that has all those cores."""

    def __post_init__(self) -> None:
        if 1 not in self.step or min(self.step) < 1 or min(self.step.values()) <= 0:
            raise ValueError("step must have the seconds for a batch of 1, and all above 0")
        if min(self.encode, self.decode, self.setup, *self.weights.values()) < 0:
            raise ValueError("encode, decode, setup and weights cannot be negative")
        if min(self.steps, self.cores or 1) < 1 or self.speedup <= 0:
            raise ValueError("steps and cores must be at least 1, and speedup above 0")

    @property
    def batch(self) -> int:
        return max(self.step)

    def step_seconds(self, samples: int) -> float:
        """Between two batches that were measured, on the straight line."""
        below = max(size for size in self.step if size <= samples)
        above = min(size for size in self.step if size >= samples)
        share = (samples - below) / (above - below or 1)
        return self.step[below] + share * (self.step[above] - self.step[below])

    def seconds(self, stage: Stage, samples: int = 1) -> float:
        """Of a busy worker's time, for a job."""
        if stage is Stage.DENOISER:
            return samples * (self.setup + self.steps * self.step[self.batch] / self.batch)
        return self.encode if stage is Stage.ENCODER else samples * self.decode
