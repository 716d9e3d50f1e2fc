"""AUTOMATIC1111's rules for a long or weighted prompt, as functions of tokens and tensors."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

COMMA_WITHIN = 20
"""A full chunk ends at its last comma, if that is among its last so many tokens."""
MOST_REPEATED = 32
"""Prompts are repeated to a common number of chunks only up to this many."""


class Token(NamedTuple):
    id: int
    weight: float = 1.0


Chunk = list[Token]
Section = Sequence[Sequence[Token]]
"""This is the text between two `BREAK`s, in groups of tokens that stay in one chunk."""


def in_chunks(sections: Iterable[Section], size: int, comma: int | None) -> list[Chunk]:
    """Deal the tokens into chunks of at most `size`. Each section starts a new one."""
    chunks: list[Chunk] = []
    for section in sections:
        chunks.append([])
        for group in section:
            chunk = chunks[-1]
            if len(chunk) + len(group) > size:
                commas = [place for place, token in enumerate(chunk) if token.id == comma]
                near = commas and size - commas[-1] <= COMMA_WITHIN and len(chunk) == size
                end = commas[-1] + 1 if near and group[0].id != comma else len(chunk)
                chunks[-1:] = [chunk[:end], chunk[end:]] if chunk else [chunk]
            if chunks[-1] and len(chunks[-1]) + len(group) > size:
                chunks.append([])
            chunks[-1] += group[:size]
    return chunks if chunks[-1] or len(chunks) == 1 else chunks[:-1]


def common_count(counts: Sequence[int]) -> int:
    """Give the number of chunks to which prompts are brought, so that they share one call.

    AUTOMATIC1111 calls the model apart for prompts of unlike lengths. Repeating a whole prompt
    gives the same result, since it changes no share of a cross-attention.
    """
    common = math.lcm(*counts)
    return common if common <= MOST_REPEATED else max(counts)


def emphasised(states: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """Multiply each token's state by its weight, and then give each chunk its mean back.

    `states` is (chunks, tokens, width), and `weights` is (chunks, tokens).
    """
    plain = states.float()
    weighted = plain * weights.to(plain.device)[..., None]
    before, after, size = (x.mean((1, 2), keepdim=True) for x in (plain, weighted, plain.abs()))
    # A mean that is zero but for rounding has no ratio.
    ratio = torch.where(after.abs() > 1e-6 * size, before / after, 1)
    return (weighted * ratio).to(states.dtype)
