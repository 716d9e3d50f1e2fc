"""Convolutions that need less arithmetic, for CPUs, where arithmetic limits their speed.

Winograd's F(4x4, 3x3) makes a tile of 4x4 outputs from 6x6 inputs with 36 products for each pair of
channels, where the plain way takes 144. Its relative error in float32 is about 3e-6. It only pays
while the transformed tiles stay in the cache, which Inductor cannot arrange, so compiled blocks
call `winograd.cpp` as an operator.
"""

import ctypes
import os
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from stages.features.layout import linear_for_processor

SOURCE = Path(__file__).with_name("winograd.cpp")
FEWEST_PIXELS = 64
"""For a smaller image, transforming the filters costs more than it saves."""
TILES_AT_ONCE = 128

_convolve: Callable[..., None] | None = None


def build_library(file: Path) -> None:
    if not file.exists():
        flags = ["-O3", "-march=native", "-fopenmp", "-fno-strict-aliasing", "-shared", "-fPIC"]
        partial = file.with_suffix(".part")
        subprocess.run([os.environ.get("CXX", "g++"), *flags, SOURCE, "-o", partial], check=True)
        partial.replace(file)


def load_library(file: Path) -> None:
    global _convolve
    function = ctypes.CDLL(str(file)).convolve
    function.argtypes, function.restype = [ctypes.c_void_p] * 4 + [ctypes.c_int64] * 6, None
    _convolve = function


def conv2d(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    stride: Sequence[int] = (1, 1),
    padding: Sequence[int] = (0, 0),
    dilation: Sequence[int] = (1, 1),
    groups: int = 1,
) -> Any:
    """Decompose `aten.conv2d`, but leave alone the cases that this cannot make faster."""
    if x.ndim != 4 or groups != 1 or {*stride, *dilation} != {1}:
        return NotImplemented
    pixels, channels_last = x.shape[2] * x.shape[3], x.permute(0, 2, 3, 1)
    # Comparing a size that is still a symbol would tie the compiled block to the answer.
    suits = type(pixels) is int and pixels >= FEWEST_PIXELS
    suits = suits and not (weight.shape[0] % 32 or weight.shape[1] % 32)
    if weight.shape[2:] == (1, 1) and {*padding} == {0}:
        y = linear_for_processor(channels_last, weight.flatten(1))
    elif weight.shape[2:] == (3, 3) and {*padding} == {1} and suits:
        filters = weight.permute(2, 3, 1, 0).contiguous()
        y = torch.ops.triptych.winograd(channels_last.contiguous(), filters)
    else:
        return NotImplemented
    return (y if bias is None else y + bias).permute(0, 3, 1, 2)


def _empty_output(x: torch.Tensor, filters: torch.Tensor) -> torch.Tensor:
    return x.new_empty((*x.shape[:3], filters.shape[3]))


def _winograd(x: torch.Tensor, filters: torch.Tensor) -> torch.Tensor:
    """`x` is (images, height, width, channels), and `filters` is (3, 3, channels, outputs)."""
    if _convolve is None or not x.dtype == filters.dtype == torch.float32:
        raise RuntimeError("Winograd's convolution needs its library, and float32")
    x, filters, y = x.contiguous(), filters.contiguous(), _empty_output(x, filters)
    (images, height, width, channels), outputs = x.shape, filters.shape[3]
    tiles = images * -(-height // 4) * -(-width // 4)
    most = min(tiles, TILES_AT_ONCE)
    scratch = x.new_empty(36 * ((most + 1) * (channels + outputs) + 16) + 6 * channels * outputs)
    addresses = [tensor.data_ptr() for tensor in (x, filters, y, scratch)]
    for first in range(0, tiles, most):
        _convolve(*addresses, first, min(most, tiles - first), height, width, channels, outputs)
    return y


torch.library.define("triptych::winograd", "(Tensor x, Tensor filters) -> Tensor")
torch.library.impl("triptych::winograd", "cpu", _winograd)
torch.library.register_fake("triptych::winograd", _empty_output)
