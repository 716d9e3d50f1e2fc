"""The one collective that a team needs, and a team that is played by one thread."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

import torch
from greenlet import getcurrent, greenlet

from stages.runtime.stacks import launch, under_root

T = TypeVar("T")
Shape = Sequence[int]


class Group(Protocol):
    rank: int
    size: int

    def exchange(
        self, parts: Sequence[torch.Tensor], shapes: Sequence[Shape]
    ) -> list[torch.Tensor]:
        """Send `parts[i]` to rank i, and give what each rank sent here, which has `shapes[i]`."""


def even_shares(total: int, count: int) -> list[int]:
    return [total // count + (place < total % count) for place in range(count)]


def resized(shape: Shape, dim: int, length: int) -> list[int]:
    other = list(shape)
    other[dim] = length
    return other


def gather(group: Group, own: torch.Tensor, dim: int, lengths: Sequence[int]) -> torch.Tensor:
    """Join every rank's tensor, whose `lengths` in this dimension may differ."""
    shapes = [resized(own.shape, dim, length) for length in lengths]
    return torch.cat(group.exchange([own.contiguous()] * group.size, shapes), dim)


def play(size: int, action: Callable[[Group], T]) -> list[T]:
    """Run the action as each rank of a group. The ranks take turns, from exchange to exchange."""
    sent: list[list[Sequence[torch.Tensor]]] = [[] for _ in range(size)]
    results: dict[int, T] = {}

    def player(rank: int) -> greenlet:
        return greenlet(lambda *_: results.update({rank: action(_Played(rank, sent))}))

    def drive() -> list[T]:
        players = [player(rank) for rank in range(size)]
        try:
            for each in players:
                launch(each)
            while len(results) < size:
                for each in filter(None, players):
                    each.switch()
        finally:
            for each in filter(None, players):
                each.throw()
        return [results[rank] for rank in range(size)]

    return under_root(drive)


class _Played:
    def __init__(self, rank: int, sent: list[list[Any]]) -> None:
        self.rank, self.size, self._sent = rank, len(sent), sent

    def exchange(
        self, parts: Sequence[torch.Tensor], shapes: Sequence[Shape]
    ) -> list[torch.Tensor]:
        turn, driver = len(self._sent[self.rank]), getcurrent().parent
        self._sent[self.rank].append(list(parts))
        assert driver is not None
        driver.switch()
        if any(len(sent) <= turn for sent in self._sent):
            raise ValueError("the ranks do not make the same exchanges")
        received = [sent[turn][self.rank] for sent in self._sent]
        for sent in self._sent:
            sent[turn][self.rank] = None
        if [list(part.shape) for part in received] != [list(shape) for shape in shapes]:
            raise ValueError("a rank sent a tensor of another shape than expected")
        return received
