"""Converting a Python program's values, such as images and arrays, to those of JSON."""

import base64
import io
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from engine.errors import invalid
from engine.jobs import Output
from engine.requests.request import with_pictures

_ENCODED = re.compile(rb"data:|[\w+/=\s-]*\Z")


def as_json(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Convert the fields, or raise `JobError`. This blocks while it reads and encodes pictures."""
    return {name: _plain(value) for name, value in with_pictures(fields, _picture).items()}


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    # The numbers and arrays of NumPy and torch have `tolist`.
    return value.tolist() if hasattr(value, "tolist") else value


def _picture(field: str, value: Any) -> Any:
    try:
        data = _file_of(value)
    except (OSError, TypeError, ValueError) as error:
        raise invalid(field, f"cannot be read: {error}") from None
    if data is None:
        return value
    return (data if _ENCODED.match(data) else base64.b64encode(data)).decode("ascii", "replace")


def _file_of(value: Any) -> bytes | None:
    if isinstance(value, np.ndarray):
        scaled = value.dtype.kind in "fb"
        value = Image.fromarray((value.clip(0, 1) * 255).round().astype("u1") if scaled else value)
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
