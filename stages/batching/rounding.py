"""How much of a difference between two results a model's own rounding explains."""

from collections.abc import Callable
from typing import Any

import torch

from stages.runtime.private import pytree
from stages.runtime.tensors import distance

NUDGED_EVERY = 61
ROUNDING_MARGIN = 2
"""Two results may differ by this many times what the model's rounding was seen to change."""


def rounding_of(forward: Callable[[Any], Any], inputs: Any, output: Any) -> float:
    """Measure how far the output moves when a few of the inputs are rounded the other way.

    Summing in another order causes errors of that size inside, and a deeper model amplifies them
    more.
    """
    return distance(forward(pytree.tree_map_only(torch.Tensor, _nudged, inputs)), output)


def _nudged(tensor: torch.Tensor) -> torch.Tensor:
    if not tensor.is_floating_point() or tensor.ndim < 3:
        return tensor
    copy = tensor.clone(memory_format=torch.contiguous_format)
    copy.view(-1)[::NUDGED_EVERY] *= 1 + torch.finfo(tensor.dtype).eps
    return copy
