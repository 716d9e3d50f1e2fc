"""Attention over tokens that are divided among a group. It is all that the ranks have to share."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

import torch

from stages.features.parallel.groups import Group, even_shares, gather, resized

HEADS, TOKENS = -3, -2

_attend = torch.nn.functional.scaled_dot_product_attention
_handler: ContextVar[Callable[["Attention"], torch.Tensor] | None] = ContextVar(
    "attention", default=None
)
_lock = threading.Lock()
_users = 0


@dataclass(frozen=True)
class Attention:
    """One call of torch's attention, with its parameters in torch's order."""

    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    attn_mask: torch.Tensor | None = None
    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False

    def compute(self) -> torch.Tensor:
        return _attend(**vars(self))


@contextlib.contextmanager
def intercepted(handler: Callable[[Attention], torch.Tensor]) -> Iterator[None]:
    """Have the handler answer this greenlet's calls of torch's attention.

    A torch function mode would slow every other operation down, so the function itself is replaced.
    """
    token = _handler.set(handler)
    _count_user(1)
    try:
        yield
    finally:
        _count_user(-1)
        _handler.reset(token)


def across(group: Group, call: Attention, lengths: Sequence[int], by_heads: bool) -> torch.Tensor:
    """Attend to the keys of all ranks, which have these `lengths`. The mask must cover them all.

    `by_heads` says that the queries are divided like the keys, and all have the same mask.
    """
    heads = call.query.shape[HEADS] if call.query.ndim == 4 else 0
    # Between two ranks, gathering the keys moves as many bytes as Ulysses, and in one exchange.
    if by_heads and 2 < group.size <= heads == call.key.shape[HEADS]:
        return _ulysses(group, call, lengths)
    # Models keep the heads of a token together, and so copying is quickest in that order.
    both = [each.transpose(HEADS, TOKENS) for each in (call.key, call.value)]
    if call.key.shape == call.value.shape:
        both = list(gather(group, torch.stack(both), HEADS, lengths))
    else:
        both = [gather(group, each, HEADS, lengths) for each in both]
    key, value = (each.transpose(HEADS, TOKENS) for each in both)
    return replace(call, key=key, value=value).compute()


def _ulysses(group: Group, call: Attention, lengths: Sequence[int]) -> torch.Tensor:
    """Trade some tokens of all heads for all tokens of some heads, attend, and trade back."""
    heads, inputs = (
        even_shares(call.query.shape[HEADS], group.size),
        (call.query, call.key, call.value),
    )
    parts = torch.cat(inputs, -1).split(heads, HEADS)
    shapes = [resized(parts[group.rank].shape, TOKENS, length) for length in lengths]
    joined = torch.cat(group.exchange(parts, shapes), TOKENS)
    query, key, value = joined.split([each.shape[-1] for each in inputs], -1)
    mask = call.attn_mask
    if mask is not None and mask.ndim > 2 and mask.shape[HEADS] > 1:
        mask = mask.split(heads, HEADS)[group.rank]
    output = replace(call, query=query, key=key, value=value, attn_mask=mask).compute()
    parts = output.split(list(lengths), TOKENS)
    shapes = [resized(parts[group.rank].shape, HEADS, count) for count in heads]
    return torch.cat(group.exchange(parts, shapes), HEADS)


def _count_user(change: int) -> None:
    global _users
    with _lock:
        _users += change
        function = _redirected if _users else _attend
        vars(torch.nn.functional)["scaled_dot_product_attention"] = function


def _redirected(*args: Any, **kwargs: Any) -> torch.Tensor:
    handler = _handler.get()
    return handler(Attention(*args, **kwargs)) if handler else _attend(*args, **kwargs)
