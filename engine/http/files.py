"""Answering with an output, or with a range of it."""

import asyncio
import re
from collections.abc import AsyncIterator

from fastapi import Request, Response
from fastapi.responses import FileResponse, StreamingResponse

from engine.errors import JobError
from engine.store import JobStore
from stages.media.rendering import CONTENT_TYPES

PIECE_BYTES = 4 * 2**20
"""Files are read in pieces, as a player asks for a whole video and hangs up once it has enough."""


async def file_response(request: Request, store: JobStore, name: str) -> Response:
    kind = CONTENT_TYPES.get(name.partition(".")[2])
    if not store.remote and (path := await store.file(name)):
        return FileResponse(path, media_type=kind)
    if (size := await store.file_size(name)) is None:
        raise JobError("not_found", "there is no such file")

    # A file's content never changes, so its name can be the ETag.
    headers = {"Accept-Ranges": "bytes", "ETag": f'"{name}"'}
    same = request.headers.get("if-range", headers["ETag"]) == headers["ETag"]
    wanted = _range(request.headers.get("range", ""), size) if same else None
    start, end = wanted or (0, size)
    if wanted and start >= end:
        return Response(status_code=416, headers={"Content-Range": f"bytes */{size}"})
    headers["Content-Length"] = str(end - start)
    if wanted:
        headers["Content-Range"] = f"bytes {start}-{end - 1}/{size}"

    async def pieces() -> AsyncIterator[bytes]:
        for first in range(start, end, PIECE_BYTES) if request.method == "GET" else ():
            yield await store.read(name, first, min(first + PIECE_BYTES, end))
            await asyncio.sleep(0)

    return StreamingResponse(pieces(), 206 if wanted else 200, headers, kind)


def _range(header: str, size: int) -> tuple[int, int] | None:
    """Parse a `Range` header. Give None for several or malformed ranges, to send the whole file."""
    match = re.fullmatch(r"bytes=(\d{0,18})-(\d{0,18})", header.strip().lower())
    if not (match and any(match.groups())):
        return None
    first, last = match.groups()
    if not first:
        return max(size - int(last), 0), size
    return int(first), min(int(last) + 1, size) if last else size
