"""Writing video and sound files, a piece at a time."""

import io
import os
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
from PIL import Image

from stages.media.files import LocalFile

SOUND_CODECS = {"wav": "pcm_s16le", "flac": "flac", "mp3": "libmp3lame"}

_H264_OPTIONS = {
    "crf": "17",
    "preset": "veryfast",
    # PyAV converts with this matrix. Players would otherwise guess one from the size.
    "colorspace": "smpte170m",
    "color_primaries": "bt709",
    "color_trc": "bt709",
    "color_range": "tv",
}
_BITS_A_CHANNEL = 96_000
_PIECE_SAMPLES = 2**14


def as_fraction(fps: float) -> Fraction:
    """1001 is the denominator of television's rates."""
    return Fraction(fps).limit_denominator(1001)


def write_video(
    images: Iterable[Image.Image],
    size: tuple[int, int],
    fps: float,
    sound: np.ndarray | None = None,
    sample_rate: int = 0,
) -> LocalFile:
    """Write an MP4. A sound that is longer than the frames ends with them."""
    import av

    (width, height), rate, file = size, as_fraction(fps), LocalFile.anonymous()
    # The index goes first, so that playing can start at once.
    with av.open(os.fspath(file), "w", "mp4", options={"movflags": "+faststart"}) as container:
        stream = container.add_stream("libx264", rate, options=dict(_H264_OPTIONS))
        stream.width, stream.height = width, height
        # 4:2:0, which everything plays, keeps one colour for two by two pixels.
        stream.pix_fmt = "yuv444p" if width % 2 or height % 2 else "yuv420p"
        track = None if sound is None else _Track(container, "aac", sound, sample_rate)
        for count, image in enumerate(images, 1):
            container.mux(stream.encode(av.VideoFrame.from_image(image)))
            if track:
                track.write_until(round(count / rate * sample_rate))
        container.mux(stream.encode())
        if track:
            track.finish()
    return file


def write_lossless(images: Sequence[Image.Image], fps: float) -> bytes:
    """Write a MOV of PNGs, which is how a list of frames is sent."""
    import av

    if len({image.size for image in images}) != 1:
        raise ValueError("a video has one frame or more, all of one size")
    with av.open(file := io.BytesIO(), "w", "mov") as container:
        stream: Any = container.add_stream("png", as_fraction(fps))
        (stream.width, stream.height), stream.pix_fmt = images[0].size, "rgb24"
        for image in images:
            container.mux(stream.encode(av.VideoFrame.from_image(image)))
        container.mux(stream.encode())
    return file.getvalue()


def write_sound(
    sound: np.ndarray, sample_rate: int, format: str, tags: Mapping[str, str] = {}
) -> LocalFile:
    import av

    with av.open(os.fspath(file := LocalFile.anonymous()), "w", format) as container:
        container.metadata.update(tags)
        track = _Track(container, SOUND_CODECS[format], sound, sample_rate)
        track.write_until(sound.shape[1])
        track.finish()
    return file


class _Track:
    """Encodes a sound. It is resampled only if the codec cannot have its rate."""

    def __init__(self, container: Any, codec: str, sound: np.ndarray, rate: int) -> None:
        import av

        self._container, self._sound, self._rate, self._written = container, sound, rate, 0
        self._layout = {1: "mono", 2: "stereo"}.get(len(sound), f"{len(sound)}c")
        rates = av.Codec(codec, "w").audio_rates
        own = rate if not rates or rate in rates else 48_000
        self._stream = container.add_stream(codec, own, layout=self._layout)
        self._stream.bit_rate = _BITS_A_CHANNEL * len(sound)

    def write_until(self, end: int) -> None:
        import av

        while (piece := self._sound[:, self._written : end][:, :_PIECE_SAMPLES]).size:
            samples = np.ascontiguousarray(piece.clip(-1, 1), np.float32)
            frame = av.AudioFrame.from_ndarray(samples, "fltp", self._layout)
            frame.sample_rate, frame.pts = self._rate, self._written
            frame.time_base = Fraction(1, self._rate)
            self._container.mux(self._stream.encode(frame))
            self._written += piece.shape[1]

    def finish(self) -> None:
        self._container.mux(self._stream.encode())
