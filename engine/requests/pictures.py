"""Reading a request's pictures. They are measured first, and decoded before the job is accepted."""

import base64
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from PIL import Image, UnidentifiedImageError

from engine.config.model import ModelSettings
from engine.errors import JobError, invalid
from engine.requests.request import Request
from stages.media.uploads import FORMATS, Upload, measure


@dataclass(frozen=True)
class Pictures:
    images: tuple[Upload, ...] = ()
    mask: Upload | None = None
    controls: tuple[Upload, ...] = ()


def read_pictures(request: Request, config: ModelSettings) -> Pictures:
    """Decode the pictures, or raise `JobError`. This blocks for as long as decoding takes."""
    texts = {
        "image": request.image or [],
        "mask_image": [] if request.mask_image is None else [request.mask_image],
        "control_image": request.control_image or [],
    }
    files = [(field, _bytes(field, text)) for field in texts for text in texts[field]]
    pixels, limit = 0, config.max_input_pixels
    for field, data in files:
        with _blaming(field, limit):
            pixels += measure(data)
        if pixels > limit:
            raise _too_many_pixels(field, limit)

    uploads: dict[str, list[Upload]] = {field: [] for field in texts}
    for field, data in files:
        with _blaming(field, limit):
            uploads[field].append(Upload.read(data, is_mask=field == "mask_image"))
    mask = next(iter(uploads["mask_image"]), None)
    return Pictures(tuple(uploads["image"]), mask, tuple(uploads["control_image"]))


def _bytes(field: str, text: str) -> bytes:
    """Decode base64 in either alphabet, wrapped or not, padded or not, bare or in a data URL."""
    if header := re.match(r"\s*data:[^,]{0,200},", text, re.IGNORECASE):
        text = text[header.end() :]
    try:
        digits = text.encode("ascii").translate(None, b" \t\r\n=")
        return base64.b64decode(digits + b"=" * (-len(digits) % 4), b"-_", validate=True)
    except ValueError:
        problem = "must be base64 or a data URL; paths are never read, nor URLs fetched"
        raise invalid(field, problem) from None


@contextmanager
def _blaming(field: str, limit: int) -> Iterator[None]:
    try:
        yield
    except Image.DecompressionBombError:
        raise _too_many_pixels(field, limit) from None
    except UnidentifiedImageError:
        raise invalid(field, f"must be a picture in one of {', '.join(FORMATS)}") from None
    except Exception as error:  # Each decoder raises errors of its own kinds.
        raise invalid(field, f"the picture is damaged: {error}") from None


def _too_many_pixels(field: str, limit: int) -> JobError:
    problem = f"a request's pictures can have at most {limit} pixels in all (--max-input-pixels)"
    return invalid(field, problem)
