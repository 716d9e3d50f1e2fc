"""Finding out, by trying, how a block can run on a share of its tokens.

Any dimension that is as long as a stream, or as both, may belong to the tokens. Each such guess is
run as two ranks, and compared with the block's own result.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from stages.features.parallel import attention
from stages.features.parallel.attention import TOKENS, Attention
from stages.features.parallel.groups import Group, play
from stages.features.parallel.plans import (
    AttentionPlan,
    BlockPlan,
    Cut,
    Forward,
    Shares,
    Streams,
    stretch,
    tokens_of,
)
from stages.runtime.faults import raise_if_grave
from stages.runtime.private import pytree
from stages.runtime.tensors import agree, cloned, distance, rounds_coarsely, tensors

MOST_GUESSES = 64
EXACT = 1e-5
"""After a guess with an error this small, no other is tried."""


def find_plan(forward: Forward, leaves: Sequence[Any]) -> BlockPlan | None:
    sequences = [place for place, leaf in enumerate(leaves) if _is_sequence(leaf)]
    best, least = None, 0.02 if rounds_coarsely(leaves) else 1e-4
    choices = [(sequences[0], other) for other in sequences[1:3]] if sequences else []
    # A second stream is cut only if the block's attention or its result has those tokens.
    for streams in [tuple(sequences[:1]), *choices] if sequences else ():
        try:
            trial = _Trial(forward, leaves, streams)
            for guess in itertools.islice(trial.guesses(), MOST_GUESSES):
                if (found := trial.check(guess)) and found[1] < least / (2 if best else 1):
                    best, least = found
                if least < EXACT:
                    break
            if best:
                return (
                    replace(best, takes_empty=trial.takes_empty(best)) if trial.is_local() else None
                )
        except Exception as error:
            raise_if_grave(error)
    return None


class _Trial:
    """The block's own result, for one choice of its streams."""

    def __init__(self, forward: Forward, leaves: Sequence[Any], streams: tuple[int, ...]) -> None:
        self._forward, self._streams = forward, streams
        self._lengths = lengths = [leaves[leaf].shape[1] for leaf in streams]
        self._shares = _telling_shares(lengths)
        orders: list[Streams] = [(0,), (1,), (0, 1), (1, 0)] if len(streams) == 2 else [(0,)]
        self._options = {
            place: options
            for place, leaf in enumerate(leaves)
            if place not in streams and isinstance(leaf, torch.Tensor)
            if (
                options := [
                    (dim, order)
                    for dim, order in itertools.product(range(leaf.ndim), orders)
                    if leaf.shape[dim] == sum(lengths[stream] for stream in order)
                ]
            )
        }
        self._leaves = [_varied(v) if i in self._options else v for i, v in enumerate(leaves)]
        self._calls: list[tuple[int, int, torch.Size | None]] = []
        self._answers: list[torch.Tensor] = []
        with attention.intercepted(self._record):
            self._expected = pytree.tree_leaves(forward(cloned(self._leaves)))

    def guesses(self) -> Iterator[BlockPlan]:
        """Arguments of one shape, like a cosine and a sine, are cut alike. Fewer cuts go first."""
        alike: dict[torch.Size, list[int]] = {}
        for place in self._options:
            alike.setdefault(self._leaves[place].shape, []).append(place)
        for count in range(len(alike) + 1):
            for chosen in itertools.combinations(alike.values(), count):
                for ways in itertools.product(*(self._options[places[0]] for places in chosen)):
                    pairs = zip(chosen, ways, strict=True)
                    cuts = (Cut(place, *way) for places, way in pairs for place in places)
                    yield BlockPlan(self._streams, tuple(cuts))

    def check(self, guess: BlockPlan) -> tuple[BlockPlan, float] | None:
        """Complete the guess, and give its error. Give None if the block cannot run by it."""

        def run(group: Group) -> list[Any]:
            own = self._share(plan, self._shares, group.rank)
            return list(pytree.tree_leaves(plan.run(self._forward, own, self._shares, group)))

        try:
            plan = self._completed(guess)
            outputs = zip(plan.outputs, *play(2, run), strict=True)
            pairs = [parts if s is None else [torch.cat(parts, 1)] * 2 for s, *parts in outputs]
            results = [[pair[rank] for pair in pairs] for rank in range(2)]
            if all(agree(result, self._expected, math.inf) for result in results):
                return plan, max(distance(result, self._expected) for result in results)
        except Exception as error:
            raise_if_grave(error)
        return None

    def takes_empty(self, plan: BlockPlan) -> bool:
        try:
            self._without_attention(plan, [self._shares[0], (0, self._lengths[-1])])
        except Exception as error:
            raise_if_grave(error)
            return False
        return len(self._streams) == 2

    def is_local(self) -> bool:
        """Say whether a token affects no other, except through attention.

        A tolerance that allows for half precision would miss a convolution over the tokens.
        """
        leaves, answers = cloned(self._leaves), iter(self._answers)
        for stream in self._streams:
            leaves[stream][:, 1::2] = -leaves[stream][:, 1::2].flip(-1)
        with attention.intercepted(lambda _: next(answers)):
            changed = pytree.tree_leaves(self._forward(leaves))
        kept = [[t[:, ::2] for t in tensors(v) if t.ndim == 3] for v in (changed, self._expected)]
        return agree(kept[0], kept[1], 2e-3 if rounds_coarsely(leaves) else EXACT)

    def _record(self, call: Attention) -> torch.Tensor:
        if call.is_causal or call.dropout_p:
            raise ValueError("this attention depends on the order of the keys, or on chance")
        self._calls.append(_lengths_of(call))
        self._answers.append(call.compute())
        return self._answers[-1].clone()

    def _share(self, plan: BlockPlan, shares: Shares, rank: int) -> list[Any]:
        own = plan.share_of(cloned(self._leaves), shares, rank)
        for leaf, counts in zip(plan.streams, shares, strict=True):
            own[leaf] = stretch(own[leaf], counts, rank)
        return own

    def _without_attention(self, plan: BlockPlan, shares: Shares) -> tuple[list[Any], list[Any]]:
        """Run the first rank alone, to see which lengths its attention and its outputs have."""
        calls = []

        def note(call: Attention) -> torch.Tensor:
            calls.append(_lengths_of(call))
            return call.value.new_zeros(*call.query.shape[:-1], call.value.shape[-1])

        with attention.intercepted(note):
            return calls, pytree.tree_leaves(self._forward(self._share(plan, shares, 0)))

    def _completed(self, guess: BlockPlan) -> BlockPlan:
        calls, outputs = self._without_attention(guess, self._shares)
        attentions = []
        for (queries, keys, mask), whole in zip(calls, self._calls, strict=True):
            lengths = self._streams_of(queries, whole[0]), self._streams_of(keys, whole[1])
            masked = whole[2] is not None
            is_cut = masked and mask[-1] != whole[2][-1]  # type: ignore[index]
            by_query = masked and math.prod(whole[2][TOKENS:-1]) > 1  # type: ignore[index]
            attentions.append(AttentionPlan(*lengths, masked, is_cut, by_query))
        streams: list[int | None] = []
        for own, expected in zip(outputs, self._expected, strict=True):
            is_cut = isinstance(own, torch.Tensor) and own.shape != expected.shape
            [stream] = self._streams_of(own.shape[1], expected.shape[1]) if is_cut else [None]
            streams.append(stream)
        return replace(guess, attentions=tuple(attentions), outputs=tuple(streams))

    def _streams_of(self, own: int, whole: int) -> Streams:
        """Tell the streams by their length on the first rank, and by their whole length."""
        if own == whole:
            return ()
        for streams in [(0,), (1,), (0, 1)][: 2 * len(self._streams) - 1]:
            lengths = (sum(self._lengths[s] for s in streams), tokens_of(streams, self._shares, 0))
            if lengths == (whole, own):
                return streams
        raise ValueError("these are not the tokens of any stream")


