"""What the coordinator and a worker say to each other. Tensors travel beside it, by reference."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from pathlib import Path
from typing import Any

from dispatch.messages import Metered
from engine.errors import JobError
from stages.checkpoint import Checkpoint
from stages.media.files import Content, LocalFile
from stages.media.inputs import files_in, with_contents
from stages.media.rendering import OutputSpec
from stages.moderation.policy import Moderation
from stages.options import BatchSize, Options
from stages.recipe import Lora, Recipe


class DevicePoisoned(Exception):
    """The worker's process can no longer compute on its device."""


@dataclass(frozen=True)
class Identity:
    device: str
    """`cpu`, or `cuda:N` as the machine numbers its GPUs, or `cuda:N,M` for several."""
    memory: int
    best_dtype: str
    free: int | None = None
    """The free memory, if the device is a GPU."""


@dataclass(frozen=True)
class LoadSpec:
    """All that a worker needs to load its part of a model."""

    id: str
    checkpoint: Checkpoint
    stages: frozenset[str]
    options: Options
    whole: bool
    keys: Mapping[str, str]
    moderation: Moderation | None = None


@dataclass(frozen=True, kw_only=True)
class Assignment:
    """One hand-out, as its worker gets it."""

    attempt: int
    model: str
    load_spec: LoadSpec | None
    """It is sent to a worker of a shared pool, which may not have loaded the model yet."""
    arguments: Mapping[str, Any]
    recipe: Recipe
    seed: int
    output_spec: OutputSpec
    source_bytes: int
    """How much there is to fetch first."""
    pass_order: tuple[float, ...] = ()
    threads: int | None
    """How many threads the worker is to use from now on. None means no change."""
    memory_kills: int = 0
    previews: int = 0
    sharing: bool = True
    """Whether it may take turns with other samples while it is encoded or decoded."""
    preview: bool = False
    moderated: bool = False

    @property
    def files(self) -> list[LocalFile]:
        """Give the inputs that are on the serving machine's disk."""
        sent = (*files_in(self.arguments), *(self.output_spec.unmasked or ()))
        return [*dict.fromkeys(file.data for file in sent if isinstance(file.data, LocalFile))]

    def with_contents(self, change: Callable[[Content], Content]) -> "Assignment":
        spec, arguments = self.output_spec, with_contents(self.arguments, lambda _, d: change(d))
        if spec.unmasked:
            picture, mask = (replace(file, data=change(file.data)) for file in spec.unmasked)
            spec = replace(spec, unmasked=(picture, mask))
        return replace(self, arguments=arguments, output_spec=spec)

    def with_copies(self, copies: Mapping[Any, LocalFile]) -> "Assignment":
        """Put a worker's own copies in the place of the serving machine's files."""
        loras = tuple(copy_of(lora, copies) for lora in self.recipe.loras)
        copied = self.with_contents(lambda data: copies.get(data, data))
        return replace(copied, recipe=replace(self.recipe, loras=loras))

    def as_preview(self, source_bytes: int) -> "Assignment":
        """A preview is a still picture, and must take nothing from the real work."""
        form = self.output_spec.format if self.output_spec.format in ("png", "webp") else "jpeg"
        still = replace(self, output_spec=replace(self.output_spec, settings=None, format=form))
        still = replace(still, recipe=replace(self.recipe, gives_latents=False))
        modest = replace(still, pass_order=(math.inf,), threads=1, previews=0)
        return replace(modest, source_bytes=source_bytes, preview=True)


@dataclass(frozen=True)
class WorkerStats:
    """What `/status` shows of a worker's last heartbeat."""

    model_share: float = 0.0
    """The share of the time since the last heartbeat that was spent in denoiser calls."""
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
    resident_bytes: int | None = None
    """How many bytes of its weights are on its devices, unless they all are."""
    batch_size: BatchSize | None = None
    """What a denoiser has learned about its batch size, unless that is fixed."""
    why_alone: str | None = None
    """The latest reason why a denoiser could not use the peers that it was lent."""


@dataclass(frozen=True, kw_only=True)
class Receipt:
    """Describes a payload: the work, the cursor or the file that a worker has made."""

    step: int = 0
    steps: int = 0
    size: int = 0
    """The payload's size in bytes."""
    seconds: float = 0.0
    tokens: int | None = None
    warnings: tuple[str, ...] = ()
    paused: bool = False
    parallel: int = 1
    """The most workers that shared one of the sample's steps."""
    metered: Metered | None = None


@dataclass(frozen=True)
class Failure:
    error: JobError
    device_is_shared: bool = False
    """Memory ran out on a GPU that another process is using too."""
    metered: Metered | None = None


class Restart(Enum):
    """Why a sample must start again from its seed."""

    TENSORS_LOST = auto()
    STALE_ENCODING = auto()
    """It was given another seed's encoding, and the pipeline's encoding depends on the seed."""


@dataclass(frozen=True)
class Lacking:
    """The worker is on another machine, and must be sent these files first."""

    files: tuple[LocalFile, ...]


def file_of(lora: Lora) -> LocalFile:
    return LocalFile(str(lora.path))


def copy_of(lora: Lora, copies: Mapping[Any, LocalFile]) -> Lora:
    return replace(lora, path=Path(copies.get(file_of(lora), lora.path)))


Header = Receipt | Failure | Restart
"""The small half of a hand-out's result, and the only half that the coordinator reads."""
