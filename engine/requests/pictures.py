"""Reading a request's pictures. They are measured first, and decoded before the job is accepted."""

import base64
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from PIL import Image, UnidentifiedImageError

from engine.config.model import ModelSettings
from engine.errors import JobError, invalid
from engine.requests.request import INCOMING, PICTURE_FIELDS, PhaseRequest, Request
from stages.media.uploads import FORMATS, Upload, measure

_TO_COME = Upload(b"", 0, 0)


@dataclass(frozen=True)
class Pictures:
    images: tuple[Upload, ...] = ()
    mask: Upload | None = None
    controls: tuple[Upload, ...] = ()
    prompts: tuple[Upload, ...] = ()
    """These are for IP-Adapters."""
    follows: bool = False
    """The first image is the result of the phase before."""

    def after(self, result: Upload) -> "Pictures":
        """Put the result of the phase before where it was to come."""
        images, controls = (
            tuple(result if upload is _TO_COME else upload for upload in uploads)
            for uploads in (self.images, self.controls)
        )
        return replace(self, images=images, controls=controls, follows=True)


class PictureReader:
    """Decodes the pictures of one job's phases, each only once, and within one limit for all."""

    def __init__(self, config: ModelSettings) -> None:
        self._limit, self._pixels = config.max_input_pixels, 0
        self._known: dict[tuple[str, str], Upload] = {}

    def read(self, request: Request) -> Pictures:
        """Raise `JobError` for a bad picture. This blocks for as long as decoding takes."""
        texts = {field: getattr(request, field) or [] for field in PICTURE_FIELDS}
        texts["mask_image"] = [] if request.mask_image is None else [request.mask_image]
        if isinstance(request, PhaseRequest):
            self._known |= {(field, INCOMING): _TO_COME for field in ("image", "control_image")}
        new = [(f, text) for f in texts for text in texts[f] if (f, text) not in self._known]
        files = [(field, text, decode_base64(field, text)) for field, text in new]
        for field, _, data in files:
            with _blaming(field, self._limit):
                self._pixels += measure(data)
            if self._pixels > self._limit:
                raise _too_many_pixels(field, self._limit)
        for field, text, data in files:
            with _blaming(field, self._limit):
                self._known[field, text] = Upload.read(data, is_mask=field == "mask_image")
        images, masks, controls, prompts = (
            tuple(self._known[field, text] for text in texts[field]) for field in PICTURE_FIELDS
        )
        return Pictures(images, next(iter(masks), None), controls, prompts)


def decode_base64(field: str, text: Any) -> bytes:
    """Decode base64 in either alphabet, wrapped or not, padded or not, bare or in a data URL."""
    if not isinstance(text, str):
        raise invalid(field, "must be base64 or a data URL here")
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
