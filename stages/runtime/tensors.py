"""Finding, copying and comparing the tensors inside a nested value."""

from enum import Enum
from typing import Any

import torch

from stages.runtime.private import pytree

PLAIN = (type(None), bool, int, float, str, torch.dtype, torch.device)


def tensors(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def named_weights(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    parameters = module.named_parameters(remove_duplicate=False)
    return dict([*parameters, *module.named_buffers(remove_duplicate=False)])


def cloned(value: Any) -> Any:
    if type(value) is tuple and all(isinstance(item, torch.Tensor) for item in value):
        # Nearly every step gives a tuple of tensors, and walking it as a tree is slower than the
        # copy.
        return tuple(item.clone() for item in value)
    return pytree.tree_map_only(torch.Tensor, torch.clone, value)


def agree(left: Any, right: Any, tolerance: float) -> bool:
    """Say whether two values hold the same tensors, within a relative error. NaN never agrees."""
    lefts, rights = tensors(left), tensors(right)
    return len(lefts) == len(rights) and all(
        a.shape == b.shape and (a.float() - b.float()).norm() <= tolerance * b.float().norm()
        for a, b in zip(lefts, rights, strict=True)
    )


def distance(left: Any, right: Any) -> float:
    """Give the largest relative error among the tensors of two values of the same shapes."""
    pairs = zip(tensors(left), tensors(right), strict=True)
    errors = ((a.float() - b.float()).norm() / b.float().norm() for a, b in pairs)
    return max((float(error.nan_to_num(0, 0)) for error in errors), default=0.0)


def is_transparent(value: Any) -> bool:
    """Say whether the value is free of objects that could hide tensors, like a key-value cache."""
    return all(isinstance(leaf, (torch.Tensor, *PLAIN)) for leaf in pytree.tree_leaves(value))


def holds_state(value: Any) -> bool:
    """Say whether the value is a plain object with attributes, as a key-value cache is."""
    inert = isinstance(value, torch.Tensor | Enum) or callable(value)
    return not inert and hasattr(value, "__dict__")


def rounds_coarsely(value: Any) -> bool:
    """Say whether any of its tensors is in half precision, or on CUDA, which convolves in TF32."""
    return any(t.is_cuda or t.dtype in (torch.float16, torch.bfloat16) for t in tensors(value))