def _is_sequence(leaf: Any) -> bool:
    is_tensor = isinstance(leaf, torch.Tensor) and leaf.is_floating_point()
    return is_tensor and leaf.ndim == 3 and leaf.shape[1] > 1


def _lengths_of(call: Attention) -> tuple[int, int, torch.Size | None]:
    mask = None if call.attn_mask is None else call.attn_mask.shape
    return call.query.shape[TOKENS], call.key.shape[TOKENS], mask


def _telling_shares(lengths: Sequence[int]) -> Shares:
    """Divide the streams unevenly, so that even two of one length can be told apart."""
    firsts = [lengths[0] // 2 + (lengths[0] > 2), *(max(n // 3, 1) for n in lengths[1:])]
    return [(first, length - first) for first, length in zip(firsts, lengths, strict=True)]


def _varied(leaf: torch.Tensor) -> torch.Tensor:
    """Hide some tokens, since a mask that hides none would pass however it was cut."""
    if leaf.dtype != torch.bool and not leaf.is_floating_point():
        return leaf
    chosen = torch.rand(leaf.shape, generator=torch.Generator().manual_seed(0)) < 0.25
    return leaf.masked_fill(
        chosen.to(leaf.device), 0 if leaf.any() else -10 * leaf.is_floating_point()
    )
