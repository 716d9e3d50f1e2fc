"""Calls of a model's module, and how several become one.

Joining interleaves rows: calls `[a0, a1]` and `[b0, b1]` become `[a0, b0, a1, b1]`. That is the
layout of a stock batch, with all unconditional rows before all conditional ones, so it also suits
a model that splits its batch inside, as PAG does. Which values hold rows is a guess from their
lengths, and `stages.batching.joining` tests the guess before relying on it.
"""

import hashlib
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from stages.checkpoint import DENOISER, stage_of
from stages.model.model_state import ModelState
from stages.runtime.private import pytree, version_of
from stages.runtime.tensors import PLAIN, holds_state, tensors

_digests = WeakIdKeyDictionary()


class Role(Enum):
    ROWS = auto()
    """The leaf is a tensor with one row per batch entry."""
    FOLDED = auto()
    """The leaf is a tensor with several rows per batch entry, such as one for each frame."""
    SCALAR = auto()
    """The leaf is one number for all rows, like a UNet's timestep. Joining repeats it into rows."""
    LIST = auto()
    """The leaf is a list with one item per row."""
    SHARED = auto()
    """The leaf is anything else, like position ids. Calls are joined only if it is equal."""


class Call:
    """One sample's call of a module, with the model state that it must run in."""

    without_prompt: Hashable = None
    """`stages.batching.padding` caches here the call's signature without its prompt's length."""

    def __init__(self, module: str, inputs: tuple[Any, dict[str, Any]], state: ModelState) -> None:
        self.module = module
        """This names a component, and the method if it is not `__call__`: `vae.decode`."""
        self.stage = stage_of(module)
        self.inputs = inputs
        self.state = state
        values = (*inputs[0], *inputs[1].values())
        self.rows = rows_of(inputs)
        adapters = state.adapters
        self.wrapped = adapters if adapters and adapters.wraps(self.stage) else None
        """These are the LoRAs that are in this module's layers, and so hold for a whole pass."""
        self.worn = adapters.worn if adapters and self.stage == DENOISER else None
        """These are the LoRAs that the call's rows can have beside other rows."""
        self.carriers: list[Any] = []
        """These are the arguments in which the module may keep state between calls."""
        shapes: list[tuple[int, ...]] = []
        self._look_through(values, shapes)
        self.shapes: tuple[str, Hashable] = module, tuple(shapes)
        """This decides the shape of the answer, and is equal in every process."""

    @property
    def is_stateful(self) -> bool:
        """Half a pass may then have written into a cache, which a second try would read."""
        return bool(self.carriers or self.state.cache)

    def _look_through(self, values: Iterable[Any], shapes: list[tuple[int, ...]]) -> None:
        """Collect shapes and carriers. A lone call needs no more, and flattening is far slower."""
        for value in values:
            if isinstance(value, torch.Tensor):
                shapes.append(tuple(value.shape))
            elif isinstance(value, PLAIN):
                pass
            elif type(value) is dict:
                self._look_through(value.values(), shapes)
            elif _is_row_list(value, self.rows):
                shapes += (tuple(tensor.shape) for tensor in tensors(value))
            elif not pytree.tree_is_leaf(value):
                parts = pytree.tree_leaves(value, lambda v: _is_row_list(v, self.rows))
                self._look_through(parts, shapes)
            elif holds_state(value):
                self.carriers.append(value)

    @cached_property
    def _flat(self) -> tuple[list[Any], pytree.TreeSpec]:
        return pytree.tree_flatten(self.inputs, lambda value: _is_row_list(value, self.rows))

    @property
    def leaves(self) -> list[Any]:
        return self._flat[0]

    @property
    def _tree(self) -> pytree.TreeSpec:
        return self._flat[1]

    @cached_property
    def roles(self) -> list[Role]:
        return [self._role(leaf) for leaf in self.leaves]

    def _role(self, leaf: Any) -> Role:
        if isinstance(leaf, list):
            return Role.LIST
        if not isinstance(leaf, torch.Tensor):
            return Role.SHARED
        if leaf.ndim and len(leaf) == self.rows:
            return Role.ROWS
        if leaf.ndim >= 3 and len(leaf) > self.rows > 1 and not len(leaf) % self.rows:
            return Role.FOLDED
        return Role.SCALAR if leaf.ndim <= 1 and leaf.numel() == 1 else Role.SHARED

    @cached_property
    def structure(self) -> Hashable:
        """Give what decides whether joining is right: everything but lengths and numbers."""
        kinds = tuple(_kind(leaf) for leaf in self.leaves)
        worn = self.state.image_prompts
        bare = self.state._replace(adapters=None, image_prompts=None)
        state = bare, bool(self.wrapped), worn and worn.stack.names
        return self.module, state, self.rows, self._tree, tuple(self.roles), kinds

    @cached_property
    def signature(self) -> Hashable:
        """Calls can be joined if this is equal."""
        pairs = zip(self.leaves, self.roles, strict=True)
        outlines = tuple(_outline(leaf, role is Role.SHARED) for leaf, role in pairs)
        return self.structure, self.wrapped, self.state.image_prompts, outlines

    @cached_property
    def tokens(self) -> int:
        """Count the positions in the call's sequences (rows, length, width) and in its images."""
        total = 0
        for leaf, role in zip(self.leaves, self.roles, strict=True):
            if role in (Role.ROWS, Role.LIST):
                batches = [leaf] if role is Role.ROWS else [row[None] for row in tensors(leaf)]
                for batch in batches:
                    if batch.ndim >= 3 and batch.numel():
                        total += batch.numel() // batch.shape[-1 if batch.ndim == 3 else 1]
        return max(total, 1)

    def contents(self, indices: Iterable[int]) -> Hashable:
        return tuple(_outline(self.leaves[index], True) for index in indices)

    def arguments_with_rows(self) -> list[set[int]]:
        """Give the indices of the leaves that seem to hold rows, in one set for each argument."""
        found, start = [], 0
        for argument in (tree for group in self._tree.children() for tree in group.children()):
            own = range(start, start := start + argument.num_leaves)
            found.append({index for index in own if self.roles[index] is not Role.SHARED})
        return [indices for indices in found if indices]

    def with_leaves(self, leaves: Iterable[Any]) -> "Call":
        return Call(self.module, pytree.tree_unflatten(list(leaves), self._tree), self.state)

    def perturbed(self, kept: Collection[int] = ()) -> "Call":
        """Give a call of the same signature with another prompt, latents, mask and timestep."""
        return self.with_leaves(
            leaf
            if role is Role.SHARED or index in kept
            else pytree.tree_map_only(torch.Tensor, _disturb, leaf)
            for index, (leaf, role) in enumerate(zip(self.leaves, self.roles, strict=True))
        )


