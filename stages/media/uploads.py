"""From an uploaded file's bytes to the picture that a viewer would show."""

import contextlib
import io
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pillow_heif
from PIL import Image, ImageCms, ImageOps

from stages.media.files import Content, SentFile, opened

pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)

FORMATS = ("PNG", "JPEG", "WEBP", "AVIF", "HEIF", "GIF", "BMP", "TIFF")
"""Only these are opened. Pillow knows dozens more, and starts other programs for some of them."""


@dataclass(frozen=True)
class Upload(SentFile):
    """A picture as the file that was sent. Its width and height are those after EXIF rotation.

    The file is kept because it is far smaller than the pixels.
    """

    width: int
    height: int
    is_mask: bool = False

    @classmethod
    def read(cls, data: Content, is_mask: bool = False) -> "Upload":
        """Decode it once, so that a damaged file raises here and not on a worker."""
        return cls(data, *_decode(data, is_mask).size, is_mask)

    def open(self, with_alpha: bool = False) -> Image.Image:
        """Give it upright in sRGB, or for a mask in mode L, where white is repainted."""
        image = _decode(self.data, self.is_mask, with_alpha)
        return image.resize((self.width, self.height), Image.Resampling.LANCZOS)

    def enlarged(self, factor: float) -> "Upload":
        return replace(self, width=round(self.width * factor), height=round(self.height * factor))


@dataclass(frozen=True)
class Latents(Upload):
    """What a pipeline left undecoded, as a NumPy file. The size is that of their picture."""

    def tensor(self) -> Any:
        import torch

        return torch.from_numpy(np.load(opened(self.data)))[None]


def measure(data: Content) -> int:
    """Give the number of pixels, from the header alone."""
    with opened(data) as file, Image.open(file, formats=FORMATS) as image:
        return image.width * image.height


def on_white(image: Image.Image) -> Image.Image:
    """What lies under transparent pixels is arbitrary, and may be what the user erased."""
    if image.mode != "RGBA":
        return image
    return Image.composite(image.convert("RGB"), Image.new("RGB", image.size, "white"), image)


def _decode(data: Content, is_mask: bool, with_alpha: bool = False) -> Image.Image:
    with opened(data) as file:
        image = _upright(Image.open(file, formats=FORMATS), is_mask)
    return image.convert("RGBA") if with_alpha else on_white(image)


def _upright(image: Image.Image, is_mask: bool) -> Image.Image:
    image.load()
    # Editors leave broken EXIF behind. Pillow has already turned the picture when it raises.
    with contextlib.suppress(Exception):
        ImageOps.exif_transpose(image, in_place=True)
    profile = image.info.get("icc_profile")
    image, alpha = _split(_eight_bits(image))
    image = _as_mask(image, alpha) if is_mask else _in_srgb(image, alpha, profile)
    image.info = {}  # A pipeline could otherwise apply the orientation once more.
    return image


def _eight_bits(image: Image.Image) -> Image.Image:
    """Reduce deep greys to 8 bits. Pillow would clip them, which turns nearly all of them white."""
    if not image.mode.startswith(("I", "F")):
        return image
    levels = np.asarray(image, np.float32) * (255 if image.mode == "F" else 1 / 257)
    return Image.fromarray(np.nan_to_num(levels).clip(0, 255).round().astype(np.uint8))


def _split(image: Image.Image) -> tuple[Image.Image, Image.Image | None]:
    """Give the colours as L, RGB or CMYK, and the alpha if there is any."""
    mode = {"1": "L", "L": "L", "LA": "L", "CMYK": "CMYK"}.get(image.mode, "RGB")
    if not image.has_transparency_data:
        return image.convert(mode), None
    image = image.convert("RGBA")
    return image.convert(mode), image.getchannel("A")


def _in_srgb(image: Image.Image, alpha: Image.Image | None, profile: bytes | None) -> Image.Image:
    if profile:
        # Viewers too ignore a profile that is damaged, or is for another kind of picture.
        with contextlib.suppress(ImageCms.PyCMSError):
            source, srgb = io.BytesIO(profile), ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, source, srgb, outputMode="RGB") or image
    image = image.convert("RGB")
    if alpha is not None:
        image.putalpha(alpha)
    return image


def _as_mask(image: Image.Image, alpha: Image.Image | None) -> Image.Image:
    """Mark the transparent parts for repainting, as OpenAI does, or else the white parts."""
    if alpha is not None and np.asarray(alpha).min() < 128:
        return ImageOps.invert(alpha)
    return image.convert("L")
