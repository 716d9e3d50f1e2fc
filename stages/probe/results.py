"""What the probes find out about a model when it is loaded."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

Parameters = Mapping[str, tuple[type, ...]]
"""It maps each keyword that takes plain values to the JSON types that it accepts."""


@dataclass(frozen=True)
class SoundForm:
    rate: int
    channels: int

    def arguments(self, parameters: Collection[str]) -> dict[str, int]:
        """Some pipelines must be told the rate of the sound that they are given."""
        return {name: self.rate for name in parameters if name.endswith("_sampling_rate")}


@dataclass(frozen=True)
class Task:
    pipeline: str
    parameters: Parameters
    keywords: Mapping[str, str]
    """This gives the pipeline's keyword for each of the task's inputs."""
    needs_controlnet: bool = False
    default_size: tuple[int, int] | None = None
    """This is width and height, or None if the size follows the picture or was not found."""
    default_steps: int | None = None
    default_frames: int | None = None
    default_strength: float | None = None
    classes: int | None = None
    """This is the number of class labels, if a request must give one."""
    enlarges: int = 1
    """An upscaler multiplies the sides of its picture by this."""
    strength_rounding: str | None = None
    """This says whether `strength` times the steps is rounded "down" or "up" to whole steps."""
    takes_image_prompts: bool = False
    default_fps: float | None = None
    default_duration: float | None = None
    sound_arguments: Mapping[str, int] = field(default_factory=dict)
    """These go with a sound among the inputs."""
    batches_sound: bool = False
    """The pipeline takes a sound as a batch of one."""
    unused: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """By a worker's first stage, these are the keywords whose inputs make no difference there."""
    encodes_by_seed: bool = False
    """A later stage must then see the inputs, to tell whether another seed's encoding fits."""
    default_layers: int | None = None
    """A pipeline that takes `layers` makes so many outputs for each sample."""
    takes_alpha: bool = False


@dataclass(frozen=True)
class ControlNetKind:
    modes: int = 0
    """A union ControlNet is told which of so many kinds of picture it is given."""
    own_pipelines: bool = False


@dataclass(frozen=True)
class Interface:
    """What the model can be asked for."""

    tasks: Mapping[str, Task]
    """The first task is the plainest one of the checkpoint's own pipeline."""
    size_multiple: int = 1
    frame_multiple: int = 1
    """A video has one frame more than a multiple of this."""
    video: bool = False
    scheduler: str | None = None
    schedulers: Mapping[str, Parameters] = field(default_factory=dict)
    lora_targets: tuple[str, ...] = ()
    why_not: Mapping[str, str] = field(default_factory=dict)
    """This gives the reason for each task that failed its probe."""
    flow_shift: float | None = None
    """This is the shift of the model's own scheduler, if it is a flow-matching model."""
    lacking: Mapping[str, str] = field(default_factory=dict)
    """This gives the missing package for each scheduler that is not available."""
    controlnets: Mapping[str, ControlNetKind] = field(default_factory=dict)
    layout: str = ""
    """This is a digest of the denoisers' layers. Models with the same one share adapters."""
    latents: tuple[float, ...] = ()
    """These are the latents of a test picture, from a model that can hand its latents over."""
    sample_rate: int | None = None
    """This is the rate of the sound that the model makes, if it makes any."""
    sound_only: bool = False
    hears: SoundForm | None = None

    @property
    def makes(self) -> str:
        return "sound" if self.sound_only else "videos" if self.video else "images"

    @property
    def own(self) -> Task:
        return next(iter(self.tasks.values()))

    @property
    def pipeline(self) -> str:
        return self.own.pipeline

    @property
    def default_size(self) -> tuple[int, int] | None:
        return self.own.default_size

    @property
    def default_frames(self) -> int | None:
        return self.own.default_frames

    def reads_latents_of(self, other: "Interface") -> bool:
        """A VAE that was only tuned, as for half precision, gives nearly the same latents."""
        if not (self.latents and len(self.latents) == len(other.latents)):
            return False
        return math.dist(self.latents, other.latents) < 0.25 * math.hypot(*self.latents)

    def with_task(self, name: str, **changes: Any) -> "Interface":
        return replace(self, tasks={**self.tasks, name: replace(self.tasks[name], **changes)})

    def without(self, task: str, reason: str) -> "Interface":
        kept = {name: other for name, other in self.tasks.items() if name != task}
        return replace(self, tasks=kept, why_not={**self.why_not, task: reason})


@dataclass(frozen=True)
class Capabilities:
    """What the denoiser can safely do with the pipeline. A reason says why it cannot."""

    why_not_resume: str | None = None
    why_not_interleave: str | None = None


ULYSSES, ROWS, SAMPLES = "ulysses", "rows", "samples"


@dataclass(frozen=True)
class Ways:
    """How several denoisers can share a step.

    `ULYSSES` divides its tokens, and `ROWS` the rows that guidance gives even a lone sample.
    `SAMPLES` divides only a batch, and is named only where there is no other way.
    """

    names: tuple[str, ...] = ()
    why_none: str | None = None


@dataclass(frozen=True)
class ProbeResults:
    """What the probes have found so far. Each part is set once its stage has warmed up."""

    interface: Interface | None = None
    capabilities: Capabilities | None = None


@dataclass(frozen=True)
class DefaultSize:
    """What `--default` says of a request's size. None leaves it to the pipeline."""

    width: int | None = None
    height: int | None = None
    frames: int | None = None


@dataclass(frozen=True)
class Footprint:
    """What a model takes of a GPU, beyond what its files tell."""

    dtypes: Mapping[str, str]
    controlnet_bytes: int
    activations: Mapping[str, int]
    """This is the peak in bytes of each stage's tensors, for one sample of the default size."""
    why_unknown: str | None = None
    """This says why `activations` is empty, if it is."""
    image_prompt_bytes: Mapping[str, int] = field(default_factory=dict)
    """These are the IP-Adapters on a denoiser, and their image encoders on an encoder."""


def size_arguments(parameters: Collection[str], width: int, height: int) -> dict[str, Any]:
    """Some pipelines take only the shape from the sides, and scale it to `max_area`."""
    wanted = {"width": width, "height": height, "max_area": width * height}
    return {name: value for name, value in wanted.items() if name in parameters}
