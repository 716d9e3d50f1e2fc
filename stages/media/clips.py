"""From an uploaded video or sound to the frames and samples that a player would give."""

import bisect
import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from stages.media import hdr
from stages.media.files import Content, SentFile, opened

# PyAV is imported within functions, so that a GPU can be tested on a machine without it.
if TYPE_CHECKING:
    from av import VideoFrame
    from av.container import InputContainer

VIDEO_FORMATS = ("MP4", "MOV", "WebM", "MKV", "GIF")
SOUND_FORMATS = ("WAV", "MP3", "M4A", "FLAC", "Ogg")
MAX_FPS, MAX_SAMPLE_RATE, MAX_CHANNELS = 240, 768_000, 8

_CONFINED = {"format_whitelist": "mov,matroska,gif,wav,mp3,flac,ogg", "protocol_whitelist": "none"}
"""FFmpeg also knows playlists, which name other files and addresses. It can open none with this."""
_PACKETS_A_SECOND = 1000
_ROUNDING = 0.001
"""WebM gives times in milliseconds."""
_TURNS = {
    (-1, 0, 0, 1): Image.Transpose.FLIP_LEFT_RIGHT,
    (1, 0, 0, -1): Image.Transpose.FLIP_TOP_BOTTOM,
    (-1, 0, 0, -1): Image.Transpose.ROTATE_180,
    (0, -1, 1, 0): Image.Transpose.ROTATE_90,
    (0, 1, -1, 0): Image.Transpose.ROTATE_270,
    (0, 1, 1, 0): Image.Transpose.TRANSPOSE,
    (0, -1, -1, 0): Image.Transpose.TRANSVERSE,
}
"""The keys are the upper left of a display matrix."""


class Unusable(Exception):
    """The file is whole, but is not what was asked for. The message follows a field's name."""


@dataclass(frozen=True)
class Limits:
    seconds: float
    pixels: int
    """This is for one frame."""


@dataclass(frozen=True)
class Clip(SentFile):
    """A video. Its width and height are those that a player shows."""

    width: int
    height: int
    fps: float
    duration: float
    times: Sequence[float] = field(default=(), repr=False)
    """These are the seconds at which its frames appear, on the file's own clock."""

    @classmethod
    def read(cls, data: Content, limits: Limits) -> "Clip":
        """Check the header and the list of frames against the limits, and decode only one frame."""
        with _container(data) as container:
            stream = _video_of(container)
            coded = stream.codec_context
            if coded.width * coded.height > limits.pixels:
                sides = f"{coded.width}x{coded.height}"
                raise Unusable(f"{sides} is over {limits.pixels} pixels (--max-pixels)")
            times, end = _timeline(container, stream, limits)
            stretch, stated = stream.sample_aspect_ratio or 1, stream.guessed_rate
        with _container(data) as container:
            if (first := next(_decoded(container, limits.pixels, threads=1), None)) is None:
                raise ValueError("none of its frames can be decoded")
        size = max(1, round(first.width * min(stretch, 8))), first.height
        sideways = _turn_of(first) is not None and not _matrix_of(first)[0]
        fps = _rate(times, end, stated)
        duration = max(end - times[0], times[-1] - times[0] + _ROUNDING)
        width, height = size[::-1] if sideways else size
        return cls(data, width, height, fps, duration, times)

    def times_at(self, offsets: Sequence[float]) -> list[float]:
        """Give the times of the frames that are on display so many seconds after the first."""
        moments = (self.times[0] + offset + _ROUNDING for offset in offsets)
        return [self.times[bisect.bisect(self.times, moment) - 1] for moment in moments]

    def frames(
        self, times: Sequence[float], size: tuple[int, int], most_pixels: int
    ) -> Iterator[Image.Image]:
        """Decode the frames that appear at these `times`, which are in order and may repeat."""
        with _container(self.data) as container:
            frames = _decoded(container, most_pixels, threads=2)
            current = next(frames)
            for time, repeats in itertools.groupby(times):
                while current.time is None or current.time < time - _ROUNDING / 10:
                    if (later := next(frames, None)) is None:
                        raise ValueError(f"it has no frame at {time:.2f} s")
                    current = later
                if current.is_corrupt:
                    raise ValueError(f"its frame at {time:.2f} s cannot be decoded")
                yield from [_shown(current, size)] * len(list(repeats))


