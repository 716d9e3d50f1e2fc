"""The text in which AUTOMATIC1111 describes a picture: its prompts, and then a line of settings."""

import contextlib
import io
import json
import re
from collections.abc import Mapping
from typing import Any

from PIL import Image

from engine.errors import JobError, invalid
from engine.requests.reader import decode_base64
from engine.requests.request import Request
from engine.requests.samplers import SPACINGS
from stages.media.uploads import FORMATS

_NEGATIVE = "Negative prompt: "
_SETTING = re.compile(r'(\w[\w /-]{0,50}): *+("(?:\\.|[^"\\])*+"|[^,]*+)(?:,\s*|$)')
MOST_LETTERS = 100_000


def describe(settings: Mapping[str, Any], size: tuple[int, int]) -> str:
    """`settings` are a job's, with one output's seed. `size` is that of the output."""
    hires: Mapping[str, Any] = next(
        (phase for phase in settings.get("then", ()) if phase.get("strength")), {}
    )
    sampler = settings.get("scheduler", {}).get("name", "")
    spacing = next((word for word in SPACINGS if sampler.lower().endswith(f" {word}")), "")
    values = {
        "Steps": settings.get("num_inference_steps"),
        "Sampler": sampler[: len(sampler) - len(spacing)].strip() or None,
        "Schedule type": spacing.title() or None,
        "CFG scale": settings.get("guidance_scale"),
        "Seed": settings.get("seed"),
        "Size": f"{settings.get('width', size[0])}x{settings.get('height', size[1])}",
        "Model": settings.get("model"),
        "Denoising strength": hires.get("strength", settings.get("strength")),
        "Clip skip": settings["clip_skip"] + 1 if "clip_skip" in settings else None,
        "Hires upscale": hires.get("upscale"),
        "Hires steps": hires.get("num_inference_steps"),
    }
    line = ", ".join(f"{name}: {_quoted(v)}" for name, v in values.items() if v is not None)
    negative = [_NEGATIVE + settings["negative_prompt"]] if settings.get("negative_prompt") else []
    return "\n".join([settings.get("prompt", ""), *negative, line])


def read(picture: str) -> dict[str, Any]:
    """Give the answer of `png-info`. This blocks, but decodes no pixels."""
    data = decode_base64("image", picture)
    try:
        with Image.open(io.BytesIO(data), formats=FORMATS) as image:
            size, found = image.size, image.info.items()
    except Exception:  # Each decoder raises errors of its own kinds.
        raise invalid("image", f"must be a picture in one of {', '.join(FORMATS)}") from None
    items = {str(name): text[:MOST_LETTERS] for name, text in found if isinstance(text, str)}
    text = items.pop("parameters", "")
    with contextlib.suppress(KeyError, ValueError, RecursionError, JobError):
        ours = Request.parse(json.loads(items["triptych"]), {})
        text = text or describe(ours.model_dump(exclude_defaults=True), size)
    return {"info": text, "items": items, "parameters": _parsed(text) if text else {}}


def _parsed(text: str) -> dict[str, str]:
    before, _, line = text.strip("\n").rpartition("\n")
    settings = {name: value.strip('"') for name, value in _SETTING.findall(line)}
    if len(settings) < 3:
        before, settings = text, {}
    prompt, _, negative = f"\n{before}".partition(f"\n{_NEGATIVE}")
    return {"Prompt": prompt.strip(), "Negative prompt": negative.strip(), **settings}


def _quoted(value: Any) -> str:
    text = f"{value:g}" if isinstance(value, float) else str(value)
    return json.dumps(text, ensure_ascii=False) if re.search(r"[,:\n]", text) else text
