"""What the coordinator and a worker say to each other. Tensors travel beside it, by reference."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from PIL import Image

from engine.errors import JobError
from stages.checkpoint import Checkpoint
from stages.media.rendering import OutputSpec
from stages.media.uploads import Upload
from stages.options import Options
from stages.recipe import Recipe


class DevicePoisoned(Exception):
    """Ends a worker's progress stream. Its process must be replaced."""


@dataclass(frozen=True)
class Identity:
    device: str
    """`cpu`, or `cuda:N` as the machine numbers its GPUs."""
    memory: int
    best_dtype: str
    free: int | None = None
    """Of a GPU's memory."""


@dataclass(frozen=True)
class LoadSpec:
    """All that a worker needs to load its part of a model."""

    id: str
    checkpoint: Checkpoint
    stages: frozenset[str]
    options: Options
    whole: bool
    keys: Mapping[str, str]


@dataclass(frozen=True)
class Input:
    """A picture among a pipeline's arguments. It travels as its file, which is far smaller."""

    upload: Upload
    size: tuple[int, int] | None

    def open(self) -> Image.Image:
        image = self.upload.open()
        return image.resize(self.size, Image.Resampling.LANCZOS) if self.size else image


@dataclass(frozen=True)
class Assignment:
    attempt: int
    model: str
    load_spec: LoadSpec | None
    """For a worker of a shared pool that may not have met the model yet."""
    arguments: Mapping[str, Any]
    recipe: Recipe
    seed: int
    output_spec: OutputSpec
    source_bytes: int
    """How much there is to fetch first."""
    pass_order: tuple[float, ...]
    threads: int | None
    """For the worker from now on. None leaves them as they are."""
    memory_kills: int = 0
    previews: int = 0
    sharing: bool = True
    """Whether it may take turns with other samples while it is encoded or decoded."""
    preview: bool = False


@dataclass(frozen=True)
class WorkerStats:
    """What `/status` shows of a worker's last probe."""

    model_share: float = 0.0
    """Of the time since the probe before, how much was spent in denoiser calls."""
    compiling: bool = False
    compiled_calls: int = 0
    compile_error: str | None = None
    loras: int = 0
    """How many sets of LoRAs it has loaded."""
    lora_bytes: int = 0
    busy_seconds: float = 0.0
    batches: dict[int, int] = field(default_factory=dict)
    """How many denoiser passes served each number of samples."""
    cache_hits: int = 0
    cache_misses: int = 0
    memory_bytes: int = 0
    """What torch has taken of its GPU, or else the resident size of its process."""


@dataclass(frozen=True)
class Progress:
    attempt: int
    step: int
    steps: int
    tokens: int


@dataclass(frozen=True)
class Header:
    """The small half of a hand-out's result, and the only half that the coordinator reads."""

    error: JobError | None = None
    paused: bool = False
    seconds: float = 0.0
    step: int = 0
    steps: int = 0
    tokens: int | None = None
    warnings: tuple[str, ...] = ()
    size: int = 0
    """Of the other half, in bytes."""
    tensors_lost: bool = False
    shared: bool = False
    """Memory ran out on a GPU that another process is using too."""
