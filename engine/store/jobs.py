"""The job store. Its work is done in order on one thread of its own, never on the event loop."""

import asyncio
import functools
import json
import shutil
import sqlite3
import time
from collections.abc import Callable, Collection, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Concatenate, ParamSpec, TypeVar

from dispatch.messages import JobId
from engine.errors import StartError
from engine.jobs import Job, Status
from engine.store.folder import StateFolder, write_durably
from engine.store.rows import MIGRATIONS, Entry, Row, decode, encode_result

P = ParamSpec("P")
T = TypeVar("T")

RESERVE_BYTES = 64 * 2**20
"""New jobs are refused below this much free disk, which leaves room to finish accepted ones."""


class StoreError(Exception):
    """The disk is full or failing. The store is as it was before the call."""


def _off_the_loop(
    method: Callable[Concatenate["JobStore", P], T],
) -> Callable[Concatenate["JobStore", P], Coroutine[Any, Any, T]]:
    async def call(store: "JobStore", /, *args: P.args, **kwargs: P.kwargs) -> T:
        work = functools.partial(method, store, *args, **kwargs)
        try:
            return await asyncio.get_running_loop().run_in_executor(store._thread, work)
        except (OSError, sqlite3.Error) as error:
            raise StoreError(getattr(error, "strerror", None) or str(error)) from error

    return call


