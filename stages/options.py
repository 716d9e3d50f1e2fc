"""How a model is loaded and run."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from stages.checkpoint import DENOISER, stage_of
from stages.checkpoint.components import Component, FileChoice
from stages.checkpoint.dtypes import DTYPE_BYTES, by_component, dtype_in, parse_dtype
from stages.runtime.process import has_gpu

DECODE_TOKENS = 2048
"""Samples are decoded together up to this many denoiser tokens. A larger one fills a device."""
QUANTIZATIONS = {"int8": "Int8WeightOnlyConfig", "float8": "Float8WeightOnlyConfig"}
"""The values are torchao's names for these methods. Each stores a weight in one byte."""
STEP_CACHES = {"first_block": 0.05, "taylorseer": 5}
"""The values are diffusers' defaults: a threshold for the first, and an interval for the second."""


class IpAdapterSource(NamedTuple):
    name: str
    path: str
    image_encoder: str | None = None
    """This is a folder or a hub id. With None, the model has an image encoder of its own."""


@dataclass(frozen=True)
class Options:
    device: str = "auto"
    dtype: str = "auto"
    """This is a dtype's name, with optional exceptions by component: `bfloat16,vae=float32`."""
    max_batch_size: int = 8
    batch_tokens: int | None = None
    """This limits the tokens in one forward pass. With None, the best limit is learned."""
    prompt_cache_bytes: int = 512 * 2**20
    lora_cache_bytes: int = 2 * 2**30
    controlnets: tuple[tuple[str, str], ...] = ()
    """Each pair holds a ControlNet's name, and its folder or hub id."""
    compile: bool = False
    compile_dir: Path | None = None
    attention_backend: str | None = None
    quantize: str | None = None
    """This is the denoisers' method, and any for other components: `int8,text_encoder=int8`."""
    step_cache: str | None = None
    """This is a cache's name, with an optional threshold or interval: `first_block:0.1`."""
    variant: str | None = None
    allow_pickle: bool = False
    best_dtype: str | None = None
    """This is the best dtype of the denoisers' device. Another stage may run on another kind."""
    cuda_graphs: bool = False
    pinned_copies: bool = False
    gpus_per_denoiser: int = 1
    memory_limits: Mapping[str, float] = field(default_factory=dict, hash=False)
    """These are the most bytes of weights on a device while each stage runs. The rest is streamed.

    Without any, all the weights are resident.
    """
    controlnet_cache_bytes: int = 6 * 2**30
    ip_adapters: tuple[IpAdapterSource, ...] = ()

    def __post_init__(self) -> None:
        parse_dtype(self.dtype)
        if self.quantize is not None:
            parse_quantization(self.quantize)
        if self.step_cache is not None:
            parse_step_cache(self.step_cache)

    def file_choice(self, gpus: bool | None = None) -> FileChoice:
        """`gpus` says whether the model will have GPUs. With None, this machine is checked."""
        offered = has_gpu() if gpus is None else gpus
        on_gpu = offered if self.device == "auto" else self.device != "cpu"
        return FileChoice(self.variant, self.allow_pickle, self.dtype, on_gpu)

    def weight_bytes(self, name: str, component: Component, dtype: str) -> int:
        """Give the bytes that the component takes in memory when it computes in `dtype`."""
        contents = component.contents
        single = contents.linear if self.quantization_of(name) else 0
        return contents.quantized_bytes + single + (contents.plain - single) * DTYPE_BYTES[dtype]

    def quantization_of(self, component: str) -> str | None:
        chosen = parse_quantization(self.quantize) if self.quantize else {}
        name = chosen.get(component, chosen.get("") if stage_of(component) == DENOISER else None)
        return None if name == "none" else name

    def dtype_of(self, component: str, automatic: str) -> str:
        return dtype_in(self.dtype, component, automatic)


@dataclass(frozen=True)
class BatchSize:
    """What a denoiser has learned about the tokens in one pass."""

    allowed: int = 1
    """Passes up to this size are quick, or twice a size that paid."""
    paying: int = 0
    """This is the largest size that was seen to gain over its half."""
    ceiling: int | None = None
    """This is half of a size that was seen to gain nothing."""

    @property
    def tokens(self) -> int:
        return min(self.allowed, self.ceiling or self.allowed)


def parse_quantization(text: str) -> dict[str, str]:
    """Give the methods by component. The key "" stands for the denoisers."""
    return by_component(text, "quantization", [*QUANTIZATIONS, "none"])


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
