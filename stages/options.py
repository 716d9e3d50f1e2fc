"""How a model is loaded and run."""

import math
from dataclasses import dataclass
from pathlib import Path

from stages.checkpoint import DENOISER, stage_of
from stages.checkpoint.components import Component, FileChoice
from stages.checkpoint.dtypes import DTYPE_BYTES, dtype_in, parse_dtype
from stages.runtime.process import has_gpu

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
    variant: str | None = None
    allow_pickle: bool = False
    best_dtype: str | None = None
    """That of the denoisers' device, for a stage that may run on another kind."""

    def __post_init__(self) -> None:
        parse_dtype(self.dtype)
        if self.quantize is not None:
            check_quantization(self.quantize)
        if self.step_cache is not None:
            parse_step_cache(self.step_cache)

    def file_choice(self, gpus: bool | None = None) -> FileChoice:
        """`gpus` says whether there are any, if that is not for this machine to tell."""
        offered = has_gpu() if gpus is None else gpus
        on_gpu = offered if self.device == "auto" else self.device != "cpu"
        return FileChoice(self.variant, self.allow_pickle, self.dtype, on_gpu)

    def weight_bytes(self, name: str, component: Component, dtype: str) -> int:
        """What the component takes in memory, when it computes in `dtype`."""
        quantized = self.quantize and stage_of(name) == DENOISER
        bytes_each = 1 if quantized else DTYPE_BYTES[dtype]
        return component.quantized_bytes or component.parameters * bytes_each

    def dtype_of(self, component: str, automatic: str) -> str:
        return dtype_in(self.dtype, component, automatic)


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
