"""Stages that share their calls over real sockets and links, as threads of this process."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from stages.features.parallel.peers import Loan, Peers


class Workers:
    """The first of the stages leads. Those whose numbers are in `busy` decline to help."""

    def __init__(self, stages: Sequence[Any]) -> None:
        self.stages, self.leader = stages, stages[0]
        self.models = [stage.runner.model for stage in stages]
        self.busy: set[int] = set()

    def lend(self, count: int) -> Loan:
        addresses = tuple(model.peers.address for model in self.models[1 : 1 + count])
        loan = self.models[0].peers.loan = Loan(addresses, insists=True)
        return loan

    def open(self, number: int) -> Peers:
        model = self.models[number]
        peers = Peers(model.device, lambda _: number not in self.busy, lambda _, part: part(model))
        model.peers = peers
        return peers


@contextmanager
def together(stages: Sequence[Any]) -> Iterator[Workers]:
    workers = Workers(stages)
    with ExitStack() as stack:
        for number in range(len(stages)):
            stack.callback(workers.open(number).close)
        yield workers
