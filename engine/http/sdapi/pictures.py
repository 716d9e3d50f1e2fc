"""Preparing an upload and its mask as AUTOMATIC1111 would. It blocks while it decodes them."""

import base64
import io

from PIL import Image, ImageFilter, ImageOps

from engine.config.model import ModelSettings
from engine.errors import invalid
from engine.http.sdapi.fields import Generation
from engine.requests.reader import InputReader
from engine.requests.request import Request
from stages.media.files import opened
from stages.media.uploads import FORMATS, Upload

_CROP = 1


def prepared(request: Request, sent: Generation, config: ModelSettings) -> Request:
    """Give the request with its mask blurred or inverted, and its pictures cropped if asked."""
    request = request.settled()
    pasted = "padding_mask_crop" in request.pipeline_args
    size = (request.width, request.height) if request.width and request.height else None
    size = size if sent.resize_mode == _CROP and not pasted else None
    if not (size or sent.mask):
        return request
    if size and size[0] * size[1] > config.max_pixels:
        raise invalid(
            "width", f"an image can have at most {config.max_pixels} pixels (--max-pixels)"
        )
    # Triptych's own fields may name stored files, which are looked up later.
    own = Request.parse({"image": request.image, "mask_image": sent.mask or None}, {})
    pictures = InputReader(config).read(own)
    changes: dict[str, object] = {}
    if size:
        changes["image"] = [_encoded(_cropped(upload.open(), size)) for upload in pictures.images]
    if pictures.mask:
        mask = _white_where_painted(pictures.mask)
        mask = ImageOps.invert(mask) if sent.inpainting_mask_invert else mask
        mask = mask.filter(ImageFilter.GaussianBlur(sent.mask_blur))
        changes["mask_image"] = _encoded(_cropped(mask, size) if size else mask)
    return request.model_copy(update=changes)


def _white_where_painted(mask: Upload) -> Image.Image:
    """In a mask with transparent parts the opaque ones are repainted, unlike at OpenAI."""
    with Image.open(opened(mask.data), formats=FORMATS) as file:
        alpha = file.convert("RGBA").getchannel("A")
    is_cut_out = any(alpha.histogram()[:128])
    return ImageOps.invert(mask.open()) if is_cut_out else mask.open()


def _cropped(image: Image.Image, size: tuple[int, int]) -> Image.Image:
    return ImageOps.fit(image, size, Image.Resampling.LANCZOS)


def _encoded(image: Image.Image) -> str:
    image.save(file := io.BytesIO(), "png", compress_level=1)
    return base64.b64encode(file.getvalue()).decode()
