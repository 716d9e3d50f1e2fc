"""Copying values that hold tensors off a device, and back onto one."""

import io
import pickle
from typing import Any

import numpy as np
import torch
from diffusers.models.autoencoders.vae import DiagonalGaussianDistribution

from stages.errors import CannotSplit, one_line
from stages.work import Packed


def pack(value: Any, device: torch.device) -> Packed:
    """Copy `value`, noting which of its tensors belong on the device and which on the host."""
    buffers: list[np.ndarray] = []
    seen: dict[int, tuple[torch.Tensor, Any]] = {}

    class Packer(pickle.Pickler):
        def reducer_override(self, item: Any) -> Any:
            # Its other tensors follow from this one, and are twice the size.
            if type(item) is DiagonalGaussianDistribution:
                return type(item), (item.parameters, item.deterministic)
            return NotImplemented

        def persistent_id(self, item: Any) -> Any:
            if not isinstance(item, torch.Tensor):
                return None
            if id(item) in seen:
                return seen[id(item)][1]
            host = torch.empty(item.shape, dtype=item.dtype).copy_(item)
            # Bytes, because NumPy has no bfloat16.
            buffers.append(host.view(-1).view(torch.uint8).numpy())
            # The layout decides which kernels run, and so how half precision rounds.
            strides = torch.empty_like(item, device="meta").stride()
            place = len(buffers) - 1, item.dtype, tuple(item.shape), strides, item.device == device
            seen[id(item)] = item, place
            return place

    file = io.BytesIO()
    try:
        Packer(file, pickle.HIGHEST_PROTOCOL).dump(value)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise CannotSplit(f"it keeps something that cannot be sent: {one_line(error)}") from None
    # The class above is garbage that only the collector frees, and it must hold no tensors.
    seen.clear()
    return Packed(file.getvalue(), tuple(buffers))


def unpack(packed: Packed, device: torch.device) -> Any:
    """A fresh copy of the value, which the caller may change."""

    class Unpacker(pickle.Unpickler):
        def persistent_load(self, reference: Any) -> torch.Tensor:
            index, dtype, shape, strides, on_device = reference
            host = torch.empty(shape, dtype=dtype)
            host.view(-1).view(torch.uint8).numpy()[:] = packed.buffers[index]
            if host.stride() != strides:
                host = torch.empty_strided(shape, strides, dtype=dtype).copy_(host)
            return host.to(device) if on_device else host

    return Unpacker(io.BytesIO(packed.pickled)).load()
