"""What each tenant has used, and whether its quota lets it have more."""

import math
import secrets
import time
from dataclasses import astuple, dataclass
from datetime import UTC, date, datetime
from typing import Any

from dispatch.admission.quota import DAY, MINUTE, Exceeded, Quota, Tally
from engine.jobs import Job, Status
from engine.store.database import Database

COLUMNS = ("day", "tenant", "model", "jobs", "outputs", "pixels", "steps", "device_seconds")
_SUMMED = (*COLUMNS[3:], "work")
RATE_DAYS, RATE_KEPT_SECONDS = 7, 10

# It is one statement, so that a job which ends meanwhile is counted on one side or the other.
_TALLY = """
    SELECT 0 AS coming, sum(outputs) AS outputs, sum(device_seconds) AS seconds
    FROM usage WHERE tenant = ? AND day = ?
    UNION ALL SELECT 1, sum(expected_outputs), sum(expected_seconds)
    FROM jobs WHERE tenant = ? AND status = 'queued'
"""


@dataclass(frozen=True)
class Charge:
    """What a new job counts for against its tenant's quota."""

    quota: Quota
    outputs: int
    work: float
    """This is in the scheduler's unit, which is about pixels times steps."""


class UsageTable:
    """Owns the tables `usage` and `arrivals`. Only the store's thread may use it.

    Each process adds to rows of its own, so front ends never wait for one another's.
    """

    def __init__(self, database: Database) -> None:
        self._db, self._writer = database, secrets.token_hex(4)
        self._rates: dict[str, tuple[float, float]] = {}

    def admit(self, tenant: str, charge: Charge) -> Exceeded | None:
        """Count the job's arrival, or say why not. The database's lock must be held."""
        now, arrivals = time.time(), []
        if counted := charge.quota.max_requests_per_minute:
            self._db.execute(
                "DELETE FROM arrivals WHERE tenant = ? AND at <= ?", tenant, now - MINUTE
            )
            query = "SELECT at FROM arrivals WHERE tenant = ? ORDER BY at"
            arrivals = [row["at"] for row in self._db.execute(query, tenant)]
        rows = sorted(
            self._db.execute(_TALLY, tenant, _day(now), tenant), key=lambda r: r["coming"]
        )
        had, coming = ((int(row["outputs"] or 0), row["seconds"] or 0) for row in rows)
        refusal = charge.quota.refusal(Tally(*had, *coming, arrivals), charge.outputs, now)
        if counted and not refusal:
            self._db.execute("INSERT INTO arrivals VALUES (?, ?)", tenant, now)
        return refusal

    def expected_seconds(self, model: str, work: float) -> float:
        """Judge by the model's recent jobs. It is 0 until the first of them has succeeded."""
        rate, since = self._rates.get(model, (0, -math.inf))
        if not rate or time.monotonic() - since > RATE_KEPT_SECONDS:
            [row] = self._db.execute(
                "SELECT sum(device_seconds) AS seconds, sum(work) AS work FROM usage"
                " WHERE model = ? AND day >= ?",
                *(model, _day(time.time() - RATE_DAYS * DAY)),
            )
            rate = row["seconds"] / row["work"] if row["work"] else 0
            self._rates[model] = rate, time.monotonic()
        return rate * work

    def add(self, serial: int, job: Job, now: float) -> None:
        """Add a job, within the transaction that stores its end."""
        sums = ", ".join(f"{name} = old.{name} + excluded.{name}" for name in _SUMMED)
        self._db.execute(
            f"INSERT INTO usage AS old (day, tenant, model, writer, {', '.join(_SUMMED)})"
            " SELECT ?, tenant, model, ?, 1, ?, ?, ?, ?, work * ? FROM jobs WHERE serial = ?"
            f" ON CONFLICT (tenant, day, model, writer) DO UPDATE SET {sums}",
            *(_day(now), self._writer, *astuple(job.usage)),
            *(int(job.status is Status.SUCCEEDED), serial),
        )

    def read(self, tenant: str | None, since: date, until: date) -> list[dict[str, Any]]:
        sums = ", ".join(f"sum({name}) AS {name}" for name in COLUMNS[3:])
        rows = self._db.execute(
            f"SELECT day, tenant, model, {sums} FROM usage WHERE day BETWEEN ? AND ?"
            f" {'' if tenant is None else 'AND tenant = ?'}"
            " GROUP BY day, tenant, model ORDER BY day, tenant, model",
            *(since.isoformat(), until.isoformat(), *([] if tenant is None else [tenant])),
        )
        return [
            {name: row[name] for name in COLUMNS[:3]}
            | {name: int(row[name]) for name in COLUMNS[3:-1]}
            | {"device_seconds": round(row["device_seconds"], 6)}
            for row in rows
        ]


def _day(now: float) -> str:
    return datetime.fromtimestamp(now, UTC).date().isoformat()
