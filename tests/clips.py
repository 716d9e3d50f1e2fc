"""Videos and sounds to upload, written as phones and editors write them."""

import base64
import io
from fractions import Fraction

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from stages.media.clips import levels_of
from tests.pictures import photo


def scene(count, width=48, height=32):
    """Each frame is a little brighter than the one before, and differs under every turn."""
    base = np.asarray(photo(width, height), float) * 0.6
    return [(base + 90 * index / count).round().astype(np.uint8) for index in range(count)]


def filmed(
    frames,
    format="mov",
    codec="png",
    pixels="rgb24",
    fps=8,
    times=None,
    turn=None,
    sound=None,
    aspect=None,
    options=None,
    **container_options,
):
    """`times` are milliseconds. `turn` is (degrees anticlockwise, whether it is mirrored too)."""
    with av.open(file := io.BytesIO(), "w", format, options=container_options) as container:
        stream = container.add_stream(codec, Fraction(fps), options=options or {})
        stream.height, stream.width = frames[0].shape[:2]
        stream.pix_fmt, stream.codec_context.thread_count = pixels, 1
        if times:
            stream.time_base = stream.codec_context.time_base = Fraction(1, 1000)
        if turn:
            stream.set_display_rotation(turn[0], hflip=turn[1])
        if aspect:
            stream.codec_context.sample_aspect_ratio = aspect
        track = None if sound is None else container.add_stream("aac", 8000, layout="stereo")
        for index, levels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(levels), "rgb24")
            if times:
                frame.pts, frame.time_base = times[index], Fraction(1, 1000)
            container.mux(
                stream.encode(VideoReformatter().reformat(frame, format=pixels, threads=1))
            )
        container.mux(stream.encode())
        if track:
            _write(container, track, sound, 8000)
    return file.getvalue()


def tone(seconds, rate, channels=2):
    """Each channel has a pitch of its own."""
    times = np.arange(round(seconds * rate)) / rate
    pitches = 220 * np.arange(1, channels + 1)[:, None]
    return (0.4 * np.sin(2 * np.pi * pitches * times)).astype(np.float32)


def recorded(samples, rate, format="wav", codec="pcm_f32le"):
    with av.open(file := io.BytesIO(), "w", format) as container:
        layout = {1: "mono", 2: "stereo", 6: "5.1"}[len(samples)]
        _write(container, container.add_stream(codec, rate, layout=layout), samples, rate)
    return file.getvalue()


def _write(container, stream, samples, rate):
    frame = av.AudioFrame.from_ndarray(samples, "fltp", stream.layout.name)
    frame.sample_rate, frame.pts, frame.time_base = rate, 0, Fraction(1, rate)
    container.mux([*stream.encode(frame), *stream.encode()])


def heard(data):
    """A file's samples as (channels, length), and their rate."""
    with av.open(io.BytesIO(data)) as container:
        [stream], to_float = container.streams.audio, av.AudioResampler("fltp")
        frames = (one for frame in container.decode(stream) for one in to_float.resample(frame))
        return np.hstack([frame.to_ndarray() for frame in frames]), stream.rate


def seen(data):
    """A video's frames as one array, and their rate."""
    with av.open(io.BytesIO(data)) as container:
        [stream] = container.streams.video
        return np.stack([*map(levels_of, container.decode(stream))]), stream.average_rate


def as_text(data):
    return base64.b64encode(data).decode()
