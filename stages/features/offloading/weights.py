"""The plain tensors inside a weight, which may be quantized by any of several libraries."""

import copy
from collections.abc import Callable
from typing import Any

import torch

Convert = Callable[[torch.Tensor], torch.Tensor]


def rebuilt(weight: Any, convert: Convert) -> Any:
    """Give a parameter like this one, of `convert(tensor)` for each plain tensor in it."""
    if hasattr(weight, "bnb_quantized") or hasattr(weight, "SCB"):
        return _of_bitsandbytes(weight, convert)
    return torch.nn.Parameter(_converted(weight, convert), requires_grad=False)


def plain_tensors(weight: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []

    def note(tensor: torch.Tensor) -> torch.Tensor:
        found.append(tensor)
        return tensor

    rebuilt(weight, note)
    return found


def bytes_of(weight: Any) -> int:
    """A quantized weight itself reports another size."""
    return sum(tensor.nbytes for tensor in plain_tensors(weight))


def forget_copies(layer: torch.nn.Module) -> None:
    """An 8-bit layer of bitsandbytes takes its weight's tensors over at its first call."""
    if hasattr(state := getattr(layer, "state", None), "SCB"):
        vars(state).update(CB=None, SCB=None)


def _converted(weight: Any, convert: Convert) -> Any:
    if not hasattr(weight, "__tensor_flatten__"):
        return convert(weight.detach())
    names, about = weight.__tensor_flatten__()
    inner = {name: _converted(getattr(weight, name), convert) for name in names}
    return type(weight).__tensor_unflatten__(inner, about, weight.shape, weight.stride())


def _of_bitsandbytes(weight: Any, convert: Convert) -> Any:
    """It keeps a weight's scales in attributes."""
    data = convert(weight.data)
    other = data.as_subclass(type(weight))
    vars(other).update(vars(weight))
    if getattr(weight, "SCB", None) is not None:
        vars(other).update(CB=data, SCB=convert(weight.SCB))
    if state := getattr(weight, "quant_state", None):
        vars(other).update(quant_state=_converted_state(state, convert))
    return other


def _converted_state(state: Any, convert: Convert) -> Any:
    other = copy.copy(state)
    vars(other).update({k: convert(v) for k, v in vars(state).items() if torch.is_tensor(v)})
    other.state2 = state.state2 and _converted_state(state.state2, convert)
    return other
