"""Running a model that has no weights, to see how much memory its tensors would take.

The weights are on torch's meta device, and so is everything that is computed from them. All else,
such as masks, positions and timesteps, is computed for real, so the code that looks at those values
runs as it always does.
"""

import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from stages.runtime import private
from stages.runtime.private import TorchDispatchMode, is_mutable, pytree
from stages.runtime.tensors import tensors

aten = torch.ops.aten
META, CPU = torch.device("meta"), torch.device("cpu")
MOST_REAL_VALUES = 2**24
"""A new tensor with more values than this is a picture or a video, and needs no real values."""
_INDEXING = (aten.index.Tensor, aten.index_put_.default, private.INDEX_PUT)


class DryRun(TorchDispatchMode):
    """In its `with` block, `live` counts the bytes of new tensors, and `peak` is their maximum."""

    def __init__(self) -> None:
        super().__init__()
        self.live = self.peak = 0
        self._layouts: dict[Hashable, tuple[Any, ...]] = {}
        self._functions = _Functions()

    def __enter__(self) -> "DryRun":
        self._functions.__enter__()
        super().__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self._functions.__exit__(*error)

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        given = tensors((args, kwargs))
        if any(tensor.is_meta for tensor in given):
            result = self._without_values(op, args, kwargs)
        elif "device" in kwargs:
            result = self._without_values(op, args, kwargs)
            if result.numel() <= MOST_REAL_VALUES:
                result = op(*args, **kwargs | {"device": CPU})
        else:
            result = op(*args, **kwargs)
        if not (op.is_view or is_mutable(op)):
            made = sum(map(self._count, tensors(result)))
            # cuDNN convolves copies of its input and its output, in a layout of its own.
            workspace = made + given[0].nbytes if op is aten.convolution.default else 0
            self.peak = max(self.peak, self.live + workspace)
        return result

    def _without_values(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if op is private.READ_SCALAR:
            return torch.zeros((), dtype=args[0].dtype).item()
        kept = list(args[1]) if op in _INDEXING else []
        leaves, tree = pytree.tree_flatten((args, kwargs))
        leaves = [v if any(v is index for index in kept) else _on_meta(v) for v in leaves]
        # Blocks repeat, and most of torch's meta kernels are slow ones in Python.
        plain = not (op.is_view or is_mutable(op) or kept)
        key = (op, tree, *map(_layout, leaves)) if plain else None
        if layout := self._layouts.get(key):
            return torch.empty_strided(*layout[:2], dtype=layout[2], device=META)
        args, kwargs = pytree.tree_unflatten(leaves, tree)
        result = op(*args, **kwargs)
        if plain and isinstance(result, torch.Tensor) and op is not private.UNSAFE_VIEW:
            self._layouts[key] = _layout(result)
        return result

    def _count(self, tensor: torch.Tensor) -> int:
        storage = tensor.untyped_storage()
        if vars(storage).get("counted"):
            return 0
        vars(storage)["counted"], size = True, storage.nbytes()
        self.live += size
        weakref.finalize(storage, self._free, size)
        return size

    def _free(self, size: int) -> None:
        self.live -= size


class _Functions(TorchFunctionMode):
    """Handles the functions that must be replaced before torch turns them into operators."""

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.nn.functional.scaled_dot_product_attention:
            # A GPU's attention never holds the matrix of scores, as the meta device's would.
            named = dict(zip(("query", "key", "value"), args, strict=False)) | kwargs
            return named["query"].new_zeros(*named["query"].shape[:-1], named["value"].shape[-1])
        if func is torch.quantile and args[0].is_meta and "dim" in kwargs:
            # A scheduler's thresholding uses it, and it would mix a real tensor in.
            return args[0].amax(kwargs["dim"], kwargs.get("keepdim", False))
        if func in (torch.tensor, torch.as_tensor) and "device" in kwargs:
            kwargs = kwargs | {"device": CPU}
        return func(*args, **kwargs)


def _on_meta(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor) and not leaf.is_meta and leaf.ndim:
        return torch.empty_strided(leaf.shape, leaf.stride(), dtype=leaf.dtype, device=META)
    if isinstance(leaf, torch.Generator):
        return None
    return META if isinstance(leaf, torch.device) else leaf


def _layout(leaf: Any) -> tuple[Any, ...]:
    if isinstance(leaf, torch.Tensor):
        return leaf.shape, leaf.stride(), leaf.dtype
    return type(leaf), leaf
