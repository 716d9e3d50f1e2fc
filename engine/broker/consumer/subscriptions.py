"""Taking an exact number of messages, by starting one AMQP consumer for each.

RabbitMQ fixes a consumer's prefetch when it starts, but an engine's room changes all the time.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

from aio_pika.abc import AbstractIncomingMessage

from engine.broker.transport.delivery import Delivery
from engine.broker.transport.session import Session


class Subscription(NamedTuple):
    model: str
    rank: int


class Subscriptions:
    """Owns the AMQP consumers of a session whose prefetch is 1. It runs on the event loop."""

    def __init__(self, session: Session, on_delivery: Callable[[str, Delivery], None]) -> None:
        self._session = session
        self._on_delivery = on_delivery
        self._open: defaultdict[Subscription, list[str]] = defaultdict(list)
        self._spent: list[tuple[Subscription, str]] = []
        self._tags = map(str, itertools.count())

    async def adjust(self, wanted: Mapping[Subscription, int]) -> bool:
        """Open or cancel one subscription to approach `wanted`. Give False if none was needed."""
        session = self._session
        have = Counter({subscription: len(tags) for subscription, tags in self._open.items()})
        for subscription in have - Counter(wanted):
            self._spent.append((subscription, self._open[subscription].pop()))
        if self._spent:
            subscription, tag = self._spent.pop(0)
            await session.cancel(session.queues.jobs(subscription.model), tag)
            return True
        for subscription in Counter(wanted) - have:
            self._open[subscription].append(tag := next(self._tags))
            arrive = partial(self._arrive, subscription, tag)
            queue = session.queues.jobs(subscription.model)
            await session.consume(queue, tag, subscription.rank, arrive)
            return True
        return False

    def _arrive(
        self, subscription: Subscription, tag: str, message: AbstractIncomingMessage
    ) -> None:
        if tag in self._open[subscription]:
            self._open[subscription].remove(tag)
            self._spent.append((subscription, tag))
        self._on_delivery(subscription.model, Delivery(self._session, message))
