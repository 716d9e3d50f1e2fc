"""A weight that stays as a GGUF or fp8 file has it, and is widened for each use.

To all other code it is a tensor of the layer's own shape and dtype. So the stock layers, the stock
converters of single files and PEFT need not know of it.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from stages.runtime.private import TO_COPY, is_mutable, make_wrapper, pytree

aten = torch.ops.aten


class QuantizedWeight(torch.Tensor):
    stored: torch.Tensor
    """These are 8-bit floats, or the bytes of GGML blocks."""
    scales: torch.Tensor | None
    """Each row of 8-bit floats is multiplied by its scale."""
    ggml_type: int | None

    @staticmethod
    def __new__(
        cls: type["QuantizedWeight"],
        stored: torch.Tensor,
        scales: torch.Tensor | None,
        ggml_type: int | None,
        shape: Sequence[int],
        dtype: torch.dtype = torch.float32,
    ) -> "QuantizedWeight":
        weight: QuantizedWeight = make_wrapper(cls, shape, dtype=dtype, device=stored.device)
        weight.stored, weight.scales, weight.ggml_type = stored, scales, ggml_type
        return weight

    def __repr__(self) -> str:  # type: ignore[override]
        return f"QuantizedWeight({tuple(self.shape)}, {self.dtype}, {self.device})"

    def widened(self) -> torch.Tensor:
        if self.ggml_type is not None:
            # Diffusers can import these only if gguf is installed.
            from diffusers.quantizers.gguf.utils import GGUFParameter, dequantize_gguf_tensor

            values = dequantize_gguf_tensor(GGUFParameter(self.stored, quant_type=self.ggml_type))
        elif self.scales is not None:
            values = self.stored.float().mul_(self.scales)
        else:
            values = self.stored
        widened: torch.Tensor = values.to(self.dtype).reshape(self.shape)
        return widened

    @property
    def has_rows(self) -> bool:
        """ComfyUI's converter reshapes some weights before it quantizes them."""
        return len(self.stored) == len(self)

    def rows(self, index: slice | torch.Tensor) -> "QuantizedWeight":
        # Not every device can index 8-bit floats.
        stored = self.stored.view(torch.uint8)[index].view(self.stored.dtype)
        scales = None if self.scales is None else self.scales[index]
        shape = len(stored), *self.shape[1:]
        return QuantizedWeight(stored, scales, self.ggml_type, shape, self.dtype)

    def moved(self, device: torch.device, dtype: torch.dtype) -> "QuantizedWeight":
        scales = None if self.scales is None else self.scales.to(device)
        return QuantizedWeight(self.stored.to(device), scales, self.ggml_type, self.shape, dtype)

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["stored", *["scales"] * (self.scales is not None)], (self.ggml_type, self.dtype)

    @staticmethod
    def __tensor_unflatten__(inner: Any, about: Any, shape: Any, _: Any) -> "QuantizedWeight":
        return QuantizedWeight(inner["stored"], inner.get("scales"), about[0], shape, about[1])

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if is_mutable(op) and isinstance(args[0], cls):
            raise RuntimeError(f"a quantized weight cannot be written to, as {op} would")
        # Torch insists that a view of an ordinary tensor is no inference tensor.
        with torch.inference_mode(torch.is_inference_mode_enabled() and not op.is_view):
            if (result := _without_widening(op, args, kwargs)) is not None:
                return result
            args, kwargs = pytree.tree_map_only(cls, cls.widened, (args, kwargs))
            return op(*args, **kwargs)


def _without_widening(op: Any, args: Any, kwargs: Any) -> Any:
    """Move or look up a weight, or cut and join its rows as converters do. Otherwise give None."""
    weight = args[0]
    if op is aten.cat.default:
        return _joined(weight) if args[1:] in ((), (0,)) else None
    if not isinstance(weight, QuantizedWeight):
        return None
    if op in (aten.detach.default, aten.alias.default, aten.clone.default, TO_COPY):
        return weight.moved(
            kwargs.get("device") or weight.device, kwargs.get("dtype") or weight.dtype
        )
    if not weight.has_rows:
        return None
    if op is aten.embedding.default:
        return weight.rows(args[1].flatten()).widened().unflatten(0, args[1].shape)
    if op is aten.slice.Tensor and args[1:2] == (0,):
        return weight.rows(slice(*args[2:]) if args[3:] else slice(args[2], None))
    if op in (aten.split.Tensor, aten.split_with_sizes.default) and args[2:] in ((), (0,)):
        parts = torch.arange(len(weight)).split(args[1])
        return [weight.rows(slice(int(part[0]), int(part[-1]) + 1)) for part in parts]
    return None


def _joined(parts: Sequence[Any]) -> QuantizedWeight | None:
    if not all(isinstance(part, QuantizedWeight) and part.has_rows for part in parts):
        return None
    if len({(p.stored.dtype, p.scales is None, p.ggml_type, p.dtype) for p in parts}) > 1:
        return None
    first, as_bytes = parts[0], functools.partial(torch.Tensor.view, dtype=torch.uint8)
    stored = torch.cat([as_bytes(part.stored) for part in parts]).view(first.stored.dtype)
    scales = None if first.scales is None else torch.cat([part.scales for part in parts])
    shape = len(stored), *first.shape[1:]
    return QuantizedWeight(stored, scales, first.ggml_type, shape, first.dtype)
