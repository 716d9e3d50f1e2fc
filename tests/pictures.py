"""Pictures to upload."""

import base64
import io

import av
import numpy as np
from PIL import Image

from stages.media.clips import levels_of


def photo(width=48, height=32):
    """Smooth, so that lossy formats keep it, and different under every turn and flip."""
    x, y = np.meshgrid(np.linspace(40, 220, width), np.linspace(40, 220, height))
    return Image.fromarray(np.dstack([x, y, (x + 260 - y) / 2]).round().astype(np.uint8))


def region(width=48, height=32):
    """A mask in mode L, white in its upper left."""
    mask = Image.new("L", (width, height))
    mask.paste(255, (0, 0, width // 2, height // 2))
    return mask


def with_hole(image, mask):
    """As OpenAI's masks are: transparent where `mask` is white."""
    holed = image.convert("RGBA")
    holed.putalpha(mask.point(lambda level: 255 - level))
    return holed


def saved(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def encoded(image, format="PNG", **options):
    return base64.b64encode(saved(image, format, **options)).decode()


def decoded(text):
    return Image.open(io.BytesIO(base64.b64decode(text)))


def distance(one, other):
    """The mean difference in levels of 255."""
    one, other = np.asarray(one, float), np.asarray(other, float)
    assert one.shape == other.shape
    return np.abs(one - other).mean()


def played(data):
    """An MP4's frames as one array, and its codec, pixel format and frame rate."""
    with av.open(io.BytesIO(data)) as container:
        [stream] = container.streams
        frames = np.stack([levels_of(frame) for frame in container.decode(stream)])
        return frames, (stream.codec_context.name, stream.pix_fmt, stream.average_rate)
