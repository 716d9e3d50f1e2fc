"""The database of one server, in its state folder."""

import os
import sqlite3
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

from engine.errors import StartError
from engine.store.database import Database

BALLAST_BYTES = 2 * 2**20
"""The size of a file that reserves disk space, so that jobs can be deleted on a full disk."""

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
    """
    ALTER TABLE jobs ADD COLUMN output_format TEXT;
    UPDATE jobs SET output_format = json_extract(request, '$.output_format');
    ALTER TABLE jobs ADD COLUMN sent INTEGER NOT NULL DEFAULT 0;   -- 1 once a broker has it
    CREATE TABLE models (               -- those that engines have announced to a front end
        serial INTEGER PRIMARY KEY AUTOINCREMENT,
        name TEXT NOT NULL UNIQUE,
        description TEXT NOT NULL       -- JSON
    );
    CREATE TABLE identity (id TEXT NOT NULL);
    INSERT INTO identity VALUES (lower(hex(randomblob(8))));
    """,
    """
    CREATE TABLE uploads (
        id TEXT PRIMARY KEY,
        tenant TEXT NOT NULL,
        bytes INTEGER NOT NULL,
        created_at REAL NOT NULL,
        used_at REAL NOT NULL,
        listed INTEGER NOT NULL         -- 0 if no new job can name it
    );
    CREATE TABLE upload_uses (          -- by the jobs that have not ended
        serial INTEGER NOT NULL REFERENCES jobs ON DELETE CASCADE,
        upload TEXT NOT NULL,
        PRIMARY KEY (serial, upload)
    );
    ALTER TABLE jobs ADD COLUMN expected_outputs INTEGER NOT NULL DEFAULT 1;
    ALTER TABLE jobs ADD COLUMN work REAL NOT NULL DEFAULT 0;
    ALTER TABLE jobs ADD COLUMN expected_seconds REAL NOT NULL DEFAULT 0;
    ALTER TABLE jobs ADD COLUMN own_loras TEXT;     -- JSON: the tenant's own that it was given
    CREATE TABLE usage (
        day TEXT NOT NULL,
        tenant TEXT NOT NULL,
        model TEXT NOT NULL,
        writer TEXT NOT NULL,           -- the process that adds to this row
        jobs INTEGER NOT NULL,
        outputs INTEGER NOT NULL,
        pixels INTEGER NOT NULL,
        steps INTEGER NOT NULL,
        device_seconds REAL NOT NULL,
        work REAL NOT NULL,
        PRIMARY KEY (tenant, day, model, writer)
    );
    CREATE INDEX usage_by_day ON usage (day, model);
    CREATE TABLE arrivals (tenant TEXT NOT NULL, at REAL NOT NULL);
    CREATE INDEX arrivals_by_tenant ON arrivals (tenant, at);
    CREATE TABLE loras (
        upload TEXT PRIMARY KEY,
        tenant TEXT NOT NULL,
        model TEXT NOT NULL,
        name TEXT NOT NULL,
        sha256 TEXT NOT NULL,
        bytes INTEGER NOT NULL,
        created_at REAL NOT NULL,
        UNIQUE (tenant, model, name)
    );
    """,
]
"""Script i takes a store from version i to the next. SQLite's `user_version` holds the version."""


class Sqlite(Database):
    error = sqlite3.Error

    def __init__(self, folder: Path) -> None:
        path = folder / "jobs.sqlite3"
        try:
            self._db = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
            self._db.row_factory = sqlite3.Row
            self._migrate(folder)
        except sqlite3.Error as error:
            raise StartError(f"cannot open {path}: {error}") from None
        self._ballast = folder / "ballast"
        self._fill_ballast()

    def execute(self, sql: str, *values: object) -> list[Any]:
        return self._db.execute(sql, values).fetchall()

    def change(self, sql: str, *values: object) -> int:
        return self._db.execute(sql, values).rowcount

    def transaction(self) -> AbstractContextManager[object]:
        self._db.execute("BEGIN")
        return self._db

    def delete(self, sql: str) -> None:
        """If the disk is full, give up the ballast and try again."""
        try:
            self.execute(sql)
        except sqlite3.OperationalError as error:
            # SQLite reports an exceeded quota, or an index that cannot grow, as an I/O error.
            if not error.sqlite_errorname.startswith(("SQLITE_FULL", "SQLITE_IOERR")):
                raise
            self._ballast.unlink(missing_ok=True)
            self.execute(sql)
        finally:
            self._fill_ballast()

    def scrub(self) -> list[str]:
        """`secure_delete` would miss the copies that rows left behind when their pages split."""
        self.execute("VACUUM")
        [(busy, *_)] = self.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        if busy:
            raise sqlite3.OperationalError("another program is reading it, so its log was kept")
        return []

    def close(self) -> None:
        self._db.close()

    def _fill_ballast(self) -> None:
        """Grow the ballast to its size. On a full disk it stays short until a later delete."""
        with suppress(OSError), self._ballast.open("ab") as file:
            os.posix_fallocate(file.fileno(), 0, BALLAST_BYTES)

    def _migrate(self, folder: Path) -> None:
        version = self._db.execute("PRAGMA user_version").fetchone()[0]
        if version > len(MIGRATIONS):
            raise StartError(f"{folder} was written by a newer Triptych; upgrade to it")
        self._db.execute("PRAGMA journal_mode = WAL")
        # An accepted job must also survive a power cut, and not only the death of the process.
        self._db.execute("PRAGMA synchronous = FULL")
        self._db.execute("PRAGMA foreign_keys = ON")
        for number, script in enumerate(MIGRATIONS[version:], version + 1):
            self._db.executescript(f"BEGIN; {script}; PRAGMA user_version = {number}; COMMIT;")
