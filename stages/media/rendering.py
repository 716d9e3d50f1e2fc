"""From a pipeline's output to a file's bytes."""

import io
import json
import os
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image, ImageOps
from PIL.PngImagePlugin import PngInfo

from stages.media.uploads import Upload

# Only videos import PyAV, so that a GPU can be tested on a machine without it.
if TYPE_CHECKING:
    from av import VideoFrame

CONTENT_TYPES = {"png": "image/png", "jpeg": "image/jpeg", "webp": "image/webp", "mp4": "video/mp4"}
LATENTS = "latents"
"""This format is for the next phase of a job, and never for its outputs."""

_SAVE_OPTIONS: dict[str, dict[str, Any]] = {
    # Level 1 is several times faster than the default, and lossless all the same.
    "png": {"compress_level": 1},
    "jpeg": {"quality": 95},
    "webp": {"quality": 95},
}
_H264_OPTIONS = {
    "crf": "17",
    "preset": "veryfast",
    # PyAV converts with this matrix. Players would otherwise guess one from the size.
    "colorspace": "smpte170m",
    "color_primaries": "bt709",
    "color_trc": "bt709",
    "color_range": "tv",
}


@dataclass(frozen=True)
class OutputSpec:
    """The file that was asked for. A side or a length of None is kept as the model made it."""

    format: str = "png"
    width: int | None = None
    height: int | None = None
    frames: int | None = None
    fps: float = 16
    settings: Mapping[str, Any] | None = None
    """A PNG carries these as JSON in the text chunk `triptych`."""
    stretch: bool = False
    """If this is set, the output is scaled and not cropped, because its upload was scaled too."""
    unmasked: tuple[Upload, Upload] | None = None
    """These are a picture and a mask. The picture is pasted back outside the mask."""
    planned: tuple[int, int] | None = None
    """The pipeline was given this size. Any other is scaled, as a crop would lose the edges."""

    def with_seed(self, seed: int) -> "OutputSpec":
        """The settings of a chain have their seeds already, of which this is the last phase's."""
        if not self.settings or "then" in self.settings:
            return self
        return replace(self, settings={**self.settings, "seed": seed})

    @property
    def warnings(self) -> list[str]:
        if self.format == "mp4" and any(side and side % 2 for side in (self.width, self.height)):
            return ["a video with an odd side is H.264 4:4:4, which not every player can show"]
        return []

    def warnings_about(self, array: np.ndarray) -> list[str]:
        made = array.shape[-2], array.shape[-3]
        if self.planned in (None, made) or self.format == LATENTS:
            return []
        return [f"size: the pipeline chose {made[0]}x{made[1]}, which was scaled to fit"]


@dataclass(frozen=True)
class Media:
    data: bytes
    content_type: str
    width: int
    height: int

    @property
    def nbytes(self) -> int:
        return len(self.data)


def pixels(output: Any) -> np.ndarray:
    """Give the first array in a stock pipeline's output, with values from 0 to 1."""
    array = np.asarray(output[0])
    if array.dtype == np.uint8:
        array = array / np.float32(255)
    if not np.isfinite(array).all():
        raise FloatingPointError("the model produced NaN; try other settings, or another dtype")
    return array


def latents(output: Any) -> np.ndarray:
    """Give the latents in a stock pipeline's output. Float32 holds those of any dtype exactly."""
    array: np.ndarray = output[0].float().cpu().numpy()
    return array


def warnings(output: Any) -> list[str]:
    flagged = any(getattr(output, "nsfw_content_detected", None) or ())
    return ["the model's safety checker blacked out an image"] if flagged else []


def render(array: np.ndarray, spec: OutputSpec) -> Media:
    """Encode an array of shape ([frames,] height, width, channels).

    Surplus frames are dropped from a video's end. In an image format, its middle frame is used.
    """
    if spec.format == LATENTS:
        np.save(file := io.BytesIO(), array)
        return Media(file.getvalue(), "application/x-npy", 0, 0)
    frames = (array if array.ndim == 4 else array[None])[: spec.frames]
    if spec.format != "mp4":
        frames = frames[len(frames) // 2][None]
    made = frames.shape[2], frames.shape[1]
    size = spec.width or made[0], spec.height or made[1]
    if spec.stretch:
        images = (_image(frame).resize(size, Image.Resampling.LANCZOS) for frame in frames)
    elif spec.planned and spec.planned != made:
        size = spec.width or spec.planned[0], spec.height or spec.planned[1]
        images = (ImageOps.fit(_image(frame), size, Image.Resampling.LANCZOS) for frame in frames)
    else:
        size = min(size[0], made[0]), min(size[1], made[1])
        left, top = (made[0] - size[0]) // 2, (made[1] - size[1]) // 2
        images = (_image(frame[top : top + size[1], left : left + size[0]]) for frame in frames)
    if spec.unmasked:
        picture, mask = (upload.open() for upload in spec.unmasked)
        # Lanczos would make a mask ring, and so let a trace through far from its edge.
        picture = picture.resize(size, Image.Resampling.LANCZOS)
        mask = mask.resize(size, Image.Resampling.BOX)
        images = (Image.composite(image.convert("RGB"), picture, mask) for image in images)
    if spec.format == "mp4":
        data = _video(images, size, spec.fps)
    else:
        data = _still(next(images), spec.format, spec.settings)
    return Media(data, CONTENT_TYPES[spec.format], *size)


def thumbnail(video: os.PathLike[str]) -> bytes:
    """Give the video's first frame as WebP."""
    import av

    with av.open(os.fspath(video)) as container:
        return _still(Image.fromarray(levels_of(next(container.decode(video=0)))), "webp")


def levels_of(frame: "VideoFrame") -> np.ndarray:
    """Convert it to RGB. The frame's own method keeps threads that hang a later fork by Ray."""
    from av.video.reformatter import VideoReformatter

    return VideoReformatter().reformat(frame, format="rgb24", threads=1).to_ndarray()


def _image(frame: np.ndarray) -> Image.Image:
    levels = (frame * 255).round().astype(np.uint8)
    return Image.fromarray(levels[..., 0] if levels.shape[-1] == 1 else levels)


def _still(image: Image.Image, format: str, settings: Mapping[str, Any] | None = None) -> bytes:
    file, chunks = io.BytesIO(), PngInfo()
    if settings:
        chunks.add_text("triptych", json.dumps(settings, sort_keys=True))
    if format == "jpeg":
        image = image.convert("RGB")
    image.save(file, format, pnginfo=chunks, **_SAVE_OPTIONS[format])
    return file.getvalue()


def _video(images: Iterable[Image.Image], size: tuple[int, int], fps: float) -> bytes:
    import av

    # 1001 is the denominator of television's rates.
    (width, height), rate = size, Fraction(fps).limit_denominator(1001)
    # To put the index first, so that playing can start at once, FFmpeg opens the file by name.
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "video.mp4")
        with av.open(str(path), "w", options={"movflags": "+faststart"}) as container:
            stream = container.add_stream("libx264", rate, options=dict(_H264_OPTIONS))
            stream.width, stream.height = width, height
            # 4:2:0, which everything plays, keeps one colour for two by two pixels.
            stream.pix_fmt = "yuv444p" if width % 2 or height % 2 else "yuv420p"
            for image in images:
                container.mux(stream.encode(av.VideoFrame.from_image(image)))
            container.mux(stream.encode())
        return path.read_bytes()
