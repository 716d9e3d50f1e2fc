"""How much memory a component's weights take, from their names, dtypes and shapes."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from stages.checkpoint.blocks import LARGEST_SHARE, largest_block

Header = Mapping[str, tuple[str, Sequence[int]]]
"""It maps each tensor's name to its dtype, as safetensors spells that, and its shape."""

_DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_OF_A_QUANTIZER = re.compile(r"\.weight[.:]|\._weight_|\.SCB$")
_NEVER_QUANTIZED = re.compile(r"embed|shared|lm_head|attention_bias")
"""Transformers' quantizers leave these matrices alone."""


@dataclass(frozen=True)
class Contents:
    parameters: int = 0
    stored_dtype: str | None = None
    """This is the dtype of most parameters, unless it is not one to compute with."""
    plain: int = 0
    """So many of the parameters are held in the dtype that the component computes in."""
    linear: int = 0
    """So many of those are in the matrices that `--quantize` would quantize."""
    quantized_bytes: int = 0
    """The other parameters and their scales take this much, in memory as in their files."""
    largest_block: float = LARGEST_SHARE
    """This is the share of the weights in the largest block."""

    @classmethod
    def of(cls, header: Header, library: str, quantized: bool = False) -> "Contents":
        """Unless the component is `quantized`, loading widens every tensor."""
        counts: Counter[str | None] = Counter()
        layers: Counter[str] = Counter()
        plain = linear = quantized_bytes = 0
        for name, (dtype, shape) in header.items():
            counts[_DTYPES.get(dtype)] += (count := math.prod(shape))
            if quantized and (dtype not in _DTYPES or _OF_A_QUANTIZER.search(name)):
                quantized_bytes += (size := count * _bytes_of(dtype))
            else:
                plain, size = plain + count, 2 * count
                skipped = library == "transformers" and _NEVER_QUANTIZED.search(name)
                linear += count * (len(shape) == 2 and not quantized and not skipped)
            layers[name.rpartition(".")[0]] += size
        usual = max(counts, key=counts.__getitem__, default=None)
        return cls(counts.total(), usual, plain, linear, quantized_bytes, largest_block(layers))

    @classmethod
    def guessed(cls, parameters: int, dtype: str | None) -> "Contents":
        """This is for tensors of which only the total is known."""
        return cls(parameters, dtype, plain=parameters, linear=parameters)


def _bytes_of(dtype: str) -> int:
    bits = re.search(r"\d+", dtype)
    return max(1, int(bits[0]) // 8) if bits else 1
