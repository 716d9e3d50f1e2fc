"""From a pipeline's output to a file's bytes."""

import io
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

_SAVE_OPTIONS: dict[str, dict[str, Any]] = {
    # Level 1 is several times faster than the default, and lossless all the same.
    "png": {"compress_level": 1},
    "jpeg": {"quality": 95},
    "webp": {"quality": 95},
}


@dataclass(frozen=True)
class Rendition:
    """The file that was asked for. A side of None is kept as the model made it."""

    format: str = "png"
    width: int | None = None
    height: int | None = None


@dataclass(frozen=True)
class Picture:
    data: bytes
    content_type: str
    width: int
    height: int


def pixels(output: Any) -> np.ndarray:
    """The array that a stock pipeline's output holds first, with values from 0 to 1."""
    array = np.asarray(output[0])
    if not np.isfinite(array).all():
        raise FloatingPointError("the model produced NaN; try other settings, or another dtype")
    return array


def warnings(output: Any) -> list[str]:
    flagged = any(getattr(output, "nsfw_content_detected", None) or ())
    return ["the model's safety checker blacked out an image"] if flagged else []


def render(array: np.ndarray, rendition: Rendition) -> Picture:
    """Encode one image of shape (height, width, channels), cropped about its centre."""
    height = min(rendition.height or array.shape[0], array.shape[0])
    width = min(rendition.width or array.shape[1], array.shape[1])
    top, left = (array.shape[0] - height) // 2, (array.shape[1] - width) // 2
    levels = (array[top : top + height, left : left + width] * 255).round().astype(np.uint8)
    image = Image.fromarray(levels[..., 0] if levels.shape[-1] == 1 else levels)
    if rendition.format == "jpeg":
        image = image.convert("RGB")
    file = io.BytesIO()
    image.save(file, rendition.format, **_SAVE_OPTIONS[rendition.format])
    return Picture(file.getvalue(), f"image/{rendition.format}", width, height)
