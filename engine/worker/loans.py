"""A worker's side of its loans: the scheduler's words in, and reports on their use out."""

import itertools
from collections.abc import Sequence

from dispatch.messages import Lend, Report, Shared, TeamFailed, WorkerId
from stages.features.parallel.peers import Loan, Peers


class Loans:
    """Only the model's thread may use it."""

    def __init__(self, peers: Peers) -> None:
        self.peers = peers
        self._lend: Lend | None = None
        self._names: dict[str, WorkerId] = {}

    @property
    def is_sharing(self) -> bool:
        """Say whether the last pass had helpers, and the next may have them too."""
        return bool((loan := self.peers.live_loan) and loan.in_use)

    @property
    def has_urgent_news(self) -> bool:
        return bool(self.peers.loan and self.peers.loan.failure)

    def begin(self, lend: Lend, addresses: Sequence[str]) -> None:
        self._lend, self._names = lend, dict(zip(addresses, lend.peers, strict=True))
        self.peers.loan = Loan(tuple(addresses), lend.insists) if addresses else None

    def take_news(self) -> list[Report]:
        if not ((loan := self.peers.loan) and (lend := self._lend)):
            return []
        news: list[Report] = []
        for (degree, addresses), group in itertools.groupby(loan.uses, lambda use: use[:2]):
            uses, helpers = list(group), tuple(self._names[address] for address in addresses)
            typical = [use for use in uses if use.alone and lend.size is not None]
            totals = sum(use.seconds for use in typical), sum(use.alone or 0 for use in typical)
            work = helpers, sum(use.seconds for use in uses)
            news.append(Shared(lend.worker, lend.size or 0, degree, len(typical), *totals, *work))
        news += [TeamFailed(lend.worker, loan.failure)] if loan.failure else []
        loan.uses, loan.failure = [], None
        return news
