"""The stored form of a job. Any change here needs a new version and a migration."""

import json
import sqlite3
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from dispatch.messages import JobId
from engine.errors import JobError
from engine.jobs import Failover, Job, Output, Status
from engine.request import PICTURE_FIELDS

MIGRATIONS = [
    """
    CREATE TABLE jobs (
        serial INTEGER PRIMARY KEY AUTOINCREMENT,
        tenant TEXT NOT NULL,
        id TEXT NOT NULL,
        model TEXT NOT NULL,
        request TEXT NOT NULL,          -- JSON: the request's fields, with its seed
        detached INTEGER NOT NULL,      -- 1 if it is to run even though nobody waits for it
        base_url TEXT NOT NULL,
        created_at REAL NOT NULL,
        status TEXT NOT NULL,           -- 'queued' until it has ended
        result TEXT,                    -- JSON, once it has ended
        ended_at REAL,
        bytes INTEGER NOT NULL DEFAULT 0,
        webhook_due INTEGER NOT NULL DEFAULT 0,
        UNIQUE (tenant, id)
    );
    CREATE INDEX jobs_by_tenant ON jobs (tenant, serial);
    CREATE INDEX jobs_by_status ON jobs (tenant, status, serial);
    CREATE INDEX jobs_by_end ON jobs (ended_at);
    """,
    """
    UPDATE jobs SET result = json_set(result, '$.failovers', json('[]')) WHERE result IS NOT NULL;
    """,
    """
    CREATE TABLE pictures (             -- apart, so that reading a job does not load them
        serial INTEGER PRIMARY KEY REFERENCES jobs ON DELETE CASCADE,
        fields TEXT NOT NULL            -- JSON: the request's pictures, until the job has ended
    );
    """,
]
"""Script i takes a store from version i to the next. SQLite's `user_version` holds the version."""


@dataclass(frozen=True)
class Entry:
    """A job as it was accepted."""

    id: JobId
    model: str
    request: Mapping[str, Any] = field(repr=False)
    """Read back from the store, it has its pictures only if it came from `unfinished`."""
    detached: bool
    base_url: str
    created_at: float

    @property
    def pictures(self) -> dict[str, Any]:
        return {name: self.request[name] for name in PICTURE_FIELDS if name in self.request}

    def without_pictures(self) -> "Entry":
        rest = {name: value for name, value in self.request.items() if name not in PICTURE_FIELDS}
        return replace(self, request=rest)

    def as_job(self, status: Status, **progress: Any) -> Job:
        metadata = self.request.get("metadata")
        return Job(self.id.name, status, self.model, self.created_at, metadata, **progress)


@dataclass(frozen=True)
class Row:
    serial: int
    entry: Entry
    job: Job
    ended_at: float | None = None


def encode_result(job: Job) -> str:
    keys = ("seed", "width", "height", "content_type", "workers", "file")
    error = job.error
    return json.dumps(
        {
            "step": job.step,
            "steps": job.steps,
            "outputs": [{key: getattr(output, key) for key in keys} for output in job.outputs],
            "timings": job.timings,
            "warnings": job.warnings,
            "failovers": [asdict(failover) for failover in job.failovers],
            "error": error and {"code": error.code, "message": error.message, "param": error.param},
        }
    )


def decode(row: sqlite3.Row, pictures: str | None = None) -> Row:
    entry = Entry(
        JobId(row["tenant"], row["id"]),
        row["model"],
        json.loads(row["request"]) | json.loads(pictures or "{}"),
        bool(row["detached"]),
        row["base_url"],
        row["created_at"],
    )
    result = json.loads(row["result"] or "{}")
    if result:
        outputs = (Output(**{**o, "workers": tuple(o["workers"])}) for o in result["outputs"])
        result["outputs"], result["warnings"] = tuple(outputs), tuple(result["warnings"])
        result["failovers"] = tuple(Failover(**failover) for failover in result["failovers"])
        result["error"] = result["error"] and JobError(**result["error"])
    return Row(row["serial"], entry, entry.as_job(Status(row["status"]), **result), row["ended_at"])
