"""Dividing a denoiser's tokens among a group, block by block.

Every rank runs the model's whole `forward`, but only its own share of each block that has a plan.
Such a block returns a `Shard`, which the next block takes as it is. If any other code touches a
shard, the ranks first gather it. So whatever a model does between its blocks, such as adding a
ControlNet's residuals, stays right.
"""

import functools
import hashlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch

from stages.features.parallel.groups import Group, even_shares, gather, resized
from stages.features.parallel.planning import find_plan
from stages.features.parallel.plans import BlockPlan, Forward, stretch
from stages.runtime.private import OPERATORS, pytree
from stages.runtime.subclassing import forwards_replaced

Plans = Mapping[str, Sequence[BlockPlan]]
"""These are the plans for each kind of call of a block. A kind has one name in every process."""
Handler = Callable[[str, Forward, list[Any]], Any]

MOST_PLANS = 4
"""A kind can need several, as lengths that were equal by chance in one trial differ in the next."""

_DESCRIBING = {
    *(getattr(torch.Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim")),
    *(torch.Tensor.size, torch.Tensor.dim, torch.Tensor.is_floating_point),
}
_handler: ContextVar[Handler] = ContextVar("blocks")
_wrappers: WeakKeyDictionary[torch.nn.Module, dict[torch.nn.Module, Any]] = WeakKeyDictionary()


class Shard(torch.Tensor):
    """Stands for all the tokens of a stream, and holds those of one rank until more are needed."""

    own: torch.Tensor | None
    whole: Callable[[], torch.Tensor]

    @classmethod
    def of(cls, own: torch.Tensor, counts: Sequence[int], group: Group) -> "Shard":
        shard = own.new_empty(()).expand(resized(own.shape, 1, sum(counts))).as_subclass(cls)
        shard.own, shard.whole = own, functools.cache(lambda: gather(group, own, 1, counts))
        return shard

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in _DESCRIBING:
            return super().__torch_function__(func, types, args, kwargs)
        if isinstance(func, OPERATORS):
            # These are called through pybind11, which aborts if played ranks take turns within it.
            raise ValueError(f"the operator {func} is given the result of a shared block")
        args, kwargs = gathered((args, kwargs or {}))
        return func(*args, **kwargs or {})


@dataclass
class Coverage:
    """How many calls of blocks had a plan, and how many had none."""

    planned: int = 0
    unplanned: int = 0
    outgrown: bool = False
    """Some block has plans, but none that fits its lengths."""

    @property
    def suffices(self) -> bool:
        return self.planned >= max(self.unplanned, 1)


class Planner:
    """Owns the plans of one model's blocks. Only for the thread that runs the model."""

    def __init__(self) -> None:
        self.plans: dict[str, list[BlockPlan]] = {}
        self._hopeless: set[Hashable] = set()

    def learn(self, call: Callable[[], Any]) -> tuple[Any, Coverage]:
        """Make a whole call within `blocks_wrapped`, and plan each block that needs it."""
        coverage = Coverage()

        def handle(kind: str, forward: Forward, leaves: list[Any]) -> Any:
            planned = bool(_fitting(self.plans, kind, leaves, 2)) or self._plan(
                kind, forward, leaves
            )
            coverage.planned += planned
            coverage.unplanned += not planned
            return forward(leaves)

        return _handled_by(handle, call), coverage

    def _plan(self, kind: str, forward: Forward, leaves: list[Any]) -> bool:
        case = kind, *(leaf.shape for leaf in leaves if isinstance(leaf, torch.Tensor))
        if case in self._hopeless or len(self.plans.get(kind, ())) >= MOST_PLANS:
            return False
        if plan := find_plan(forward, leaves):
            self.plans.setdefault(kind, []).append(plan)
        else:
            self._hopeless.add(case)
        return bool(plan)


def run_shared(call: Callable[[], Any], plans: Plans, group: Group) -> tuple[Any, Coverage]:
    """Make a call within `blocks_wrapped`, as one rank of the group. Each gets the whole result."""
    coverage = Coverage()

    def handle(kind: str, forward: Forward, leaves: list[Any]) -> Any:
        if not (plan := _fitting(plans, kind, leaves, group.size)):
            coverage.unplanned += 1
            coverage.outgrown |= kind in plans and not _fitting(plans, kind, leaves, 1)
            return forward(gathered(leaves))
        coverage.planned += 1
        shares = [even_shares(leaves[leaf].shape[1], group.size) for leaf in plan.streams]
        others = [v if place in plan.streams else _whole(v) for place, v in enumerate(leaves)]
        own = plan.share_of(others, shares, group.rank)
        for leaf, counts in zip(plan.streams, shares, strict=True):
            held = leaves[leaf].own if isinstance(leaves[leaf], Shard) else None
            own[leaf] = stretch(_whole(leaves[leaf]), counts, group.rank) if held is None else held
        outputs, tree = pytree.tree_flatten(plan.run(forward, own, shares, group))
        pairs = zip(outputs, plan.outputs, strict=True)
        shards = [
            v if stream is None else Shard.of(v, shares[stream], group) for v, stream in pairs
        ]
        return pytree.tree_unflatten(shards, tree)

    return gathered(_handled_by(handle, call)), coverage


def blocks_wrapped(module: torch.nn.Module) -> AbstractContextManager[None]:
    """Within this, the blocks run their stock code, and only for `learn` or `run_shared`."""
    if module not in _wrappers:
        _wrappers[module] = {block: _wrapper(block) for block in _blocks(module)}
    return forwards_replaced(_wrappers[module])


def is_watching() -> bool:
    """Say whether the blocks of the running call go through this module."""
    return _handler.get(None) is not None


def gathered(value: Any) -> Any:
    return pytree.tree_map_only(Shard, _whole, value)


def _whole(leaf: Any) -> Any:
    if not isinstance(leaf, Shard):
        return leaf
    # The whole tensor may now be written to, which the rank's own share would not show.
    leaf.own = None
    return leaf.whole()


def _handled_by(handler: Handler, call: Callable[[], Any]) -> Any:
    token = _handler.set(handler)
    try:
        return call()
    finally:
        _handler.reset(token)


def _fitting(plans: Plans, kind: str, leaves: Sequence[Any], ranks: int) -> BlockPlan | None:
    return next((plan for plan in plans.get(kind, ()) if plan.fits(leaves, ranks)), None)


def _blocks(module: torch.nn.Module) -> list[torch.nn.Module]:
    """Find the innermost members of lists that have an attention layer."""
    lists = (layer for layer in module.modules() if isinstance(layer, torch.nn.ModuleList))
    members = {m: None for each in lists for m in each.children() if _attention_layers(m)}
    callable_ = [member for member in members if not isinstance(member, torch.nn.ModuleList)]
    return [block for block in callable_ if len(members.keys() & set(block.modules())) == 1]


def _attention_layers(module: torch.nn.Module) -> list[Any]:
    return [layer for layer in module.modules() if hasattr(layer, "processor")]


def _wrapper(block: torch.nn.Module) -> Callable[..., Any]:
    stock, layers = type(block).forward.__get__(block), _attention_layers(block)
    switches = sorted((k, v) for k, v in vars(block).items() if isinstance(v, bool))
    # LoRAs may be wrapped around the layers right now, so only the block's own parts are named.
    build = repr((type(block).__name__, switches, [name for name, _ in block.named_children()]))

    @functools.wraps(stock)
    def forward(*args: Any, **kwargs: Any) -> Any:
        leaves, tree = pytree.tree_flatten((args, kwargs))
        processors = [type(layer.processor).__name__ for layer in layers]
        outline = build, processors, len(args), list(kwargs), list(map(_outline, leaves))

        def run(given: Sequence[Any]) -> Any:
            args, kwargs = pytree.tree_unflatten(list(given), tree)
            return stock(*args, **kwargs)

        kind = hashlib.blake2s(repr(outline).encode(), digest_size=8).hexdigest()
        return _handler.get()(kind, run, leaves)

    return forward


def _outline(leaf: Any) -> object:
    if isinstance(leaf, torch.Tensor):
        return leaf.ndim
    return leaf if isinstance(leaf, bool) else type(leaf).__name__