def rows_of(inputs: tuple[Any, dict[str, Any]]) -> int:
    return next((len(v) for v in (*inputs[0], *inputs[1].values()) if _has_rows(v)), 0)


def join(calls: Sequence[Call], once: Collection[int] = ()) -> tuple[Any, dict[str, Any]]:
    """Give the inputs of one call that stands for all of these, which share a signature.

    They must also be equal in the leaves that are passed `once`.
    """
    first = calls[0]
    leaves: list[Any] = []
    for role, *values in zip(first.roles, *(call.leaves for call in calls), strict=True):
        if role is Role.SHARED or len(leaves) in once:
            leaves.append(values[0])
        elif role is Role.LIST:
            leaves.append([item for row in zip(*values, strict=True) for item in row])
        elif role is Role.FOLDED:
            entries = [value.unflatten(0, (first.rows, -1)) for value in values]
            leaves.append(torch.stack(entries, dim=1).flatten(0, 2))
        else:
            rows = [v.expand(first.rows) for v in values] if role is Role.SCALAR else values
            joined = torch.stack(rows, dim=1).flatten(0, 1)
            # A lone number may stay on the host, but a model expects rows on its own device.
            if not values[0].ndim:
                joined = joined.to(tensors(first.leaves)[0].device, non_blocking=True)
            leaves.append(joined)
    inputs: tuple[Any, dict[str, Any]] = pytree.tree_unflatten(leaves, first._tree)
    return inputs


