"""How one block runs on a share of its tokens.

A block has one or two *streams* of tokens, such as the picture's and the prompt's. Each rank takes
a stretch of each, and the same stretches of any other input that has a value for each token.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from stages.features.parallel import attention
from stages.features.parallel.attention import TOKENS, Attention
from stages.features.parallel.groups import Group, gather

Streams = tuple[int, ...]
"""These streams lie one after another, each given by its place in a plan's `streams`."""
Shares = Sequence[Sequence[int]]
"""For each stream, this has the number of tokens on each rank."""
Forward = Callable[[Sequence[Any]], Any]
"""It calls the block with these flattened arguments."""


class Cut(NamedTuple):
    """An argument has a value for each token of these streams, along this dimension."""

    leaf: int
    dim: int
    streams: Streams


class AttentionPlan(NamedTuple):
    queries: Streams
    keys: Streams
    """Without any, each rank has all the keys, as in most cross-attention."""
    masked: bool
    mask_is_cut: bool
    mask_by_query: bool


@dataclass(frozen=True)
class BlockPlan:
    streams: tuple[int, ...]
    """These are the streams' places among the block's flattened arguments."""
    cuts: tuple[Cut, ...]
    attentions: tuple[AttentionPlan, ...] = ()
    outputs: tuple[int | None, ...] = ()
    """Each flattened output is this stream's, or is the same on all ranks."""
    takes_empty: bool = False
    """A rank may go without any token of the second stream."""

    def fits(self, leaves: Sequence[Any], ranks: int) -> bool:
        lengths = [leaves[leaf].shape[1] for leaf in self.streams]
        return min(lengths[: 1 if self.takes_empty else None]) >= ranks and all(
            leaves[cut.leaf].shape[cut.dim] == sum(lengths[stream] for stream in cut.streams)
            for cut in self.cuts
        )

    def share_of(self, leaves: Sequence[Any], shares: Shares, rank: int) -> list[Any]:
        """Cut all the arguments but the streams, which a rank may hold only its share of."""
        own = list(leaves)
        for leaf, dim, streams in self.cuts:
            wholes = leaves[leaf].split([sum(shares[stream]) for stream in streams], dim)
            pairs = zip(wholes, streams, strict=True)
            own[leaf] = torch.cat([w.split(list(shares[s]), dim)[rank] for w, s in pairs], dim)
        return own

    def run(self, forward: Forward, own: Sequence[Any], shares: Shares, group: Group) -> Any:
        """Call the block with this rank's arguments. Raise if it does not go as planned."""
        waiting = list(self.attentions)

        def attend(call: Attention) -> torch.Tensor:
            if not waiting:
                raise ValueError("a block attends more often than when it was tried")
            return _attend(waiting.pop(0), call, shares, group)

        with attention.intercepted(attend):
            output = forward(own)
        if waiting:
            raise ValueError("a block attends less often than when it was tried")
        return output


def tokens_of(streams: Streams, shares: Shares, rank: int) -> int:
    return sum(shares[stream][rank] for stream in streams)


def stretch(stream: torch.Tensor, counts: Sequence[int], rank: int) -> torch.Tensor:
    return stream.narrow(1, sum(counts[:rank]), counts[rank]).contiguous()


def _attend(plan: AttentionPlan, call: Attention, shares: Shares, group: Group) -> torch.Tensor:
    mask = call.attn_mask
    # Gloo ends a process that is sent more bytes than it expects.
    expected = [(call.query, TOKENS, plan.queries), (call.key, TOKENS, plan.keys)]
    expected += [(mask, -1, plan.keys)] if mask is not None and plan.mask_is_cut else []
    if plan.masked != (mask is not None) or any(
        streams and tensor.shape[dim] != tokens_of(streams, shares, group.rank)
        for tensor, dim, streams in expected
    ):
        raise ValueError("a block attends otherwise than when it was tried")
    if not plan.keys:
        return call.compute()
    lengths = [tokens_of(plan.keys, shares, rank) for rank in range(group.size)]
    # The keys come in the order of the ranks, and so the mask's columns must too.
    if mask is not None and plan.mask_is_cut and plan.mask_by_query:
        # The guess is that the block has multiplied its own tokens' mask by itself.
        own = mask.diagonal(0, -2, -1)
        mask = own[..., None] * gather(group, own, -1, lengths)[..., None, :]
    elif mask is not None and plan.mask_is_cut:
        mask = gather(group, mask, -1, lengths)
    by_heads = plan.queries == plan.keys and not plan.mask_by_query
    return attention.across(group, replace(call, attn_mask=mask), lengths, by_heads)
