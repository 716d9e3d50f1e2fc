"""Fitting a module to the processor: its weights' layout and its matrix library."""

import functools
from pathlib import Path

import torch
from diffusers.models.resnet import ResnetBlock2D

from stages.runtime.private import one_dnn_linear


class OneDnnLinear(torch.nn.Linear):
    """Torch multiplies with MKL, which leaves AVX-512 unused on AMD's processors."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        plain = input.dtype == self.weight.dtype == torch.float32 and input.ndim > 1
        if not plain or torch.is_autocast_enabled("cpu"):
            return super().forward(input)
        return _one_dnn(input, self.weight, self.bias)


def lay_out_for_processor(module: torch.nn.Module, copying: bool = True) -> None:
    """This changes rounding, so it is not for half precision, where a lone sample must be exact.

    Without `copying`, the weights stay as their mapped files have them.
    """
    layers = list(module.modules())
    looked_up = {id(layer.weight) for layer in layers if isinstance(layer, torch.nn.Embedding)}
    # Other convolutional models may `view` their activations in ways that need channels first.
    channels_last = any(isinstance(layer, ResnetBlock2D) for layer in layers)
    for layer in layers:
        weight = getattr(layer, "weight", None)
        if type(weight) is not torch.nn.Parameter or weight.is_meta or id(weight) in looked_up:
            continue
        if type(layer) is torch.nn.Linear and one_dnn_is_faster():
            layer.__class__ = OneDnnLinear
        elif type(layer) is torch.nn.Linear and copying:
            weight.data = weight.data.t().contiguous().t()
        elif type(layer) is torch.nn.Conv2d and channels_last and copying:
            weight.data = weight.data.contiguous(memory_format=torch.channels_last)


def linear_for_processor(input: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return _one_dnn(input, weight, None) if one_dnn_is_faster() else input @ weight.t()


@functools.cache
def one_dnn_is_faster() -> bool:
    """This goes by the CPU and not by timing, as workers must agree to share compiled blocks."""
    wide = torch.backends.mkldnn.is_available() and "512" in torch.backends.cpu.get_cpu_capability()
    return wide and "AuthenticAMD" in Path("/proc/cpuinfo").read_text()


def _one_dnn(input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    # The operator would do this too, but here it also gathers a `Shard`, which it cannot be given.
    output: torch.Tensor = one_dnn_linear()(input.contiguous(), weight, bias, "none", [], "")
    return output
