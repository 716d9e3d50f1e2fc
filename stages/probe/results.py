"""What the trials at load time find out about a model."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

Parameters = Mapping[str, tuple[type, ...]]
"""The keywords that take plain values, each with the Python types of JSON that it accepts."""

TASK_INPUTS = {
    "text": (),
    "image": ("image",),
    "mask": ("image", "mask_image"),
    "control": ("control_image",),
    "control+image": ("image", "control_image"),
    "control+mask": ("image", "mask_image", "control_image"),
}
"""A task is known by the pictures that a request comes with."""


@dataclass(frozen=True)
class Task:
    pipeline: str
    parameters: Parameters
    keywords: Mapping[str, str]
    """What the pipeline calls each of the task's pictures."""
    needs_controlnet: bool = False
    default_size: tuple[int, int] | None = None
    """Width and height. None if it follows the picture, or could not be seen."""
    default_steps: int | None = None
    default_frames: int | None = None
    default_strength: float | None = None
    classes: int | None = None
    """How many class labels there are, if a request must give one."""
    enlarges: int = 1
    """By how much an upscaler multiplies the sides of its picture."""
    strength_rounding: str | None = None
    """Whether `strength` times the steps is rounded "down" or "up" to those that it takes."""


@dataclass(frozen=True)
class Interface:
    """What the model can be asked for."""

    tasks: Mapping[str, Task]
    """The first is the plainest one of the checkpoint's own pipeline."""
    size_multiple: int = 1
    frame_multiple: int = 1
    """A video has one frame more than a multiple of this."""
    video: bool = False
    scheduler: str | None = None
    schedulers: Mapping[str, Parameters] = field(default_factory=dict)
    lora_targets: tuple[str, ...] = ()
    why_not: Mapping[str, str] = field(default_factory=dict)
    """For the tasks that were tried, and failed."""
    flow_shift: float | None = None
    """That of its own scheduler, if it is a flow-matching model."""
    lacking: Mapping[str, str] = field(default_factory=dict)
    """Schedulers that are not there, each with the package that it needs."""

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

    def without(self, task: str, reason: str) -> "Interface":
        kept = {name: other for name, other in self.tasks.items() if name != task}
        return replace(self, tasks=kept, why_not={**self.why_not, task: reason})


@dataclass(frozen=True)
class Capabilities:
    """What the denoiser can safely do with the pipeline. A reason says why it cannot."""

    why_not_resume: str | None = None
    why_not_interleave: str | None = None


@dataclass(frozen=True)
class ProbeResults:
    """Each part is there once a worker that holds the stage to find it has warmed up."""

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
    """The most bytes of tensors that each stage holds for one sample of the default size."""
    why_unknown: str | None = None
    """Why there are no activations."""


def size_arguments(parameters: Collection[str], width: int, height: int) -> dict[str, Any]:
    """Some pipelines take only the shape from the sides, and scale it to `max_area`."""
    wanted = {"width": width, "height": height, "max_area": width * height}
    return {name: value for name, value in wanted.items() if name in parameters}