@dataclass(frozen=True)
class Recording(SentFile):
    """A sound, which may be the track of a video."""

    duration: float

    @classmethod
    def read(cls, data: Content, limits: Limits) -> "Recording":
        with _container(data) as container:
            stream = _sound_of(container)
            if stream.rate > MAX_SAMPLE_RATE or stream.channels > MAX_CHANNELS:
                problem = f"{MAX_CHANNELS} channels, at up to {MAX_SAMPLE_RATE} Hz"
                raise Unusable(f"can have at most {problem}")
            times, end = _timeline(container, stream, limits)
            start = max(times[0], float((stream.start_time or 0) * stream.time_base), 0)
        with _container(data) as container:
            if end <= start or not any(container.decode(_sound_of(container))):
                raise Unusable("has no sound in it")
        return cls(data, end - start)

    def length(self, rate: int) -> int:
        return max(1, round(self.duration * rate))

    def samples(self, rate: int, channels: int) -> np.ndarray:
        """Give an array of shape (channels, `length`). A mono sound is the same on each channel."""
        import av

        samples, filled = np.zeros((channels, self.length(rate)), np.float32), 0
        with _container(self.data) as container:
            stream = _sound_of(container)
            # FFmpeg's own mixing between one channel and two would change the loudness.
            resampler = av.AudioResampler("fltp", "stereo" if stream.channels > 1 else "mono", rate)
            for frame in itertools.chain(container.decode(stream), [None]):
                for piece in resampler.resample(frame):
                    own = piece.to_ndarray()[:, : samples.shape[1] - filled]
                    mixed = own if len(own) == channels else own.mean(0)
                    samples[:, filled : (filled := filled + own.shape[1])] = mixed
                if filled == samples.shape[1]:
                    break
        return np.nan_to_num(samples, copy=False, posinf=1, neginf=-1)


def begins_as_a_video(data: Content) -> bool:
    """Tell MP4, MOV and WebM by their first bytes. HEIF and AVIF are MP4's kin, and pictures."""
    with opened(data) as file:
        start = file.read(12)
    is_still = start[8:11] in (b"hei", b"hev", b"avi", b"mif", b"msf")
    return start.startswith(b"\x1aE\xdf\xa3") or (start[4:8] == b"ftyp" and not is_still)


def levels_of(frame: "VideoFrame") -> np.ndarray:
    """Convert it to RGB. The frame's own method keeps threads that hang a later fork by Ray."""
    from av.video.reformatter import VideoReformatter

    return VideoReformatter().reformat(frame, format="rgb24", threads=1).to_ndarray()


def _shown(frame: "VideoFrame", size: tuple[int, int]) -> Image.Image:
    """Give it upright, in the usual range of light, at this size."""
    from av.video.reformatter import VideoReformatter

    if frame.color_trc in hdr.TRANSFERS:
        # Mapping is slow, so a large frame is shrunk first.
        scale = min(1, max(size) / min(frame.width, frame.height))
        smaller = round(frame.width * scale), round(frame.height * scale)
        deep = VideoReformatter().reformat(
            frame, *smaller, "rgb48le", interpolation="LANCZOS", threads=1
        )
        image = Image.fromarray(hdr.tone_mapped(deep.to_ndarray(), frame.color_trc))
    else:
        image = Image.fromarray(levels_of(frame))
    if (turn := _turn_of(frame)) is not None:
        image = image.transpose(turn)
    return image.resize(size, Image.Resampling.LANCZOS)


