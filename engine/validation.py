"""Telling users which field is wrong, and what they may have meant."""

import difflib
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from engine.errors import invalid

M = TypeVar("M", bound=BaseModel)

OTHER_TOOLS_NAMES = {
    "cfg": "guidance_scale",
    "cfg_scale": "guidance_scale",
    "sampler": "scheduler",
    "sampler_name": "scheduler",
    "steps": "num_inference_steps",
    "denoise": "strength",
    "denoising_strength": "strength",
}
"""What AUTOMATIC1111 and ComfyUI call these fields."""


def refuse_unknown(names: Iterable[str], model: type[BaseModel]) -> None:
    for name in names:
        if name not in model.model_fields:
            raise invalid(name[:100], f"unknown field{suggest(name, model.model_fields)}")


def validated(model: type[M], fields: Mapping[str, Any]) -> M:
    """Build the model, or raise a `JobError` that names the first wrong field."""
    try:
        return model.model_validate(fields)
    except ValidationError as error:
        raise invalid(*describe(error)) from None


def describe(error: ValidationError) -> tuple[str, str]:
    """Give the first wrong field, and what is wrong with it."""
    first = error.errors()[0]
    message = first["msg"].removeprefix("Value error, ")
    field, *inner = first["loc"] or ("body",)
    # For a `Choice`, the message names the wrong part. Deeper places are inside the user's own
    # JSON, and are not named.
    part = f"{str(inner[1])[:100]}: " if len(inner) == 2 and isinstance(inner[0], int) else ""
    return str(field), part + message[0].lower() + message[1:]


def suggest(name: str, known: Iterable[str]) -> str:
    """Give a hint to append to an error message, or an empty text if no known name is close."""
    known = list(known)
    name = name[:100].lower()
    if OTHER_TOOLS_NAMES.get(name) in known:
        return f"; did you mean {OTHER_TOOLS_NAMES[name]}?"
    nearest = [other for other in known if name in other.split("_")]
    nearest = difflib.get_close_matches(name, known, n=1, cutoff=0.8) or nearest
    nearest = nearest or difflib.get_close_matches(name, known, n=1)
    return f"; did you mean {nearest[0]}?" if nearest else ""
