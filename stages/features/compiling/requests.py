"""A block and a call of it, described without their tensors, for another process to compile."""

import functools
import hashlib
import inspect
import io
import operator
import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from diffusers.configuration_utils import FrozenDict

from stages.runtime.private import WRAPPERS, forward_hooks_of, pytree
from stages.runtime.progress import ProgressCounter
from stages.runtime.subclassing import stock_class
from stages.runtime.tensors import named_weights

_PLAIN = (type(None), bool, int, float, str)


class CannotCompile(Exception):
    pass


class Outline(NamedTuple):
    """The description of a contiguous tensor, without its values."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


def outline(leaf: Any) -> Any:
    if type(leaf) is torch.Tensor:
        return Outline(tuple(leaf.shape), leaf.dtype, leaf.device)
    if isinstance(leaf, _PLAIN):
        return leaf
    raise CannotCompile(f"it is called with a {type(leaf).__name__}")


@dataclass(frozen=True)
class Skeleton:
    """A block without its weights. Blocks that compute the same function have equal skeletons."""

    pickled: bytes
    sources: tuple[str, ...]
    """These are the source files that define its layers."""
    whole: bool = False
    """This is set for an entire network, whose compiled code serves one size at any batch size."""

    @classmethod
    def of(cls, block: torch.nn.Module, whole: bool = False) -> "Skeleton":
        layers = list(block.modules())
        if any(_is_hooked(layer) for layer in layers[1:]):
            raise CannotCompile("its layers have hooks")
        weights = {id(weight) for weight in named_weights(block).values()}
        # Hooks around the block are left out, because they keep running around the compiled code.
        wrapping = {id(vars(block)[name]) for name in WRAPPERS if name in vars(block)}
        wrapping |= {id(forward_hooks_of(layer)) for layer in layers}
        wrapping |= {id(vars(layer)["forward"]) for layer in layers if is_wrapped(layer)}

        class Stripper(pickle.Pickler):
            def reducer_override(self, item: Any) -> Any:
                if isinstance(item, type) and (stock := stock_class(item)) is not item:
                    return operator.getitem, ([stock], 0)
                # A config also notes where it was loaded from, and lists names in any order.
                if isinstance(item, FrozenDict):
                    return FrozenDict, (sorted(p for p in item.items() if p[0][0] != "_"),)
                return NotImplemented

            def persistent_id(self, item: Any) -> Any:
                if id(item) in wrapping:
                    return "wrapping"
                if not isinstance(item, torch.Tensor):
                    return None
                if id(item) not in weights or type(item) not in (torch.Tensor, torch.nn.Parameter):
                    raise CannotCompile("it holds tensors that are not plain weights")
                return tuple(item.shape), item.stride(), item.dtype, item.device

        file = io.BytesIO()
        stripper = Stripper(file)
        stripper.fast = True  # Without a memo, equal values give equal bytes.
        stripper.dump(block)
        parts = [*layers, *(layer.processor for layer in layers if hasattr(layer, "processor"))]
        sources = tuple(sorted({inspect.getfile(type(part)) for part in parts}))
        return cls(file.getvalue(), sources, whole)

    def build(self) -> torch.nn.Module:
        """Rebuild the block, with uninitialised weights."""

        class Builder(pickle.Unpickler):
            def persistent_load(self, reference: Any) -> Any:
                if reference == "wrapping":
                    return {}
                shape, strides, dtype, device = reference
                return torch.empty_strided(shape, strides, dtype=dtype, device=device)

        block: torch.nn.Module = Builder(io.BytesIO(self.pickled)).load()
        for layer in block.modules():
            vars(layer).pop("forward", None)
        return block


class CompiledForward(functools.partial[Any]):
    """This is the class of the `forward` that a compiler gives to a block."""


def is_wrapped(layer: torch.nn.Module) -> bool:
    return isinstance(vars(layer).get("forward"), CompiledForward)


@dataclass(frozen=True)
class Extras:
    """What a block's linear layers are given besides its weights. See `stages.features.linears`.

    A compiled block takes the projections, and then two matrices for each adapted layer.
    """

    prompt: int | None = None
    """This is the prompt's place among the call's tensors."""
    projected: tuple[str, ...] = ()
    adapted: tuple[str, ...] = ()


def _is_hooked(layer: torch.nn.Module) -> bool:
    """Say whether the layer has hooks, except those of ours that change no result."""
    hooks = (getattr(hook, "__self__", None) for hook in forward_hooks_of(layer).values())
    others = (vars(layer).get(n) for n in WRAPPERS if n != "forward" or not is_wrapped(layer))
    return any(others) or not all(isinstance(owner, ProgressCounter) for owner in hooks)


@dataclass(frozen=True)
class CompileRequest:
    skeleton: Skeleton
    tree: pytree.TreeSpec
    leaves: tuple[Any, ...]
    """These are the call's plain values, and an `Outline` for each of its tensors.

    The outlines of the `extras` follow.
    """
    extras: Extras = Extras()

    @property
    def outlines(self) -> list[Outline]:
        return [leaf for leaf in self.leaves if isinstance(leaf, Outline)]

    @cached_property
    def kind(self) -> str:
        """Give a digest of everything but the lengths, which a compiled block's guards check."""
        leaves = [(len(x.shape), x.dtype) if isinstance(x, Outline) else x for x in self.leaves]
        call = f"{self.tree} {leaves} {self.extras}"
        digest = hashlib.sha256(self.skeleton.pickled + call.encode())
        for source in self.skeleton.sources:
            digest.update(Path(source).read_bytes())
        return digest.hexdigest()[:32]

    def inputs(self, tensors: Sequence[torch.Tensor]) -> tuple[Any, dict[str, Any]]:
        rest = iter(tensors)
        leaves = [next(rest) if isinstance(leaf, Outline) else leaf for leaf in self.leaves]
        own = leaves[: self.tree.num_leaves]
        inputs: tuple[Any, dict[str, Any]] = pytree.tree_unflatten(own, self.tree)
        return inputs
