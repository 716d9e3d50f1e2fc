"""Keeping a request's free-form values within the limits that hold for its own fields.

Any pipeline can be served, so what an argument means is told from the words in its name.
"""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from engine.config.model import ModelSettings
from engine.errors import invalid
from engine.requests.request import MAX_TEXT
from engine.validation import suggest
from stages.probe.results import Parameters

MAX_NUMBER = 10_000
"""This limits any number that no other limit covers, since it may be a count of anything."""

_ENGINES_OWN = re.compile(
    r"output(_type)?|return_\w+|num_\w+_per_prompt|batch_size|callback\w*|device|dtype"
)
_NAMES_A_FILE = re.compile(
    r"(\w+_)?(path|file|filename|dir|folder|url|uri|repo|checkpoint|image|video|audio|mask)s?"
)


def check_arguments(
    field: str, given: Mapping[str, Any], parameters: Parameters, owner: str, config: ModelSettings
) -> None:
    allowed = [name for name in parameters if not _ENGINES_OWN.fullmatch(name)]
    for key, value in given.items():
        param = f"{field}.{key[:100]}"
        if key not in allowed:
            raise invalid(param, f"cannot be given to {owner}{suggest(key, allowed)}")
        if value is None:
            continue
        types = parameters[key]
        if type(value) not in types:
            names = dict.fromkeys(kind.__name__ for kind in types)
            raise invalid(param, f"must be of type {' or '.join(names)}")
        # A list of prompts would set the batch size.
        if isinstance(value, list) and str in types:
            raise invalid(param, "must be one string")
        if problem := next(_problems(key, value, config), None):
            raise invalid(param, problem)


def _problems(name: str, value: Any, config: ModelSettings) -> Iterator[str]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _problems(f"{name}_{key}", item, config)
    elif isinstance(value, list):
        # A list of sigmas or timesteps sets the number of steps.
        if len(value) > config.max_steps:
            yield f"must have at most {config.max_steps} items (--max-steps)"
        for item in value:
            yield from _problems("" if "timestep" in name else name, item, config)
    elif isinstance(value, str):
        if _NAMES_A_FILE.fullmatch(name):
            yield "cannot name a file"
        if len(value) > MAX_TEXT:
            yield f"must have at most {MAX_TEXT} characters"
    elif isinstance(value, int | float):
        limit, flag = _limit(name, config)
        if abs(value) > limit:
            yield f"must be at most {limit:.10g}{flag}"


def _limit(name: str, config: ModelSettings) -> tuple[float, str]:
    words = set(name.lower().split("_"))
    if words & {"area", "pixels"}:
        return config.max_pixels, " (--max-pixels)"
    if words & {"width", "height", "resolution", "size"}:
        return math.isqrt(config.max_pixels), " (--max-pixels)"
    if words & {"steps", "iterations", "iters"}:
        return config.max_steps, " (--max-steps)"
    if "frames" in words or words >= {"video", "length"}:
        return config.max_frames, " (--max-frames)"
    if words & {"duration", "seconds"} or name.endswith("_in_s"):
        return config.max_seconds, " (--max-seconds)"
    if words & {"length", "len", "tokens"}:
        return 4096, ""
    if words & {"num", "layers", "order", "repeat", "chunks"} and "timesteps" not in words:
        return 64, ""
    return MAX_NUMBER, ""
