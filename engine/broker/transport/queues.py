"""The names and kinds of the queues."""

import bisect
import hashlib
import re
from dataclasses import dataclass, field
from typing import Any

_LOWEST = (-9, 0, 1, 2, 3, 10, 100)
"""The lowest request priority that belongs to each of the broker's levels, starting at level 1."""
TOP_LEVEL = len(_LOWEST) + 1
"""This is one above any request's level, because a job that is put back goes up by one."""

_KEEP_MS = 30 * 24 * 3600 * 1000


def level_of(priority: int) -> int:
    return bisect.bisect_right(_LOWEST, priority)


@dataclass(frozen=True)
class Queue:
    """A durable queue. Its arguments must never change, or RabbitMQ refuses to declare it again."""

    name: str
    arguments: dict[str, Any] = field(default_factory=dict, compare=False)


@dataclass(frozen=True)
class Queues:
    prefix: str

    def jobs(self, model: str) -> Queue:
        if not re.fullmatch(r"[A-Za-z0-9_./-]{1,150}", model):
            model = hashlib.sha256(model.encode(errors="replace")).hexdigest()
        # Quorum queues have no priorities before RabbitMQ 4.0, and two in that release.
        arguments = {"x-queue-type": "classic", "x-max-priority": TOP_LEVEL}
        return Queue(f"{self.prefix}.jobs.{model}", arguments)

    def results(self, store: str) -> Queue:
        return Queue(f"{self.prefix}.results.{store}", {"x-queue-type": "classic"})

    def parts(self, parcel: str) -> Queue:
        arguments = {"x-queue-type": "classic", "x-expires": _KEEP_MS}
        return Queue(f"{self.prefix}.parts.{parcel}", arguments)

    @property
    def dead(self) -> Queue:
        return Queue(f"{self.prefix}.dead", {"x-queue-type": "classic", "x-message-ttl": _KEEP_MS})
