"""How a model is loaded and run."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

from stages.checkpoint import DENOISER, stage_of

DTYPE_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}
DECODE_TOKENS = 2048
"""Samples are decoded together up to this many denoiser tokens. A larger one fills a device."""
QUANTIZATIONS = {"int8": "Int8WeightOnlyConfig", "float8": "Float8WeightOnlyConfig"}
"""By their names in torchao. Each takes one byte a weight."""
STEP_CACHES = {"first_block": 0.05, "taylorseer": 5}
"""With diffusers' defaults for the threshold and for the interval."""


@dataclass(frozen=True)
class Options:
    device: str = "auto"
    dtype: str = "auto"
    """A name, with exceptions by component if needed: `bfloat16,vae=float32`."""
    max_batch_size: int = 8
    batch_tokens: int | None = None
    """The most tokens in one forward pass. None measures how many the device gains from."""
    prompt_cache_bytes: int = 512 * 2**20
    lora_cache_bytes: int = 2 * 2**30
    controlnets: tuple[tuple[str, str], ...] = ()
    """Each with its name, and its folder or hub id."""
    compile: bool = False
    compile_dir: Path | None = None
    attention_backend: str | None = None
    quantize: str | None = None
    step_cache: str | None = None
    """A name, with its threshold or interval if needed: `first_block:0.1`."""

    def __post_init__(self) -> None:
        parse_dtype(self.dtype)
        if self.quantize is not None:
            check_quantization(self.quantize)
        if self.step_cache is not None:
            parse_step_cache(self.step_cache)

    def with_dtype(self, automatic: str) -> "Options":
        """These options, with `automatic` wherever they leave the dtype to the device."""
        chosen = {"": "auto", **parse_dtype(self.dtype)}
        parts = (f"{key}={automatic if name == 'auto' else name}" for key, name in chosen.items())
        return replace(self, dtype=",".join(parts))

    def bytes_per_weight(self, component: str, automatic: str) -> int:
        quantized = self.quantize and stage_of(component) == DENOISER
        return 1 if quantized else DTYPE_BYTES[self.dtype_of(component, automatic)]

    def dtype_of(self, component: str, automatic: str) -> str:
        chosen = parse_dtype(self.dtype)
        name = chosen.get(component, chosen.get("", "auto"))
        return automatic if name == "auto" else name


def check_quantization(name: str) -> None:
    if name not in QUANTIZATIONS:
        raise ValueError(f"unknown quantization {name!r}; choose from {', '.join(QUANTIZATIONS)}")


def parse_step_cache(text: str) -> tuple[str, float]:
    name, colon, number = (part.strip() for part in text.lower().partition(":"))
    if (name := name.replace("-", "_")) not in STEP_CACHES:
        raise ValueError(f"unknown step cache {name!r}; choose from {', '.join(STEP_CACHES)}")
    try:
        amount = float(number) if colon else STEP_CACHES[name]
    except ValueError:
        amount = math.nan
    if name == "first_block" and not 0 <= amount < math.inf:
        raise ValueError(f"first_block takes a threshold like 0.1, not {number!r}")
    if name == "taylorseer" and not (amount >= 1 and float(amount).is_integer()):
        raise ValueError(f"taylorseer takes a whole number of steps like 3, not {number!r}")
    return name, amount


def parse_dtype(text: str) -> dict[str, str]:
    """Dtype names by component, under "" for all the others."""
    chosen = {}
    for part in text.split(","):
        component, _, name = (word.strip() for word in part.rpartition("="))
        if name != "auto" and name not in DTYPE_BYTES:
            raise ValueError(f"unknown dtype {name!r}; choose from auto, {', '.join(DTYPE_BYTES)}")
        chosen[component] = name
    return chosen
