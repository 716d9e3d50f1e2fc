"""The database that several front ends share. It has the same tables as the SQLite one."""

import logging
import re
from contextlib import AbstractContextManager
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg.rows import dict_row

from engine.errors import StartError
from engine.store.database import Database
from stages.errors import one_line

log = logging.getLogger(__name__)

MIGRATIONS = [
    """
    CREATE TABLE jobs (
        serial BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
        tenant TEXT NOT NULL,
        id TEXT NOT NULL,
        model TEXT NOT NULL,
        request TEXT NOT NULL,          -- not JSONB, which refuses a prompt with a NUL in it
        output_format TEXT,
        detached INTEGER NOT NULL,
        base_url TEXT NOT NULL,
        created_at DOUBLE PRECISION NOT NULL,
        status TEXT NOT NULL,
        result TEXT,
        ended_at DOUBLE PRECISION,
        bytes BIGINT NOT NULL DEFAULT 0,
        webhook_due INTEGER NOT NULL DEFAULT 0,
        sent INTEGER NOT NULL DEFAULT 0,
        UNIQUE (tenant, id)
    );
    CREATE INDEX ON jobs (tenant, serial);
    CREATE INDEX ON jobs (tenant, status, serial);
    CREATE INDEX ON jobs (ended_at);
    CREATE TABLE pictures (
        serial BIGINT PRIMARY KEY REFERENCES jobs ON DELETE CASCADE,
        fields TEXT NOT NULL
    );
    CREATE TABLE models (
        serial BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
        name TEXT NOT NULL UNIQUE,
        description TEXT NOT NULL
    );
    CREATE TABLE identity (id TEXT NOT NULL);
    INSERT INTO identity VALUES (left(md5(gen_random_uuid()::text), 16));
    """,
    """
    CREATE TABLE uploads (
        id TEXT PRIMARY KEY,
        tenant TEXT NOT NULL,
        bytes BIGINT NOT NULL,
        created_at DOUBLE PRECISION NOT NULL,
        used_at DOUBLE PRECISION NOT NULL,
        listed INTEGER NOT NULL         -- 0 if no new job can name it
    );
    CREATE TABLE upload_uses (          -- by the jobs that have not ended
        serial BIGINT NOT NULL REFERENCES jobs ON DELETE CASCADE,
        upload TEXT NOT NULL,
        PRIMARY KEY (serial, upload)
    );
    ALTER TABLE jobs ADD COLUMN expected_outputs INTEGER NOT NULL DEFAULT 1;
    ALTER TABLE jobs ADD COLUMN work DOUBLE PRECISION NOT NULL DEFAULT 0;
    ALTER TABLE jobs ADD COLUMN expected_seconds DOUBLE PRECISION NOT NULL DEFAULT 0;
    ALTER TABLE jobs ADD COLUMN own_loras TEXT;     -- JSON: the tenant's own that it was given
    CREATE TABLE usage (
        day TEXT NOT NULL,
        tenant TEXT NOT NULL,
        model TEXT NOT NULL,
        writer TEXT NOT NULL,           -- the process that adds to this row
        jobs BIGINT NOT NULL,
        outputs BIGINT NOT NULL,
        pixels BIGINT NOT NULL,
        steps BIGINT NOT NULL,
        device_seconds DOUBLE PRECISION NOT NULL,
        work DOUBLE PRECISION NOT NULL,
        PRIMARY KEY (tenant, day, model, writer)
    );
    CREATE INDEX usage_by_day ON usage (day, model);
    CREATE TABLE arrivals (tenant TEXT NOT NULL, at DOUBLE PRECISION NOT NULL);
    CREATE INDEX arrivals_by_tenant ON arrivals (tenant, at);
    CREATE TABLE loras (
        upload TEXT PRIMARY KEY,
        tenant TEXT NOT NULL,
        model TEXT NOT NULL,
        name TEXT NOT NULL,
        sha256 TEXT NOT NULL,
        bytes BIGINT NOT NULL,
        created_at DOUBLE PRECISION NOT NULL,
        UNIQUE (tenant, model, name)
    );
    """,
]
"""Script i takes the schema `triptych` from version i to the next, and adds a row to `versions`."""

