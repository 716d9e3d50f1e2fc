"""The job store, which keeps jobs in a database and their outputs in files."""

import asyncio
import functools
import itertools
import json
import math
import shutil
import time
from collections.abc import Callable, Collection, Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from datetime import date
from typing import Any, Concatenate, ParamSpec, TypeVar

from dispatch.admission.quota import Exceeded, Quota
from dispatch.messages import JobId
from engine.errors import JobError, StartError
from engine.jobs import Job, Status
from engine.store.database import Database
from engine.store.folder import StateFolder
from engine.store.group_commit import GroupCommit
from engine.store.loras import OwnLoras
from engine.store.outputs import FILE_NAME, RESERVE_BYTES, Bucket, Folder, Outputs
from engine.store.rows import Entry, Row, decode, encode_result
from engine.store.sqlite import Sqlite
from engine.store.uploads import Uploads, file_name
from engine.store.usage import Charge, UsageTable
from stages.errors import one_line
from stages.media.files import LocalFile

P = ParamSpec("P")
T = TypeVar("T")

DELETED_AT_ONCE = 100
"""Rows are deleted in batches of this size, so that other calls wait for one batch at most."""
_UNLIMITED = Charge(Quota(), 1, 0)
_FILES = "SELECT json_extract(value, '$.file') FROM jobs, json_each(result, '$.outputs')"


class StoreError(Exception):
    """The disk is full or failing, or the database is away. The call is safe to repeat."""


