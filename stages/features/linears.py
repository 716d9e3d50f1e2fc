"""The one change that is made to a denoiser's linear layers, for what varies from pass to pass."""

import functools
from collections.abc import Iterable
from typing import Any

import torch

from stages.features.lora_slots import LoraSlots
from stages.features.projections import PromptProjections
from stages.runtime.subclassing import subclass


class Linears:
    """Has each layer take its prompt's projection from a cache, and then add its rows' LoRAs."""

    def __init__(self, denoisers: Iterable[torch.nn.Module], slots: LoraSlots) -> None:
        self.slots, self.projections = slots, PromptProjections()
        classes: dict[type, type] = {}
        for layer in {layer for module in denoisers for layer in linears_of(module).values()}:
            if (stock := type(layer)) not in classes:
                subclass(layer, forward=self._around(stock.forward))
            # Python looks attributes up faster where the layers share their class.
            layer.__class__ = classes.setdefault(stock, type(layer))

    def _around(self, multiply: Any) -> Any:
        slots, projections = self.slots, self.projections

        @functools.wraps(multiply)
        def forward(layer: torch.nn.Linear, *args: Any, **kwargs: Any) -> Any:
            input: Any = args[0] if args else next(iter(kwargs.values()))
            if (
                input is projections.prompt
                and len(args) + len(kwargs) == 1
                and projections.has(input)
            ):
                output = projections.of(layer)
            else:
                output = multiply(layer, *args, **kwargs)
            return slots.add(layer, input, output) if slots.worn else output

        return forward


def linears_of(module: torch.nn.Module) -> dict[str, torch.nn.Linear]:
    return {n: layer for n, layer in module.named_modules() if isinstance(layer, torch.nn.Linear)}
