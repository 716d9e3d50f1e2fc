"""Files that tenants send once, and name in any number of jobs."""

import secrets
import time
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass
from typing import Any

from engine.store.outputs import Outputs
from stages.media.files import LocalFile

GRACE_SECONDS = 600
"""An upload is not deleted for its size this soon after its last use, as a job may be coming."""
_FREE = " AND ".join(
    f"NOT EXISTS (SELECT 1 FROM {table} WHERE upload = uploads.id)"
    for table in ("upload_uses", "loras")
)


@dataclass(frozen=True)
class StoredUpload:
    id: str
    bytes: int
    created_at: float
    used_at: float


def file_name(upload: str) -> str:
    return f"{upload}.upload"


class Uploads:
    """Owns the uploads' rows and files. Its coroutines are called on the event loop.

    A file stays for as long as an unfinished job names it, even if its tenant has deleted it.
    """

    def __init__(
        self,
        outputs: Outputs,
        execute: Callable[..., Awaitable[list[Any]]],
        on_files: Callable[..., Awaitable[Any]],
    ) -> None:
        self.bytes = 0
        self._outputs, self._execute, self._on_files = outputs, execute, on_files

    async def add(
        self, tenant: str, file: LocalFile, listed: bool = True, counted: bool = True
    ) -> StoredUpload:
        """One that is not `listed` goes once nothing holds it. `counted` is for `--keep-gb`."""
        upload = StoredUpload(secrets.token_hex(16), counted * file.size, now := time.time(), now)
        await self._on_files(self._outputs.write, file_name(upload.id), file)
        await self._execute(
            "INSERT INTO uploads (id, tenant, bytes, created_at, used_at, listed)"
            " VALUES (?, ?, ?, ?, ?, ?)",
            *(upload.id, tenant, upload.bytes, now, now, int(listed)),
        )
        self.bytes += upload.bytes
        return upload

    async def get(self, tenant: str, upload: str) -> StoredUpload | None:
        rows = await self._execute(
            "SELECT * FROM uploads WHERE id = ? AND tenant = ? AND listed = 1", upload, tenant
        )
        return next(
            (StoredUpload(upload, r["bytes"], r["created_at"], r["used_at"]) for r in rows), None
        )

    async def use(self, tenant: str, uploads: Collection[str]) -> dict[str, LocalFile]:
        """Give the files of those that the tenant has, and keep them as if they were new."""
        own = [upload for upload in uploads if await self.get(tenant, upload)]
        for upload in own:
            query = "UPDATE uploads SET used_at = ? WHERE id = ? AND listed = 1"
            await self._execute(query, time.time(), upload)
        return await self.files(own)

    async def files(self, uploads: Collection[str]) -> dict[str, LocalFile]:
        """Give the files that a stored job names, as far as they are still there."""
        found = {u: await self._on_files(self._outputs.fetch, file_name(u)) for u in uploads}
        return {upload: file for upload, file in found.items() if file}

    def place_of(self, upload: str) -> LocalFile:
        """Give the path of its file without a look at it. In a bucket, it has none."""
        return self._outputs.place_of(file_name(upload))

    async def erase(self, tenant: str) -> int:
        """Delete all of a tenant's that nothing holds, and count those that it could name."""
        query = "SELECT 1 FROM uploads WHERE tenant = ? AND listed = 1"
        count = len(await self._execute(query, tenant))
        await self._delete_where("tenant = ?", tenant)
        return count

    async def delete(self, upload: str) -> None:
        await self._execute("UPDATE uploads SET listed = 0, used_at = 0 WHERE id = ?", upload)
        await self._delete_where("id = ?", upload)

    async def prune(self, unused_since: float) -> None:
        unlisted = "listed = 0 AND used_at < ?"
        await self._delete_where(
            f"(used_at < ? OR {unlisted})", unused_since, time.time() - GRACE_SECONDS
        )

    async def delete_oldest(self, unused_since: float) -> bool:
        before = min(unused_since, time.time() - GRACE_SECONDS)
        return await self._delete_where("used_at < ? ORDER BY used_at LIMIT 1", before)

    async def _delete_where(self, condition: str, *values: object) -> bool:
        query = f"SELECT id, bytes FROM uploads WHERE {_FREE} AND {condition}"
        for row in (rows := await self._execute(query, *values)):
            await self._on_files(self._outputs.remove, [file_name(row["id"])])
            await self._execute("DELETE FROM uploads WHERE id = ?", row["id"])
            self.bytes -= row["bytes"]
        return bool(rows)