_TABLES = "jobs|pictures|models|identity|versions|uploads|upload_uses|usage|arrivals|loras"
_TABLE = re.compile(rf"\b(FROM|INTO|UPDATE|JOIN) (?=({_TABLES})\b)")
_TIMEOUTS = {"connect_timeout": 5, "tcp_user_timeout": 15_000, "keepalives_idle": 10}
"""Without these, a database that has vanished would hold the store's one thread for minutes."""


class Postgres(Database):
    error = psycopg.Error

    def __init__(self, url: str) -> None:
        try:
            self._settings: dict[str, Any] = _TIMEOUTS | conninfo_to_dict(url)
        except psycopg.Error:  # Its text would quote the password.
            raise StartError("--database-url is malformed; is its password URL-encoded?") from None
        if "@" in str(self._settings.get("host")) + str(self._settings.get("dbname")):
            raise StartError("--database-url is malformed; is its password URL-encoded?")
        try:
            self._db = self._connect()
            with self.transaction():
                self._migrate()
        except psycopg.Error as error:
            raise StartError(f"--database-url: {one_line(error)}") from None

    def execute(self, sql: str, *values: object) -> list[Any]:
        cursor = self._run(sql, values)
        return cursor.fetchall() if cursor.description else []

    def change(self, sql: str, *values: object) -> int:
        return self._run(sql, values).rowcount

    def transaction(self) -> AbstractContextManager[object]:
        return self._connection().transaction()

    def lock(self) -> None:
        """The server ends the session of a front end that freezes while it holds the lock."""
        self.execute(
            "SELECT set_config('idle_in_transaction_session_timeout', '10s', true),"
            " pg_advisory_xact_lock(hashtext('triptych.limits'))"
        )

    def scrub(self) -> list[str]:
        """CLUSTER rewrites a table as VACUUM FULL does, but can be kept from waiting for a dump."""
        for table in ("jobs", "pictures", "loras"):
            with self.transaction():
                self.execute("SET LOCAL lock_timeout = '2s'")
                self.execute(f"CLUSTER triptych.{table} USING {table}_pkey")
                self.execute(f"ANALYZE triptych.{table}")
        return ["PostgreSQL keeps copies in its write-ahead log until it reuses those files"]

    def close(self) -> None:
        self._db.close()

    def _run(self, sql: str, values: tuple[object, ...]) -> psycopg.Cursor[Any]:
        qualified = _TABLE.sub(r"\1 triptych.", sql).replace("?", "%s")
        return self._connection().execute(qualified, values or None)

    def _connection(self) -> psycopg.Connection[Any]:
        """The call that finds the connection broken fails, and the next one makes a new one."""
        if self._db.closed:
            try:
                self._db = self._connect()
            except psycopg.OperationalError as error:
                # The original text names the host and the user, so clients get another one.
                log.warning("cannot reach the database: %s", one_line(error))
                raise psycopg.OperationalError("the database cannot be reached") from None
        return self._db

    def _connect(self) -> psycopg.Connection[Any]:
        """Connect without settings or prepared statements on the server's side.

        A connection pooler may give each transaction a different connection.
        """
        return psycopg.connect(
            autocommit=True, row_factory=dict_row, prepare_threshold=None, **self._settings
        )

    def _migrate(self) -> None:
        self.execute("SELECT pg_advisory_xact_lock(hashtext('triptych'))")
        if not self.execute("SELECT 1 FROM pg_namespace WHERE nspname = 'triptych'"):
            self.execute("CREATE SCHEMA triptych")
        self.execute("SET LOCAL search_path = triptych")
        self.execute("CREATE TABLE IF NOT EXISTS versions (version INTEGER PRIMARY KEY)")
        version = len(self.execute("SELECT version FROM versions"))
        if version > len(MIGRATIONS):
            raise StartError("--database-url: it was written by a newer Triptych; upgrade to it")
        for number, script in enumerate(MIGRATIONS[version:], version + 1):
            self.execute(script)
            self.execute("INSERT INTO versions VALUES (?)", number)
