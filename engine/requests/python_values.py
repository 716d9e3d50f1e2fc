"""Converting a Python program's values, such as images and arrays, to those of JSON."""

import base64
import functools
import io
import os
import re
from collections.abc import Mapping
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from engine.errors import invalid
from engine.jobs import Output
from engine.requests.request import with_inputs
from engine.requests.timing import DEFAULT_FPS
from stages.media.containers import write_lossless
from stages.media.fields import Kind, kind_of
from stages.media.files import Content, LocalFile
from stages.media.made import to_levels

UPLOAD_BYTES = 32 * 2**20
_ENCODED = re.compile(rb"data:|[\w+/=\s-]*\Z")


def as_json(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Convert the fields, or raise `JobError`. This blocks while it reads and encodes files."""
    encoded = with_inputs(fields, functools.partial(_encoded, fields.get("fps")))
    return {name: _plain(value) for name, value in encoded.items()}


def large_inputs(fields: Mapping[str, Any]) -> dict[int, Content]:
    """Give the inputs that are better uploaded than sent as base64, by the `id` of each value."""
    found: dict[int, Content] = {}

    def note(_: str, value: Any) -> None:
        data = value.data if isinstance(value, Output) else value
        if isinstance(data, bytes) and len(data) > UPLOAD_BYTES and not _ENCODED.match(data):
            found[id(value)] = data
        elif isinstance(value, os.PathLike) and os.path.isfile(path := Path(value).expanduser()):
            found.update(
                {id(value): LocalFile(str(path))} if path.stat().st_size > UPLOAD_BYTES else {}
            )

    with_inputs(fields, note)
    return found


def with_uploads(fields: Mapping[str, Any], uploads: Mapping[int, Any]) -> dict[str, Any]:
    return with_inputs(fields, lambda _, value: uploads.get(id(value), value))


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    # The numbers and arrays of NumPy and torch have `tolist`.
    return value.tolist() if hasattr(value, "tolist") else value


def _encoded(fps: Any, field: str, value: Any) -> Any:
    try:
        if kind_of(field) is Kind.SOUND and hasattr(value, "shape"):
            raise TypeError("an array has no rate; give a file, such as a WAV")
        if kind_of(field) is Kind.VIDEO and isinstance(value, list | tuple | np.ndarray):
            value = write_lossless([*map(_as_image, value)], float(Fraction(fps or DEFAULT_FPS)))
        data = _file_of(value)
    except (OSError, TypeError, ValueError) as error:
        raise invalid(field, f"cannot be read: {error}") from None
    if data is None:
        return value
    return (data if _ENCODED.match(data) else base64.b64encode(data)).decode("ascii", "replace")


def _as_image(value: Any) -> Image.Image:
    if isinstance(value, Image.Image):
        return value
    array = np.asarray(value)
    return Image.fromarray(to_levels(array.clip(0, 1)) if array.dtype.kind in "fb" else array)


def _file_of(value: Any) -> bytes | None:
    value = _as_image(value) if isinstance(value, np.ndarray) else value
    match value:
        case Output(data=b""):
            raise ValueError("this output has no data; take it from `wait` or `generate`")
        case Output():
            return value.data
        case Image.Image():
            file, fits_png = io.BytesIO(), value.mode not in ("CMYK", "F", "I", "YCbCr", "LAB")
            ImageOps.exif_transpose(value).save(file, "PNG" if fits_png else "TIFF")
            return file.getvalue()
        case os.PathLike():
            return Path(value).expanduser().read_bytes()
        case bytes() | bytearray() | memoryview():
            return bytes(value)
    return bytes(value.read()) if hasattr(value, "read") else None
