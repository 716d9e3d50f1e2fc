"""A job as a front end knows it, whichever front end accepted it."""

import math
from dataclasses import dataclass

from engine.job_service.live_job import LiveJob
from engine.store import Entry


def ticket_of(store: str, serial: int, entry: Entry) -> str:
    """With the time, as a database that was restored gives out its serials again."""
    return f"{store}.{serial}.{int(entry.created_at * 1000)}"


def serial_in(store: str, ticket: str) -> int | None:
    """None unless the job is this store's."""
    owner, serial, *_ = *ticket.split("."), ""
    return int(serial) if owner == store and serial.isdecimal() and len(serial) < 19 else None


@dataclass(eq=False)
class RemoteJob:
    """What a front end must remember about a live job, to see that the broker has it."""

    job: LiveJob
    ticket: str
    own: bool
    """This process accepted it, and has its pictures."""
    sent: bool = False
    send_at: float = math.inf
    ended_by_engine: bool = False