@contextlib.contextmanager
def _container(data: Content) -> Iterator["InputContainer"]:
    import av

    # FFmpeg would decode a few frames while it opens the file, before any limit is checked.
    unopened = {**_CONFINED, "skip_frame": "all", "max_pixels": str(2**27)}
    with (
        opened(data) as file,
        av.open(file, "r", options=unopened, metadata_errors="replace") as container,
    ):
        yield container


def _video_of(container: "InputContainer") -> Any:
    from av.stream import Disposition

    moving = (s for s in container.streams.video if Disposition.attached_pic not in s.disposition)
    return _decodable(next(moving, None), "video")


def _sound_of(container: "InputContainer") -> Any:
    """A phone may add a track of spatial sound, for which there is no decoder."""
    known = [stream for stream in container.streams.audio if stream.codec_context]
    return _decodable(next(iter(known or container.streams.audio), None), "sound")


def _decodable(stream: Any, what: str) -> Any:
    if stream is None:
        raise Unusable(f"has no {what} in it")
    if not stream.codec_context:
        raise Unusable(f"its {what} has a codec that cannot be decoded here")
    return stream


def _decoded(container: "InputContainer", most_pixels: int, threads: int) -> Iterator["VideoFrame"]:
    stream = _video_of(container)
    # A later frame can be larger than the header says. Decoders pad each side before they compare.
    stream.codec_context.options = {"max_pixels": str(2 * most_pixels + 2**16)}
    stream.thread_type, stream.codec_context.thread_count = "AUTO", threads
    frames: Iterator[VideoFrame] = container.decode(stream)
    return frames


def _timeline(
    container: "InputContainer", stream: Any, limits: Limits
) -> tuple[list[float], float]:
    """Give the times of the stream's packets in order, and its end. Nothing is decoded."""
    too_long = Unusable(f"can last at most {limits.seconds:g} s (--max-input-seconds)")
    # An MP3's length is only a guess from its first bytes.
    stated = 0 if container.format.name == "mp3" else (container.duration or 0) / 1e6
    if stated > limits.seconds + 0.1:
        raise too_long
    times, end, last = [], 0.0, 0.0
    for count, packet in enumerate(container.demux()):
        if packet.pts is None or packet.is_discard:
            continue
        base = packet.time_base
        time, until = float(packet.pts * base), float((packet.pts + (packet.duration or 0)) * base)
        last = max(last, until)
        if packet.stream is stream:
            if packet.is_corrupt and stream.type == "video":
                raise ValueError("it ends early")
            times.append(time)
            end = max(end, until)
        if count > (limits.seconds + 1) * _PACKETS_A_SECOND:
            raise too_long
    if not times:
        raise Unusable(f"has no {'video' if stream.type == 'video' else 'sound'} in it")
    if last < 0.9 * stated - 0.1:
        raise ValueError(f"it ends after {last:.1f} of its {stated:.1f} s")
    if end - min(times) > limits.seconds + 0.1:
        raise too_long
    return sorted(times), end


def _rate(times: Sequence[float], end: float, stated: Fraction | None) -> float:
    """Give the stated rate if the frames keep to it, and else their average."""
    span = times[-1] - times[0]
    if stated and abs((len(times) - 1) / stated - span) <= 2 * _ROUNDING:
        return min(float(stated), MAX_FPS)
    return min(len(times) / max(end - times[0], span, _ROUNDING), MAX_FPS)


def _matrix_of(frame: "VideoFrame") -> tuple[int, ...]:
    if (data := frame.side_data.get("DISPLAYMATRIX")) is None:
        return 1, 0, 0, 1
    entries = np.frombuffer(bytes(data), np.int32)[[0, 1, 3, 4]]
    return tuple((entries / (np.abs(entries).max() or 1)).round().astype(int).tolist())


def _turn_of(frame: "VideoFrame") -> Image.Transpose | None:
    return _TURNS.get(_matrix_of(frame))  # type: ignore[arg-type]
