"""Bringing prompts of different lengths into one batch.

A denoiser takes its prompts in one of two forms. A tensor with a mask is padded here. A list with a
tensor for each row is padded by the denoiser itself. `stages.batching.joining` checks that padding
does not change the result.
"""

import inspect
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch.nn.functional import pad

from stages.cut.calls import Call
from stages.features.projections import PROMPT

_MASKS = ("encoder_hidden_states_mask", "encoder_attention_mask", "encoder_mask", "attention_mask")
"""These are the names that diffusers gives a prompt's mask, across all model families."""


class Padding:
    """Pads the prompts in the calls of one module."""

    def __init__(self, module: torch.nn.Module) -> None:
        taken = inspect.signature(module.forward).parameters
        self._mask = next((name for name in _MASKS if name in taken), None)

    def suits(self, call: Call) -> bool:
        return self._is_masked(call) or any(map(_is_prompt_list, call.leaves))

    def signature(self, call: Call) -> Hashable:
        """Give a value that is equal for calls that differ only in the lengths of their prompts."""
        if call.without_prompt is None:
            call.without_prompt = self._changed(call, lambda prompt, _: prompt[:, :0]).signature
        return call.without_prompt

    def level(self, calls: Sequence[Call], filling: float = 0.0) -> Sequence[Call]:
        if not self._is_masked(calls[0]):
            return calls
        length = max(call.inputs[1][PROMPT].shape[1] for call in calls)

        def padded(tensor: torch.Tensor, is_mask: bool) -> torch.Tensor:
            missing = (0, length - tensor.shape[1])
            return pad(tensor, missing) if is_mask else pad(tensor, (0, 0, *missing), value=filling)

        return [self._changed(call, padded) for call in calls]

    def at_another_length(self, call: Call) -> Call:
        """Change the prompt's length by so much that a model cannot round the two to one length."""

        def resized(tensor: torch.Tensor, _: bool) -> torch.Tensor:
            length = tensor.shape[1]
            return tensor[:, torch.arange(length + 40 if length < 80 else length // 2) % length]

        return self._changed(call, resized)

    def _is_masked(self, call: Call) -> bool:
        prompt, mask = call.inputs[1].get(PROMPT), call.inputs[1].get(self._mask or "")
        if not (self._mask and isinstance(prompt, torch.Tensor) and prompt.ndim == 3):
            return False
        return mask is None or (isinstance(mask, torch.Tensor) and mask.shape == prompt.shape[:2])

    def _changed(self, call: Call, change: Callable[[torch.Tensor, bool], torch.Tensor]) -> Call:
        """`change` gets each tensor of (rows, length, ...), and whether that is the mask."""
        if not self._is_masked(call):
            return call.with_leaves(
                [change(row[None], False)[0] for row in leaf] if _is_prompt_list(leaf) else leaf
                for leaf in call.leaves
            )
        assert self._mask
        args, kwargs = call.inputs
        prompt, mask = kwargs[PROMPT], kwargs.get(self._mask)
        # Pipelines leave out a mask that hides nothing.
        mask = prompt.new_ones(prompt.shape[:2], dtype=torch.bool) if mask is None else mask
        mask = mask if mask.is_floating_point() else mask.bool()
        changed = {PROMPT: change(prompt, False), self._mask: change(mask, True)}
        return Call(call.module, (args, kwargs | changed), call.state)


def _is_prompt_list(leaf: Any) -> bool:
    rows = leaf if isinstance(leaf, list) else [None]
    return all(isinstance(row, torch.Tensor) and row.ndim == 2 for row in rows)
