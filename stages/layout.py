"""Laying weights out in memory as a processor reads them fastest. The values stay the same."""

import torch
from diffusers.models.resnet import ResnetBlock2D


def lay_out_for_processor(module: torch.nn.Module) -> None:
    """It changes rounding, so it is not for half precision, where a lone sample must be exact."""
    layers = list(module.modules())
    looked_up = {id(layer.weight) for layer in layers if isinstance(layer, torch.nn.Embedding)}
    # Other convolutional models may `view` their activations in ways that need channels first.
    channels_last = any(isinstance(layer, ResnetBlock2D) for layer in layers)
    for layer in layers:
        weight = getattr(layer, "weight", None)
        if type(weight) is not torch.nn.Parameter or id(weight) in looked_up:
            continue
        if type(layer) is torch.nn.Linear:
            weight.data = weight.data.t().contiguous().t()
        elif type(layer) is torch.nn.Conv2d and channels_last:
            weight.data = weight.data.contiguous(memory_format=torch.channels_last)
