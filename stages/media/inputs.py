"""A pipeline's arguments that travel as their files, and are opened by the worker.

An input that has no data opens as a blank of the same size. That is for a stage whose result
does not depend on it, but whose pipeline still looks at it.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from PIL import Image

from stages.errors import BadRequest, one_line
from stages.media.clips import Clip, Recording
from stages.media.fields import field_for
from stages.media.files import Content, SentFile
from stages.media.uploads import Latents, Upload


class BlankFrames(list[Image.Image]):
    """A video whose frames are all the same."""


@dataclass(frozen=True, eq=False)
class Waveform:
    """Sound as an argument. Pipelines take a tensor, which only the model's thread is to make."""

    samples: np.ndarray

    def __deepcopy__(self, _: object) -> "Waveform":
        return self

    def tensor(self, pipeline: Any, device: Any) -> Any:
        import torch

        dtype = getattr(getattr(pipeline, "vae", None), "dtype", None)
        return torch.tensor(self.samples, dtype=dtype, device=device)


@dataclass(frozen=True)
class Input(ABC):
    file: SentFile

    @abstractmethod
    def open(self) -> Any: ...


@dataclass(frozen=True)
class PictureInput(Input):
    file: Upload
    size: tuple[int, int] | None
    with_alpha: bool = False

    def open(self) -> Any:
        if isinstance(self.file, Latents):
            return self.file.tensor()
        if not self.file.data:
            size = self.size or (self.file.width, self.file.height)
            colours = "RGBA" if self.with_alpha else "RGB"
            return Image.new("L" if self.file.is_mask else colours, size)
        image = self.file.open(self.with_alpha)
        return image.resize(self.size, Image.Resampling.LANCZOS) if self.size else image


@dataclass(frozen=True)
class VideoInput(Input):
    file: Clip
    size: tuple[int, int]
    times: Sequence[float]
    most_pixels: int
    is_mask: bool = False

    def open(self) -> list[Image.Image]:
        mode = "L" if self.is_mask else "RGB"
        if not self.file.data:
            return BlankFrames([Image.new(mode, self.size)] * len(self.times))
        return [f.convert(mode) for f in self.file.frames(self.times, self.size, self.most_pixels)]


@dataclass(frozen=True)
class SoundInput(Input):
    file: Recording
    rate: int
    channels: int
    batched: bool

    def open(self) -> Waveform:
        if self.file.data:
            samples = self.file.samples(self.rate, self.channels)
        else:
            samples = np.zeros((self.channels, self.file.length(self.rate)), np.float32)
        return Waveform(samples[None] if self.batched else samples)


def holds_input(value: Any) -> bool:
    return isinstance(value[0] if isinstance(value, list) and value else value, Input)


def files_in(arguments: Mapping[str, Any]) -> Iterator[SentFile]:
    for value in filter(holds_input, arguments.values()):
        yield from (given.file for given in (value if isinstance(value, list) else [value]))


def open_all(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Raise `BadRequest` for damage that shows only when a whole file is decoded."""

    def open_one(keyword: str, given: Input) -> Any:
        try:
            return given.open()
        except FileNotFoundError:
            raise BadRequest(field_for(keyword), "its upload has been deleted") from None
        except MemoryError:
            raise
        except Exception as error:  # Each decoder raises errors of its own kinds.
            problem = getattr(error, "strerror", None) or one_line(error)
            raise BadRequest(field_for(keyword), f"the file is damaged: {problem}") from None

    return _changed(arguments, open_one)


def with_contents(
    arguments: Mapping[str, Any], change: Callable[[str, Content], Content]
) -> dict[str, Any]:
    """Give the arguments with `change(keyword, data)` as each file's data. Latents stay."""

    def changed(keyword: str, given: Input) -> Input:
        if isinstance(given.file, Latents):
            return given
        return replace(given, file=replace(given.file, data=change(keyword, given.file.data)))

    return _changed(arguments, changed)


def blank_like(value: Any) -> Any:
    """Give what an input without data would open as, in place of one that has been opened."""
    if isinstance(value, Waveform):
        return Waveform(np.zeros_like(value.samples))
    if isinstance(value, list):
        return BlankFrames([blank_like(value[0])] * len(value))
    return Image.new(value.mode, value.size)


def with_tensors(arguments: Mapping[str, Any], pipeline: Any, device: Any) -> dict[str, Any]:
    return {
        name: value.tensor(pipeline, device) if isinstance(value, Waveform) else value
        for name, value in arguments.items()
    }


def _changed(arguments: Mapping[str, Any], change: Callable[[str, Input], Any]) -> dict[str, Any]:
    def changed(keyword: str, value: Any) -> Any:
        if isinstance(value, list):
            return [change(keyword, item) for item in value]
        return change(keyword, value)

    return {k: changed(k, value) if holds_input(value) else value for k, value in arguments.items()}
