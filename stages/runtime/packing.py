"""Copying values that hold tensors off a device, and back onto one."""

import importlib
import io
import marshal
import pickle
from collections.abc import Mapping
from types import CellType, CodeType, FunctionType
from typing import Any

import cloudpickle
import numpy as np
import torch
from diffusers.models.autoencoders.vae import DiagonalGaussianDistribution

from stages.errors import CannotSplit, one_line
from stages.work import Packed


def pack(value: Any, device: torch.device, pinned: bool = False) -> Packed:
    """Copy `value`, noting which of its tensors belong on the device and which on the host.

    With `pinned` the host does not wait. The buffers are filled once the device has caught up.
    """
    buffers: list[np.ndarray] = []
    seen: dict[int, tuple[torch.Tensor, Any]] = {}

    class Packer(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, item: Any) -> Any:
            # The distribution's other tensors follow from this one, and are twice the size.
            if type(item) is DiagonalGaussianDistribution:
                return type(item), (item.parameters, item.deterministic)
            # Only functions are copied by value, for which cloudpickle must also name the type of
            # their code. A class that was made at run time is refused.
            if isinstance(item, FunctionType) or item is CodeType:
                return super().reducer_override(item)
            # Pickle would add its items through a `__setitem__` whose attributes are not yet set.
            if _is_dict_with_attributes(item):
                return _empty, (type(item),), (vars(item), [*item.items()]), None, None, _fill
            return NotImplemented

        def persistent_id(self, item: Any) -> Any:
            if not isinstance(item, torch.Tensor):
                return None
            if id(item) in seen:
                return seen[id(item)][1]
            later = pinned and item.device == device
            host = torch.empty(item.shape, dtype=item.dtype, pin_memory=later).copy_(item, later)
            # The buffer holds raw bytes, because NumPy has no bfloat16.
            buffers.append(host.view(-1).view(torch.uint8).numpy())
            # The layout decides which kernels run, and so how half precision rounds.
            strides = torch.empty_like(item, device="meta").stride()
            place = len(buffers) - 1, item.dtype, tuple(item.shape), strides, item.device == device
            seen[id(item)] = item, place
            return place

    file = io.BytesIO()
    try:
        Packer(file, pickle.HIGHEST_PROTOCOL).dump(value)
    except (pickle.PicklingError, AttributeError, TypeError, RecursionError) as error:
        raise CannotSplit(f"it keeps something that cannot be sent: {one_line(error)}") from None
    # Only the garbage collector frees the class above, so it must not keep tensors alive.
    seen.clear()
    return Packed(file.getvalue(), tuple(buffers))


def unpack(
    packed: Packed, device: torch.device, former_names: Mapping[str, Any] = {}, pinned: bool = False
) -> Any:
    """Make a fresh copy of the value, which the caller may change.

    Users keep pickled work, so `former_names` maps what a release called a class to that class.
    With `pinned`, the host does not wait for the device.
    """
    known = {f"stages.packing.{f.__name__}": f for f in (_function, _empty, _fill)}
    known.update(former_names)

    class Unpacker(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            return known.get(f"{module}.{name}") or super().find_class(module, name)

        def persistent_load(self, reference: Any) -> torch.Tensor:
            index, dtype, shape, strides, on_device = reference
            later = pinned and on_device
            host = torch.empty(shape, dtype=dtype, pin_memory=later)
            host.view(-1).view(torch.uint8).numpy()[:] = packed.buffers[index]
            if host.stride() != strides:
                host = torch.empty_strided(shape, strides, dtype=dtype, pin_memory=later).copy_(
                    host
                )
            return host.to(device, non_blocking=later) if on_device else host

    return Unpacker(io.BytesIO(packed.pickled)).load()


def _function(
    code: bytes, module: str, captured: list[Any], defaults: Any, keyword_defaults: Any
) -> FunctionType:
    """Rebuild a lambda in work that a release has pickled."""
    names, closure = vars(importlib.import_module(module)), tuple(map(CellType, captured))
    function = FunctionType(marshal.loads(code), names, None, defaults, closure)
    function.__kwdefaults__ = keyword_defaults
    return function


def _is_dict_with_attributes(item: Any) -> bool:
    """Say whether it is a dict that has attributes and defines no pickling of its own."""
    if not isinstance(item, dict) or not getattr(item, "__dict__", None):
        return False
    hooks = ("__reduce__", "__reduce_ex__", "__getstate__", "__setstate__")
    return all(getattr(type(item), hook, None) is getattr(dict, hook, None) for hook in hooks)


def _empty(cls: type[dict[Any, Any]]) -> dict[Any, Any]:
    return cls.__new__(cls)


def _fill(target: dict[Any, Any], state: tuple[dict[str, Any], list[tuple[Any, Any]]]) -> None:
    vars(target).update(state[0])
    dict.update(target, state[1])