def _off_the_loop(
    method: Callable[Concatenate["JobStore", P], T],
) -> Callable[Concatenate["JobStore", P], Coroutine[Any, Any, T]]:
    """Turn a blocking method into a coroutine that runs it on the store's thread."""

    async def call(store: "JobStore", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await store._run_on(store._thread, functools.partial(method, store, *args, **kwargs))

    return call


class JobStore:
    """Owns the database and the output files. Its coroutines are called on the event loop.

    Queries run in order on the store's own thread, and files are handled on other threads. A file
    is written before the row that names it, and is also removed before that row.
    """

    def __init__(
        self,
        folder: StateFolder,
        keep_seconds: float,
        keep_bytes: float,
        shared: tuple[Database, Outputs] | None = None,
    ) -> None:
        """With `shared`, other processes use the same jobs, and `folder` holds none of them."""
        self.folder = folder
        self.shared = bool(shared)
        self._keep_seconds, self._keep_bytes = keep_seconds, keep_bytes
        self._thread = ThreadPoolExecutor(1, "store")
        self._db, self._outputs = shared or (Sqlite(folder.path), Folder(folder.outputs))
        self._commits = GroupCommit(self._db, self._thread)
        self.remote = isinstance(self._outputs, Bucket)
        self.uploads = Uploads(self._outputs, self._execute, self._on_files)
        self.loras = OwnLoras(self._db, self.uploads, self._execute, self._commit)
        self._usage = UsageTable(self._db)
        self._pruning = self._prune_again = False
        try:
            self.id: str = self._db.execute("SELECT id FROM identity")[0]["id"]
            self._bytes, self.uploads.bytes = (0, 0) if shared else self._count_bytes()
            if not shared:
                uploads = (
                    file_name(row["id"]) for row in self._db.execute("SELECT id FROM uploads")
                )
                Folder(folder.outputs).sweep({*uploads, *(n for (n,) in self._db.execute(_FILES))})
        except self._db.error as error:
            raise StartError(f"cannot open the job store: {one_line(error)}") from None

    def close(self) -> None:
        self._thread.shutdown()
        self._db.close()

    @_off_the_loop
    def check(self) -> None:
        """Raise `StoreError` if a new job would be refused."""
        self._require_room()
        self._db.execute("SELECT id FROM identity")

    @property
    def is_over_its_size(self) -> bool:
        """Say whether `prune` should not wait for its time. A shared store's size is not known."""
        return not self.shared and self._excess > 0

    async def add(
        self, entry: Entry, keep_pictures: bool = True, charge: Charge = _UNLIMITED
    ) -> int | None:
        """Store a new job and give its serial, or None if its id is taken.

        It raises `JobError` if the job is beyond its tenant's quota.
        """
        stored = await self._commit(functools.partial(self._insert, entry, keep_pictures, charge))
        if isinstance(stored, Exceeded):
            raise JobError("quota_exceeded", stored.problem, retry_after=stored.retry_after)
        return stored

    async def finish(self, serial: int, entry: Entry, job: Job) -> bool:
        """Store the job's end. Give False if a different end was stored first, since that one
        stays.
        """
        if job.outputs:
            await self._on_files(self._write_outputs, job)
        size = await self._commit(functools.partial(self._note_end, serial, entry, job))
        if size is not None:
            self._bytes += size
            return True
        # A call that seemed to fail may have been committed all the same.
        query = "SELECT 1 FROM jobs WHERE serial = ? AND result = ?"
        if await self._execute(query, serial, encode_result(job)):
            return True
        await self._remove({output.file for output in job.outputs})
        return False

    async def new_spool(self) -> LocalFile:
        """Make a temporary file, for an upload to arrive in."""
        return await self._on_files(LocalFile.temporary, self.folder.spool)

    async def spool(self, file: LocalFile, start: int, piece: bytes | bytearray) -> None:
        def write() -> None:
            # The file is still to be copied into the store, and accepted jobs need their reserve.
            if shutil.disk_usage(file).free < RESERVE_BYTES + start + 2 * len(piece):
                raise StoreError("the disk is full")
            file.write(start, piece)

        await self._on_files(write)

    async def file(self, name: str) -> LocalFile | None:
        return await self._on_files(self._outputs.fetch, name) if _is_output(name) else None

    async def file_size(self, name: str) -> int | None:
        """Give the size of a file in the bucket, or None if there is no such file or no bucket."""
        if isinstance(self._outputs, Bucket) and _is_output(name):
            return await self._on_files(self._outputs.size, name)
        return None

    async def read(self, name: str, start: int, end: int) -> bytes:
        """Read part of a file that `file_size` has found."""
        assert isinstance(self._outputs, Bucket)
        return await self._on_files(self._outputs.read, name, start, end)

    async def with_data(self, job: Job) -> Job | None:
        """Give the job with its outputs' data, or None if its files have been deleted."""
        outputs = []
        for output in job.outputs:
            if not (file := await self.file(output.file)):
                return None
            outputs.append(replace(output, data=await self._on_files(file.read)))
        return replace(job, outputs=tuple(outputs))

    async def get(self, job: JobId) -> Row | None:
        return next(iter(await self._select("tenant = ? AND id = ?", *job)), None)

    async def at(self, serial: int) -> Row | None:
        return next(iter(await self._select("serial = ?", serial)), None)

    async def page(
        self,
        tenant: str,
        after: int | None,
        status: Status | None,
        running: Collection[int],
        limit: int,
        output_format: str | None = None,
        oldest_first: bool = False,
    ) -> list[Row]:
        """List a tenant's jobs, by default the newest first.

        The store does not record that a job has started, so `running` gives the serials of those
        jobs.
        """
        beyond, order, start = (">", "ASC", 0) if oldest_first else ("<", "DESC", 2**63 - 1)
        condition, values = f"tenant = ? AND serial {beyond} ?", [tenant, after or start]
        if output_format:
            condition += " AND output_format = ?"
            values.append(output_format)
        if status:
            condition += " AND status = ?"
            values.append(str(status if status.final else Status.QUEUED))
        if status and not status.final:
            condition += f" AND {'NOT' if status is Status.QUEUED else ''} {_among(running)}"
        return await self._select(f"{condition} ORDER BY serial {order} LIMIT ?", *values, limit)

    @_off_the_loop
    def unfinished(self, only: int | None = None) -> list[Row]:
        """Give the unfinished jobs with their inputs. `only` selects one by its serial."""
        rows = self._db.execute(
            "SELECT * FROM jobs LEFT JOIN pictures USING (serial)"
            f" WHERE ended_at IS NULL {f'AND {_among([only])}' if only else ''} ORDER BY serial"
        )
        return [decode(row, row["fields"]) for row in rows]

    async def outstanding(self) -> dict[int, bool]:
        """Say for each unfinished job, by serial, whether it was sent to a broker."""
        rows = await self._execute("SELECT serial, sent FROM jobs WHERE ended_at IS NULL")
        return {row["serial"]: bool(row["sent"]) for row in rows}

    async def unfinished_of(self, tenant: str) -> list[JobId]:
        query = "SELECT id FROM jobs WHERE tenant = ? AND status = 'queued'"
        return [JobId(tenant, row["id"]) for row in await self._execute(query, tenant)]

    @_off_the_loop
    def usage(self, tenant: str | None, since: date, until: date) -> list[dict[str, Any]]:
        return self._usage.read(tenant, since, until)

    @_off_the_loop
    def scrub(self) -> list[str]:
        """Rewrite the database without what deleted rows have left. Every other call waits."""
        return self._db.scrub()

    async def mark_sent(self, serials: Collection[int]) -> None:
        await self._execute(f"UPDATE jobs SET sent = 1 WHERE {_among(serials)}")

    async def models(self) -> dict[str, str]:
        """Give the models' descriptions by name, the oldest first."""
        rows = await self._execute("SELECT * FROM models ORDER BY serial")
        return {row["name"]: row["description"] for row in rows}

    async def put_model(self, name: str, description: str) -> None:
        await self._execute(
            "INSERT INTO models (name, description) VALUES (?, ?)"
            " ON CONFLICT (name) DO UPDATE SET description = excluded.description",
            *(name, description),
        )

    async def delete_model(self, name: str) -> None:
        await self._execute("DELETE FROM models WHERE name = ?", name)

    async def webhooks_due(self, ended_before: float) -> list[Row]:
        return await self._select("webhook_due = 1 AND ended_at < ?", ended_before)

    async def webhook_is_settled(self, serial: int) -> bool:
        """That of a job which is stored no longer counts as settled."""
        query = "SELECT 1 FROM jobs WHERE serial = ? AND webhook_due = 1"
        return not await self._execute(query, serial)

    async def settle_webhook(self, serial: int) -> None:
        await self._execute("UPDATE jobs SET webhook_due = 0 WHERE serial = ?", serial)

    async def delete(self, serial: int) -> None:
        await self._delete(await self._next_to_delete("serial = ?", serial))

    async def delete_finished(self, tenant: str) -> int:
        deleted = last = 0
        finished = "tenant = ? AND serial > ? AND ended_at IS NOT NULL ORDER BY serial"
        while rows := await self._next_to_delete(finished, tenant, last):
            deleted, last = deleted + await self._delete(rows), rows[-1]["serial"]
        return deleted

    async def prune(self) -> None:
        """Delete what is too old, and then the oldest until the rest fits `keep_bytes`.

        The newest job always stays. If a call is already under way, that one does the work.
        """
        self._prune_again = True
        if self._pruning:
            return
        self._pruning = True
        try:
            while self._prune_again:
                self._prune_again = False
                await self._prune()
        finally:
            self._pruning = False

    @property
    def _excess(self) -> float:
        return self._bytes + self.uploads.bytes - self._keep_bytes

    async def _prune(self) -> None:
        while rows := await self._next_to_delete("ended_at < ?", time.time() - self._keep_seconds):
            await self._delete(rows)
        await self.uploads.prune(time.time() - self._keep_seconds)
        if self.shared:
            self._bytes, self.uploads.bytes = await self._run_on(self._thread, self._count_bytes)
        oldest = "ended_at < (SELECT max(ended_at) FROM jobs) ORDER BY ended_at"
        while (excess := self._excess) > 0:
            # Uploads cost their sender nothing, so they push jobs out of only half of the room.
            excess -= max(self.uploads.bytes - self._keep_bytes / 2, 0)
            rows = await self._next_to_delete(oldest) if excess > 0 else []
            if await self.uploads.delete_oldest(rows[0]["ended_at"] if rows else math.inf):
                continue
            if not rows:
                return
            before = itertools.accumulate((row["bytes"] for row in rows), initial=0)
            needed = [row for row, freed in zip(rows, before, strict=False) if freed < excess]
            await self._delete(needed)

    async def _next_to_delete(self, condition: str, *values: object) -> list[Any]:
        query = f"SELECT serial, result, bytes, ended_at FROM jobs WHERE {condition}"
        return await self._execute(f"{query} LIMIT {DELETED_AT_ONCE}", *values)

    async def _delete(self, rows: list[Any]) -> int:
        """Delete the files first. That makes room on a full disk, and a failure orphans no file."""
        began, files = time.monotonic(), _files_in(rows)
        await self._remove(files)
        gone = await self._delete_rows([row["serial"] for row in rows])
        self._bytes -= sum(row["bytes"] for row in gone)
        # A job may have ended meanwhile, and written new files.
        await self._remove(_files_in(gone) - files)
        if len(rows) == DELETED_AT_ONCE:
            # This pause lets requests through, which share the interpreter and the disk.
            await asyncio.sleep(min(time.monotonic() - began, 1))
        return len(gone)

    async def _remove(self, files: set[str]) -> None:
        if files:
            await self._on_files(self._outputs.remove, files)

    @_off_the_loop
    def _delete_rows(self, serials: list[int]) -> list[Any]:
        rows = self._db.execute(f"SELECT result, bytes FROM jobs WHERE {_among(serials)}")
        self._db.delete(f"DELETE FROM jobs WHERE {_among(serials)}")
        return rows

    def _require_room(self) -> None:
        if self._outputs.full:
            raise StoreError("the disk is full")

    def _write_outputs(self, job: Job) -> None:
        try:
            for output in job.outputs:
                self._outputs.write(output.file, output.spooled or output.data)
        except OSError:
            self._outputs.remove(output.file for output in job.outputs)
            raise

    def _insert(self, entry: Entry, keep_pictures: bool, charge: Charge) -> int | Exceeded | None:
        self._require_room()
        query, expected = "SELECT serial FROM jobs WHERE tenant = ? AND id = ?", 0.0
        if charge.quota:
            self._db.lock()
            # A client that sends a job again is to learn that it is here, whatever its quota.
            if self._db.execute(query, *entry.id):
                return None
            if refusal := self._usage.admit(entry.id.tenant, charge):
                return refusal
        if charge.quota.max_device_seconds_per_day is not None:
            expected = self._usage.expected_seconds(entry.model, charge.work)
        request, pictures = json.dumps(entry.without_inputs().request), entry.pictures
        own = json.dumps([*map(vars, entry.own_loras)]) if entry.own_loras else None
        added = self._db.change(
            "INSERT INTO jobs (tenant, id, model, request, output_format, detached, base_url,"
            " created_at, expected_outputs, work, expected_seconds, own_loras, status)"
            " VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, 'queued') ON CONFLICT DO NOTHING",
            *(*entry.id, entry.model, request, entry.request.get("output_format")),
            *(int(entry.detached), entry.base_url, entry.created_at),
            *(charge.outputs, float(charge.work), expected, own),
        )
        if not added:
            return None
        serial: int = self._db.execute(query, *entry.id)[0]["serial"]
        if keep_pictures and pictures:
            self._db.execute("INSERT INTO pictures VALUES (?, ?)", serial, json.dumps(pictures))
        for upload in entry.held_uploads if pictures or own else ():
            self._db.execute("INSERT INTO upload_uses VALUES (?, ?)", serial, upload)
        for upload in entry.uploads if pictures else ():
            self._db.execute("UPDATE uploads SET used_at = 0 WHERE id = ? AND listed = 0", upload)
        return serial

    def _note_end(self, serial: int, entry: Entry, job: Job) -> int | None:
        """Give the bytes that the job takes, or None if it has an end already."""
        result = encode_result(job)
        request = json.dumps(entry.without_inputs().request)
        block = self._outputs.block
        sizes = (o.spooled.size if o.spooled else len(o.data) for o in job.outputs)
        blocks = sum(-(-size // block) for size in sizes)
        size = len(request) + len(result) + blocks * block
        first = self._db.change(
            "UPDATE jobs SET status = ?, result = ?, ended_at = ?, bytes = ?, webhook_due = ?"
            " WHERE serial = ? AND ended_at IS NULL",
            *(str(job.status), result, now := time.time(), size),
            *(int("webhook_url" in entry.request), serial),
        )
        if first:
            self._usage.add(serial, job, now)
        for table in ("pictures", "upload_uses"):
            self._db.execute(f"DELETE FROM {table} WHERE serial = ?", serial)
        return size if first else None

    async def _commit(self, write: Callable[[], T]) -> T:
        with self._as_store_error():
            return await self._commits.commit(write)

    @_off_the_loop
    def _execute(self, sql: str, *values: object) -> list[Any]:
        return self._db.execute(sql, *values)

    async def _on_files(self, call: Callable[..., T], *args: object) -> T:
        """Files can be slow, so the loop's default threads handle them, and not the store's."""
        return await self._run_on(None, functools.partial(call, *args))

    async def _run_on(self, thread: ThreadPoolExecutor | None, work: Callable[[], T]) -> T:
        with self._as_store_error():
            return await asyncio.get_running_loop().run_in_executor(thread, work)

    @contextmanager
    def _as_store_error(self) -> Iterator[None]:
        try:
            yield
        except (OSError, self._db.error) as error:
            raise StoreError(getattr(error, "strerror", None) or one_line(error)) from error

    def _count_bytes(self) -> tuple[int, int]:
        """Give those of the jobs, and those of the uploads."""
        sums = (
            self._db.execute(f"SELECT sum(bytes) AS bytes FROM {t}") for t in ("jobs", "uploads")
        )
        jobs, uploads = (int(rows[0]["bytes"] or 0) for rows in sums)
        return jobs, uploads

    @_off_the_loop
    def _select(self, condition: str, *values: object) -> list[Row]:
        rows = self._db.execute(f"SELECT * FROM jobs WHERE {condition}", *values)
        return [decode(row) for row in rows]


def _is_output(name: str) -> bool:
    """Outputs are given to anyone who knows their names, and uploads never are."""
    return bool(FILE_NAME.fullmatch(name)) and name != file_name(name.partition(".")[0])


def _files_in(rows: list[Any]) -> set[str]:
    results = (json.loads(row["result"]) for row in rows if row["result"])
    return {output["file"] for result in results for output in result["outputs"]}


def _among(serials: Collection[int]) -> str:
    return f"serial IN ({', '.join(f'{serial:d}' for serial in (0, *serials))})"
