"""What a pipeline has made for one sample, before any compression."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from stages.media.files import LocalFile

_SOUNDS = ("audios", "audio", "sound")
"""Pipelines' outputs have their sound under these names."""
_VERDICTS = ("nsfw_content_detected", "nsfw_detected", "watermark_detected")


class Frames:
    """A video's frames in 8 bits. They are on the disk, so that its length takes no memory."""

    ndim, nbytes = 4, 0

    def __init__(self) -> None:
        self.shape: tuple[int, ...] = (0,)
        self._file = LocalFile.anonymous()

    def extend(self, frames: np.ndarray) -> None:
        """`frames` have the shape (frames, height, width, channels), and values from 0 to 1."""
        self._file.write(self._file.size, to_levels(_finite(frames)).tobytes())
        self.shape = len(self) + len(frames), *frames.shape[1:]

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: int) -> np.ndarray:
        size = int(np.prod(self.shape[1:]))
        return np.frombuffer(self._file.read(index * size, size), np.uint8).reshape(self.shape[1:])

    def __iter__(self) -> Iterator[np.ndarray]:
        return map(self.__getitem__, range(len(self)))


@dataclass(frozen=True, eq=False)
class Made:
    pictures: Sequence[np.ndarray | Frames] = ()
    """Each is an output of its own, of shape ([frames,] height, width, channels)."""
    sound: np.ndarray | None = None
    """It has the shape (channels, samples)."""
    flagged: bool = False
    """The pipeline's own safety checker has objected, and done as it does in diffusers."""

    @classmethod
    def of(cls, output: Any) -> "Made":
        """Take a stock pipeline's output apart."""
        first = next(iter(output), None) if isinstance(output, Mapping) else None
        sounds = (getattr(output, name, None) for name in _SOUNDS)
        sound = next((_samples(one) for one in sounds if one is not None), None)
        if first in _SOUNDS:
            return cls((), sound)
        if isinstance(spooled := getattr(output[0], "spooled", None), Frames):
            return cls([spooled], sound)
        array = pixels(output)
        if first == "images" and array.ndim == 5:  # These are the layers of one picture.
            array = array[0]
        elif first == "video" and array.ndim == 4:
            array = array[None]
        return cls(list(array), sound, any(any(getattr(output, n, None) or ()) for n in _VERDICTS))

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in (*self.pictures, self.sound) if part is not None)

    @property
    def kind(self) -> str:
        if not self.pictures:
            return "sound"
        if self.pictures[0].ndim == 3:
            return "image"
        return "video" if self.sound is None else "video with sound"

    def difference(self, other: "Made") -> float:
        """Give the largest one, out of 255. A sound's scale is from silence to its peak."""
        ours, theirs = self.arrays(), other.arrays()
        if [array.shape for array in ours] != [array.shape for array in theirs]:
            return 255
        errors = [float(np.abs(a - b).max()) for a, b in zip(ours, theirs, strict=True)]
        if other.sound is not None:
            errors[-1] /= float(np.abs(other.sound).max()) or 1
        return 255 * max(errors)

    def arrays(self) -> list[np.ndarray]:
        arrays = [np.stack([*p]) / 255 if isinstance(p, Frames) else p for p in self.pictures]
        return arrays if self.sound is None else [*arrays, self.sound]


def pixels(output: Any) -> np.ndarray:
    """Give the first array in a stock pipeline's output. A picture's values are from 0 to 1."""
    array = np.asarray(output[0])
    return _finite(array / np.float32(255) if array.dtype == np.uint8 else array)


def latents(output: Any) -> Made:
    """Give the latents in a stock pipeline's output. Float32 holds those of any dtype exactly."""
    return Made(list(output[0].float().cpu().numpy()))


def to_levels(values: np.ndarray) -> np.ndarray:
    return values if values.dtype == np.uint8 else (values * 255).round().astype(np.uint8)


def _samples(sound: Any) -> np.ndarray:
    """A pipeline gives a batch of one, and may leave out the channels of a mono sound."""
    array = sound if isinstance(sound, np.ndarray) else sound.float().cpu().numpy()
    return _finite(array.reshape(-1, array.shape[-1]))


def _finite(array: np.ndarray) -> np.ndarray:
    if not np.isfinite(array).all():
        raise FloatingPointError("the model produced NaN; try other settings, or another dtype")
    return array