class JobStore:
    """Files are written before the row that names them, and removed after it."""

    def __init__(self, folder: StateFolder, keep_seconds: float, keep_bytes: float) -> None:
        self.folder = folder
        self._keep_seconds, self._keep_bytes = keep_seconds, keep_bytes
        self._thread = ThreadPoolExecutor(1, "store")
        path = folder.path / "jobs.sqlite3"
        try:
            self._db = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
            self._db.row_factory = sqlite3.Row
            self._migrate()
            self._bytes: int = self._db.execute("SELECT total(bytes) FROM jobs").fetchone()[0]
            named = "SELECT json_extract(value, '$.file') FROM jobs, json_each(result, '$.outputs')"
            folder.sweep({name for (name,) in self._db.execute(named)})
        except sqlite3.Error as error:
            raise StartError(f"cannot open {path}: {error}") from None

    def close(self) -> None:
        self._thread.shutdown()
        self._db.close()

    @_off_the_loop
    def add(self, entry: Entry) -> int | None:
        """The new row's serial, or None if the id is taken."""
        if shutil.disk_usage(self.folder.path).free < RESERVE_BYTES:
            raise StoreError("the disk is full")
        request = json.dumps(entry.without_pictures().request)
        with self._transaction():
            added = self._db.execute(
                "INSERT INTO jobs"
                " (tenant, id, model, request, detached, base_url, created_at, status)"
                " VALUES (?, ?, ?, ?, ?, ?, ?, 'queued') ON CONFLICT DO NOTHING",
                (*entry.id, entry.model, request, entry.detached, entry.base_url, entry.created_at),
            )
            serial = added.lastrowid if added.rowcount else None
            # Only a detached job runs again after a restart.
            if serial and entry.detached and entry.pictures:
                pictures = json.dumps(entry.pictures)
                self._db.execute("INSERT INTO pictures VALUES (?, ?)", (serial, pictures))
        return serial

    @_off_the_loop
    def finish(self, serial: int, entry: Entry, job: Job) -> None:
        result = encode_result(job)
        request = json.dumps(entry.without_pictures().request)
        size = len(request) + len(result) + sum(len(output.data) for output in job.outputs)
        try:
            for output in job.outputs:
                write_durably(self.folder.outputs / output.file, output.data)
            with self._transaction():
                self._db.execute(
                    "UPDATE jobs SET status = ?, result = ?, ended_at = ?, bytes = ?,"
                    " webhook_due = ? WHERE serial = ?",
                    (job.status, result, time.time(), size, "webhook_url" in entry.request, serial),
                )
                self._db.execute("DELETE FROM pictures WHERE serial = ?", (serial,))
        except (OSError, sqlite3.Error):
            self.folder.remove(output.file for output in job.outputs)
            raise
        self._bytes += size

    @_off_the_loop
    def get(self, job: JobId) -> Row | None:
        return next(iter(self._select("tenant = ? AND id = ?", *job)), None)

    @_off_the_loop
    def page(
        self,
        tenant: str,
        after: int | None,
        status: Status | None,
        running: Collection[int],
        limit: int,
        output_format: str | None = None,
        oldest_first: bool = False,
    ) -> list[Row]:
        """Newest first. Starts are not stored, so `running` gives the serials of those jobs."""
        beyond, order, start = (">", "ASC", 0) if oldest_first else ("<", "DESC", 2**63 - 1)
        condition, values = f"tenant = ? AND serial {beyond} ?", [tenant, after or start]
        if output_format:
            condition += " AND json_extract(request, '$.output_format') = ?"
            values.append(output_format)
        if status:
            condition += " AND status = ?"
            values.append(status if status.final else Status.QUEUED)
        if status and not status.final:
            condition += " AND (serial IN (SELECT value FROM json_each(?))) = ?"
            values += [json.dumps(list(running)), status is Status.RUNNING]
        return self._select(f"{condition} ORDER BY serial {order} LIMIT ?", *values, limit)

    @_off_the_loop
    def unfinished(self) -> list[Row]:
        rows = self._db.execute(
            "SELECT * FROM jobs LEFT JOIN pictures USING (serial)"
            " WHERE ended_at IS NULL ORDER BY serial"
        )
        return [decode(row, row["fields"]) for row in rows]

    @_off_the_loop
    def webhooks_due(self) -> list[Row]:
        return self._select("webhook_due")

    @_off_the_loop
    def settle_webhook(self, serial: int) -> None:
        self._db.execute("UPDATE jobs SET webhook_due = 0 WHERE serial = ?", (serial,))

    @_off_the_loop
    def delete(self, serial: int) -> None:
        self._delete("serial = ?", serial)

    @_off_the_loop
    def delete_finished(self, tenant: str) -> int:
        return self._delete("tenant = ? AND ended_at IS NOT NULL", tenant)

    @_off_the_loop
    def prune(self) -> None:
        """Forget what is too old, then the oldest while there is too much. The newest job stays."""
        self._delete("ended_at < ?", time.time() - self._keep_seconds)
        oldest = "ended_at = (SELECT min(ended_at) FROM jobs)"
        not_newest = "ended_at < (SELECT max(ended_at) FROM jobs)"
        while self._bytes > self._keep_bytes and self._delete(f"{oldest} AND {not_newest}"):
            pass

    def _transaction(self) -> sqlite3.Connection:
        """Leaving a `with` block on the connection commits, or after an error rolls back."""
        self._db.execute("BEGIN")
        return self._db

    def _select(self, condition: str, *values: object) -> list[Row]:
        rows = self._db.execute(f"SELECT * FROM jobs WHERE {condition}", values)
        return [decode(row) for row in rows]

    def _delete(self, condition: str, *values: object) -> int:
        rows = self._db.execute(
            f"DELETE FROM jobs WHERE {condition} RETURNING *", values
        ).fetchall()
        self._bytes -= sum(row["bytes"] for row in rows)
        self.folder.remove(output.file for row in rows for output in decode(row).job.outputs)
        return len(rows)

    def _migrate(self) -> None:
        version = self._db.execute("PRAGMA user_version").fetchone()[0]
        if version > len(MIGRATIONS):
            raise StartError(f"{self.folder.path} was written by a newer Triptych; upgrade to it")
        self._db.execute("PRAGMA journal_mode = WAL")
        # A job that was accepted is to survive a power cut too, not only the death of the process.
        self._db.execute("PRAGMA synchronous = FULL")
        self._db.execute("PRAGMA foreign_keys = ON")
        for number, script in enumerate(MIGRATIONS[version:], version + 1):
            self._db.executescript(f"BEGIN; {script}; PRAGMA user_version = {number}; COMMIT;")