@dataclass(frozen=True)
class Splitter:
    """Takes the output of joined calls apart.

    It learns where the rows are from what grew between a lone call and a joined pair. Lengths alone
    would mislead at some batch size: 16 rows of 16 channels look like 16 residuals of 16 rows.
    """

    lists_grow: bool
    grows: tuple[bool, ...]

    @classmethod
    def learn(cls, alone: Any, joined: Any) -> "Splitter":
        lists_grow = pytree.tree_structure(alone) != pytree.tree_structure(joined)
        pairs = zip(_flatten(alone, lists_grow)[0], _flatten(joined, lists_grow)[0], strict=True)
        return cls(lists_grow, tuple(_has_rows(a) and len(a) != len(b) for a, b in pairs))

    def split(self, output: Any, count: int) -> list[Any]:
        leaves, tree = _flatten(output, self.lists_grow)

        def part(leaf: Any, grows: bool, index: int) -> Any:
            if not grows:
                return leaf
            return leaf[index::count] if isinstance(leaf, list) else leaf[index::count].contiguous()

        pairs = list(zip(leaves, self.grows, strict=True))
        return [
            pytree.tree_unflatten([part(leaf, grows, index) for leaf, grows in pairs], tree)
            for index in range(count)
        ]


def _flatten(output: Any, keep_lists: bool) -> tuple[list[Any], pytree.TreeSpec]:
    return pytree.tree_flatten(output, lambda value: keep_lists and isinstance(value, list))


def _has_rows(value: Any) -> bool:
    if isinstance(value, list):
        return bool(value) and isinstance(value[0], torch.Tensor)
    return isinstance(value, torch.Tensor) and value.ndim > 0


def _is_row_list(value: Any, rows: int) -> bool:
    """Say whether it is a list of one item per row. Residuals, which have rows inside, are not."""
    if not isinstance(value, list) or len(value) != rows:
        return False
    return not all(isinstance(v, torch.Tensor) and v.shape[:1] == (rows,) for v in value)


def _kind(leaf: Any) -> Hashable:
    if isinstance(leaf, torch.Tensor):
        return leaf.dtype, leaf.ndim
    return leaf if isinstance(leaf, bool | str) else type(leaf).__qualname__


def _outline(value: Any, with_contents: bool) -> Hashable:
    if isinstance(value, torch.Tensor):
        return value.shape, value.dtype, _digest(value) if with_contents else None
    if isinstance(value, list | tuple):
        return tuple(_outline(item, with_contents) for item in value)
    return value if isinstance(value, PLAIN) else id(value)


def _digest(tensor: torch.Tensor) -> bytes:
    """Cache the digest until the tensor changes, as reading makes the host wait for a GPU."""
    version = None if tensor.is_inference() else version_of(tensor)
    known: tuple[int | None, bytes] | None = _digests.get(tensor)
    if known is None or version is None or known[0] != version:
        contents = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor)
        digest = hashlib.sha256(contents.view(-1).view(torch.uint8).numpy().data).digest()
        known = _digests[tensor] = (version, digest)
    return known[1]


def _disturb(tensor: torch.Tensor) -> torch.Tensor:
    """Give other values that are just as valid, such as smaller timesteps and shorter masks."""
    if tensor.ndim > 1:
        if tensor.is_floating_point() or tensor.is_complex():
            return tensor.flip(-1) * 0.9
        return torch.minimum(tensor, tensor.roll(-1, -1))
    if tensor.dtype == torch.bool:
        return ~tensor
    return (tensor / 2 + (tensor == 0)).to(tensor.dtype)
