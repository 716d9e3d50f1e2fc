"""Taking exactly so many messages, with a consumer for each.

RabbitMQ fixes a consumer's prefetch when it starts, and an engine's room changes all the time.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

from aio_pika.abc import AbstractIncomingMessage

from engine.broker.transport.delivery import Delivery
from engine.broker.transport.session import Session


class Tap(NamedTuple):
    model: str
    rank: int


class Taps:
    """The session's prefetch must be 1."""

    def __init__(self, session: Session, on_delivery: Callable[[str, Delivery], None]) -> None:
        self._session = session
        self._on_delivery = on_delivery
        self._open: defaultdict[Tap, list[str]] = defaultdict(list)
        self._spent: list[tuple[Tap, str]] = []
        self._tags = map(str, itertools.count())

    async def adjust(self, wanted: Mapping[Tap, int]) -> bool:
        """Take one step towards so many open taps. False if none was needed."""
        session, have = self._session, Counter({tap: len(t) for tap, t in self._open.items()})
        for tap in have - Counter(wanted):
            self._spent.append((tap, self._open[tap].pop()))
        if self._spent:
            tap, tag = self._spent.pop(0)
            await session.cancel(session.queues.jobs(tap.model), tag)
            return True
        for tap in Counter(wanted) - have:
            self._open[tap].append(tag := next(self._tags))
            arrive = partial(self._arrive, tap, tag)
            await session.consume(session.queues.jobs(tap.model), tag, tap.rank, arrive)
            return True
        return False

    def _arrive(self, tap: Tap, tag: str, message: AbstractIncomingMessage) -> None:
        if tag in self._open[tap]:
            self._open[tap].remove(tag)
            self._spent.append((tap, tag))
        self._on_delivery(tap.model, Delivery(self._session, message))
