"""Reading a request's body, under a limit for each and one for all of them together."""

import asyncio
import json
import re
from collections.abc import AsyncIterator
from typing import Any

from fastapi import Request

from engine.errors import JobError, invalid
from stages.media.files import PIECE_BYTES

SMALL_BYTES = 2**16
"""A body up to this size is always read, so that uploads cannot lock plain requests out."""

MAX_JSON_PARTS = 100_000
"""Parsing each part takes time on the event loop. No valid request has more than this."""

SILENCE_SECONDS = 60


class Bodies:
    """Owns the budget for the bodies that are being read. It runs on the event loop.

    Bytes count as they arrive, so a client that only promises a large body uses none of the budget.
    """

    def __init__(self, max_mb: int) -> None:
        self._max_mb = max_mb
        self._held = 0

    async def read(self, request: Request, max_mb: int) -> bytearray:
        limit, flag = min((max_mb, "--max-body-mb"), (self._max_mb, "--max-upload-mb"))
        too_large = f"the body can be at most {limit} MB ({flag})"
        if int(request.headers.get("content-length", 0)) > limit * 2**20:
            raise JobError("too_large", too_large)
        body, chunks = bytearray(), request.stream()
        try:
            while chunk := await _next(chunks):
                body += chunk
                self._held += len(chunk)
                if len(body) > limit * 2**20:
                    raise JobError("too_large", too_large)
                if len(body) > SMALL_BYTES and self._held > self._max_mb * 2**20:
                    busy = f"{self._max_mb} MB are being uploaded already (--max-upload-mb)"
                    raise JobError("queue_full", busy, retry_after=1)
        finally:
            self._held -= len(body)
        return body


async def pieces_of(request: Request, max_mb: int, flag: str) -> AsyncIterator[bytearray]:
    """Read a body that goes to the disk, and so takes nothing of the budget."""
    too_large = JobError("too_large", f"a file can be at most {max_mb} MB ({flag})")
    if int(request.headers.get("content-length", 0)) > max_mb * 2**20:
        raise too_large
    piece, size, chunks = bytearray(), 0, request.stream()
    while chunk := await _next(chunks):
        piece += chunk
        if (size := size + len(chunk)) > max_mb * 2**20:
            raise too_large
        if len(piece) >= PIECE_BYTES:
            yield piece
            piece = bytearray()
    yield piece


async def _next(chunks: AsyncIterator[bytes]) -> bytes:
    try:
        async with asyncio.timeout(SILENCE_SECONDS):
            return await anext(chunks)
    except TimeoutError:
        raise invalid(None, f"no more of the body came for {SILENCE_SECONDS} s") from None


async def read_body(request: Request, max_mb: int) -> bytearray:
    bodies: Bodies = request.app.state.bodies
    return await bodies.read(request, max_mb)


def parse_json(text: bytes | bytearray, param: str | None = None) -> Any:
    subject = "is" if param else "the body is"
    if sum(text.count(mark) for mark in b",[{") > MAX_JSON_PARTS:
        raise invalid(param, f"{subject} JSON of more than {MAX_JSON_PARTS} parts{_culprit(text)}")
    try:
        return json.loads(text)
    except UnicodeDecodeError as error:
        problem = f"not JSON in UTF-8 or UTF-16, at byte {error.start}; send it as UTF-8"
        raise invalid(param, f"{subject} {problem}") from None
    except (ValueError, RecursionError) as error:
        raise invalid(param, f"{subject} not valid JSON: {error}") from None


def _culprit(text: bytes | bytearray) -> str:
    """Give a hint that names the first field whose list or object has very many parts."""
    for count, field in enumerate(re.finditer(rb'"(\w{1,40})"\s*:\s*[\[{]', text[:SMALL_BYTES])):
        following = text[field.end() : field.end() + 2048]
        if count < 20 and following.count(b",") > 50 and not re.search(rb"[\]}]", following):
            return f"; look at {field[1].decode()}"
    return ""
