"""From what a pipeline has made to the files that were asked for."""

import io
import json
import math
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from PIL import Image, ImageOps
from PIL.PngImagePlugin import PngInfo

from stages.media.clips import levels_of
from stages.media.containers import SOUND_CODECS, as_fraction, write_sound, write_video
from stages.media.files import LocalFile
from stages.media.made import Frames, Made, to_levels
from stages.media.provenance import SourceType
from stages.media.uploads import Upload, on_white

CONTENT_TYPES = {
    "png": "image/png",
    "jpeg": "image/jpeg",
    "webp": "image/webp",
    "mp4": "video/mp4",
    "wav": "audio/wav",
    "flac": "audio/flac",
    "mp3": "audio/mpeg",
}
FORMAT_OF = {content_type: name for name, content_type in CONTENT_TYPES.items()}
LATENTS = "latents"
"""This format is for the next phase of a job, and never for its outputs."""
LARGE_BYTES = 2**21
"""A video or a sound above this size is not read into memory, unless somebody waits for it."""
LEAST_SAMPLED = 8
"""A moderator sees one frame for each second of a video, and at least this many."""

_SAVE_OPTIONS: dict[str, dict[str, Any]] = {
    # Level 1 is several times faster than the default, and lossless all the same.
    "png": {"compress_level": 1},
    "jpeg": {"quality": 95},
    "webp": {"quality": 95},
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
    planned_frames: int | None = None
    """A pipeline that makes more frames than this goes on from a video, and they are all kept."""
    sample_rate: int = 0
    on_disk: bool = False
    """If this is set, a large file stays on the disk."""
    source_type: SourceType | None = None
    withheld: bool = False
    """A moderator has flagged an earlier phase's picture, so this output is black."""

    @property
    def is_seen(self) -> bool:
        return self.format not in (LATENTS, *SOUND_CODECS)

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

    def warnings_about(self, made: Made) -> Iterator[str]:
        if self.format == LATENTS:
            return
        if made.flagged:
            yield "the model's safety checker blacked out an image"
        if made.pictures and self.format not in SOUND_CODECS:
            height, width, channels = made.pictures[0].shape[-3:]
            if channels == 4 and self.format == "jpeg":
                yield "output_format: a JPEG has no transparency, so the picture is on white"
            if self.planned not in (None, (width, height)):
                yield f"size: the pipeline chose {width}x{height}, which was scaled to fit"
        heard = made.sound is not None and self.format not in _SAVE_OPTIONS
        if heard and (peak := max(np.max(made.sound), -np.min(made.sound))) > 1:  # type: ignore[arg-type]
            yield f"the sound is clipped, as it reaches {peak:.2g} times a file's full scale"


@dataclass(frozen=True)
class Media:
    data: bytes
    content_type: str
    width: int
    height: int
    duration: float | None = None
    file: LocalFile | None = None
    """A large one can be here, in place of `data`."""
    frames: int | None = None
    flagged: bool = False
    withheld: bool = False
    """It is black because of a moderator, and not only of the pipeline's own checker."""


@dataclass(frozen=True)
class Rendered:
    """One sample's outputs."""

    outputs: tuple[Media, ...]

    @property
    def nbytes(self) -> int:
        return sum(len(media.data) for media in self.outputs)


def render_all(made: Made, spec: OutputSpec, withheld: Collection[int] = ()) -> Rendered:
    """The outputs at the places in `withheld` are black, and silent."""
    if spec.format not in SOUND_CODECS:
        outputs = []
        for place, array in enumerate(made.pictures):
            black = spec.withheld or place in withheld
            media = render(array, replace(spec, withheld=black), None if black else made.sound)
            outputs.append(replace(media, flagged=black or made.flagged, withheld=black))
        return Rendered(tuple(outputs))
    if made.sound is None:
        raise ValueError("the pipeline made no sound with these arguments")
    tags = spec.source_type.tags(spec.format) if spec.source_type else {}
    file = write_sound(made.sound, spec.sample_rate, spec.format, tags)
    return Rendered((_timed(file, spec, (0, 0), made.sound.shape[1] / spec.sample_rate),))


def render(array: np.ndarray | Frames, spec: OutputSpec, sound: np.ndarray | None = None) -> Media:
    """Encode an array of shape ([frames,] height, width, channels)."""
    if spec.format == LATENTS:
        np.save(buffer := io.BytesIO(), np.asarray(array))
        return Media(buffer.getvalue(), "application/x-npy", 0, 0)
    size, images = _shown(array, chosen := _chosen(array, spec), spec)
    if spec.withheld:
        images = (Image.new("RGB", size) for _ in chosen)
    if spec.format != "mp4":
        data = _still(next(images), spec.format, spec.settings, spec.source_type)
        return Media(data, CONTENT_TYPES[spec.format], *size)
    file = write_video(images, size, spec.fps, sound, spec.sample_rate)
    media = _timed(file, spec, size, float(len(chosen) / as_fraction(spec.fps)))
    return replace(media, frames=len(chosen))


def sampled(array: np.ndarray | Frames, spec: OutputSpec) -> Iterator[Image.Image]:
    """Give the picture as `render` would encode it, or a video's frames from first to last."""
    chosen = _chosen(array, spec)
    count = min(len(chosen), max(LEAST_SAMPLED, math.ceil(len(chosen) / spec.fps) + 1))
    places = np.linspace(chosen[0], chosen[-1], count).round().astype(int)
    for image in _shown(array, places.tolist(), spec)[1]:
        # A viewer shows it on a background, but what lies under transparent pixels can be had too.
        yield from (on_white(image), image.convert("RGB")) if image.mode == "RGBA" else (image,)


def thumbnail(video: LocalFile) -> bytes:
    """Give the video's first frame as WebP, which says that it is generated."""
    import av

    with av.open(os.fspath(video)) as container:
        first = Image.fromarray(levels_of(next(container.decode(video=0))))
    return _still(first, "webp", None, SourceType.GENERATED)


def _chosen(array: np.ndarray | Frames, spec: OutputSpec) -> range:
    """Surplus frames are dropped from a video's end. An image format gets its middle frame."""
    count = len(array) if array.ndim == 4 else 1
    if count <= (spec.planned_frames or count):
        count = min(count, spec.frames or count)
    return range(count) if spec.format == "mp4" else range(count // 2, count // 2 + 1)


def _shown(
    array: np.ndarray | Frames, places: Iterable[int], spec: OutputSpec
) -> tuple[tuple[int, int], Iterator[Image.Image]]:
    frames: Any = array if array.ndim == 4 else [array]
    return _fitted((frames[i] for i in places), (array.shape[-2], array.shape[-3]), spec)


def _fitted(
    frames: Iterable[np.ndarray], made: tuple[int, int], spec: OutputSpec
) -> tuple[tuple[int, int], Iterator[Image.Image]]:
    """Give the output's size, and the frames at that size."""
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
    return size, images


def _timed(file: LocalFile, spec: OutputSpec, size: tuple[int, int], duration: float) -> Media:
    if spec.source_type:
        spec.source_type.append_to(file, spec.format)
    media = Media(b"", CONTENT_TYPES[spec.format], *size, round(duration, 6), file)
    stays = spec.on_disk and file.size > LARGE_BYTES
    return media if stays else replace(media, data=file.read(), file=None)


def _image(frame: np.ndarray) -> Image.Image:
    levels = to_levels(frame)
    return Image.fromarray(levels[..., 0] if levels.shape[-1] == 1 else levels)


def _still(
    image: Image.Image, format: str, settings: Mapping[str, Any] | None, source: SourceType | None
) -> bytes:
    file, chunks, xmp = io.BytesIO(), PngInfo(), source.xmp if source else b""
    if settings:
        chunks.add_text("triptych", json.dumps(settings, sort_keys=True))
    if xmp:
        chunks.add_itxt("XML:com.adobe.xmp", xmp.decode())
    if format == "jpeg":
        image = on_white(image).convert("RGB")
    image.save(file, format, pnginfo=chunks, xmp=xmp, **_SAVE_OPTIONS[format])
    return file.getvalue()
