"""Projecting a sample's prompt once, and not at every step.

A denoiser passes the prompt through some linear layers before anything that changes has touched it:
its embedder, or the keys and values of its cross-attention. Those layers are found by watching what
they are given. Their results last as long as the sample's own tensor does, unchanged.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from stages.runtime.private import version_of
from stages.runtime.subclassing import stock_class

PROMPT = "encoder_hidden_states"
"""This is diffusers' name for a denoiser's argument that holds the prompt."""


class PromptProjections:
    """Owns the projected prompts of one model's samples. Only for the model's thread."""

    def __init__(self) -> None:
        self.layers: set[torch.nn.Linear] = set()
        """These have been seen to take a prompt."""
        self.prompt: torch.Tensor | None = None
        """This is the prompt of the pass that is running."""
        self._version = 0
        self._parts: Sequence[torch.Tensor] = ()
        self._known = WeakIdKeyDictionary()

    def begin(self, prompt: Any, parts: Sequence[Any]) -> None:
        """`prompt` has the rows of the samples' own `parts`, interleaved."""
        if all(map(_counts_writes, (prompt, *parts))) and len(prompt) == sum(map(len, parts)):
            self.prompt, self._version, self._parts = prompt, version_of(prompt), parts

    def end(self) -> None:
        self.prompt, self._parts = None, ()

    def has(self, input: torch.Tensor | None) -> bool:
        return input is self.prompt and version_of(input) == self._version

    def of(self, layer: torch.nn.Linear) -> torch.Tensor:
        """Give the layer's output for the pass's prompt, as a tensor that the model may change."""
        self.layers.add(layer)
        outputs = []
        for part in self._parts:
            if self._known.get(part, (None,))[0] != version_of(part):
                self._known[part] = version_of(part), {}
            known = self._known[part][1]
            if layer not in known:
                plain: Any = stock_class(type(layer))
                known[layer] = plain.forward(layer, part)
            outputs.append(known[layer])
        return torch.stack(outputs, dim=1).flatten(0, 1)


def _counts_writes(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.ndim > 1 and not value.is_inference()
