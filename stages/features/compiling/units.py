"""Which parts of a model are worth compiling."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from diffusers.models.resnet import ResnetBlock2D

from stages.checkpoint import DECODER, DENOISER, stage_of
from stages.features.compiling.requests import is_wrapped
from stages.runtime.private import BLOCK_LISTS
from stages.runtime.tensors import named_weights


class Unit(NamedTuple):
    module: torch.nn.Module
    whole: bool = False
    """It is a whole network, whose compiled code serves one size at any batch size."""
    optional: bool = False
    """It gains less, or takes long to compile. So it is compiled only for sizes that recur."""


def find_units(modules: Mapping[str, Any], device: torch.device, step_cache: bool) -> list[Unit]:
    """Give the denoisers' repeated blocks, and on a CPU the networks that convolve.

    Those gain from `convolutions`. On a GPU, the compiling process would need room for a second
    copy of their weights. A text encoder is left as it is, since it is nearly all matrix products.
    """
    units = []
    for name, module in modules.items():
        stage, blocks = stage_of(name), repeated_blocks(module)
        if stage == DENOISER:
            units += [Unit(block) for block in blocks] or [Unit(module, whole=True)]
        if stage == DENOISER and blocks and not step_cache:
            network = module
        elif stage == DECODER:
            network = getattr(module, "decoder", None)
        else:
            continue
        if device.type == "cpu" and network is not None and _convolves_in_float32(network):
            units.append(Unit(network, whole=True, optional=True))
    # Models can have a VAE in common.
    return [unit for unit in units if not is_wrapped(unit.module)]


def _convolves_in_float32(module: torch.nn.Module) -> bool:
    plain = all(weight.dtype == torch.float32 for weight in module.parameters())
    return plain and any(isinstance(layer, ResnetBlock2D) for layer in module.modules())


def repeated_blocks(module: Any) -> list[torch.nn.Module]:
    """Find the repeated blocks. If a model names none, its no-split modules are the same ones."""
    names = next(filter(None, (getattr(module, name, None) for name in BLOCK_LISTS)), ())
    named = {layer for layer in module.modules() if type(layer).__name__ in names}
    return [
        layer
        for layer in module.modules()
        if layer in named and len(named & set(layer.modules())) == 1 and named_weights(layer)
    ]
