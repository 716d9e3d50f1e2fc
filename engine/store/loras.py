"""The LoRAs that tenants have uploaded for themselves."""

import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from engine.requests.adapters import OwnLora
from engine.store.database import Database
from engine.store.uploads import Uploads


@dataclass(frozen=True)
class StoredLora:
    lora: OwnLora
    bytes: int
    created_at: float


class OwnLoras:
    """Owns the names of tenants' LoRAs. Its coroutines are called on the event loop.

    Each file is an upload that no request can name, and that stays while a name or a job has it.
    """

    def __init__(
        self,
        database: Database,
        uploads: Uploads,
        execute: Callable[..., Awaitable[list[Any]]],
        commit: Callable[[Callable[[], Any]], Awaitable[Any]],
    ) -> None:
        self._db, self._uploads, self._execute, self._commit = database, uploads, execute, commit

    async def of(self, tenant: str) -> list[StoredLora]:
        query = "SELECT * FROM loras WHERE tenant = ? ORDER BY model, name"
        return [
            StoredLora(
                OwnLora(r["model"], r["name"], r["upload"], r["sha256"]),
                r["bytes"],
                r["created_at"],
            )
            for r in await self._execute(query, tenant)
        ]

    async def put(self, tenant: str, stored: StoredLora, most: int) -> bool:
        """Add or replace one. Give False if the tenant would then have more than `most`."""
        lora, execute = stored.lora, self._db.execute

        def put() -> bool:
            self._db.lock()
            rows = execute("SELECT model, name, upload FROM loras WHERE tenant = ?", tenant)
            before = {(row["model"], row["name"]): row["upload"] for row in rows}
            if replaced := before.get((lora.model, lora.name)):
                execute("DELETE FROM loras WHERE upload = ?", replaced)
                # A job that is being checked may still name it, so it goes only after a while.
                execute("UPDATE uploads SET used_at = ? WHERE id = ?", time.time(), replaced)
            elif len(before) >= most:
                return False
            execute(
                "INSERT INTO loras VALUES (?, ?, ?, ?, ?, ?, ?)",
                *(lora.upload, tenant, lora.model, lora.name, lora.sha256),
                *(stored.bytes, stored.created_at),
            )
            return True

        return bool(await self._commit(put))

    async def delete(self, lora: OwnLora) -> None:
        await self._execute("DELETE FROM loras WHERE upload = ?", lora.upload)
        await self._uploads.delete(lora.upload)
