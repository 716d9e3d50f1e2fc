"""Writes that share a transaction, and so share the wait for the disk."""

import asyncio
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

from engine.store.database import Database

T = TypeVar("T")


class _Write(NamedTuple):
    statements: Callable[[], Any]
    done: asyncio.Future[Any]


class GroupCommit:
    """Commits together all the writes that came while the last commit was under way.

    No write waits for company, and none is answered before it is on the disk.
    """

    def __init__(self, database: Database, thread: ThreadPoolExecutor) -> None:
        """`thread` is the only one that uses the database."""
        self._db, self._thread = database, thread
        self._waiting: deque[_Write] = deque()
        self._scheduled = False

    async def commit(self, statements: Callable[[], T]) -> T:
        """Run `statements` in a transaction. They may be rolled back and run again."""
        done: asyncio.Future[T] = asyncio.Future()
        self._waiting.append(_Write(statements, done))
        if not self._scheduled:
            self._scheduled = True
            self._thread.submit(self._commit_waiting)
        return await done

    def _commit_waiting(self) -> None:
        # A write that comes after this line is taken below, or else schedules the next commit.
        self._scheduled = False
        if writes := [self._waiting.popleft() for _ in range(len(self._waiting))]:
            writes[0].done.get_loop().call_soon_threadsafe(_answer, writes, self._run(writes))

    def _run(self, writes: list[_Write]) -> list[Any]:
        """Give each write's result or exception. One that fails does not take others with it."""
        results: list[Any] = []
        began = False
        try:
            with self._db.transaction():
                began = True
                results += (write.statements() for write in writes)
        except Exception as error:
            # A commit that seemed to fail may have succeeded, so only callers may repeat it.
            if not began or len(results) == len(writes) or len(writes) == 1:
                return [error] * len(writes)
            return [self._run([write])[0] for write in writes]
        return results


def _answer(writes: list[_Write], results: list[Any]) -> None:
    for write, result in zip(writes, results, strict=True):
        if write.done.cancelled():
            continue
        if isinstance(result, Exception):
            write.done.set_exception(result)
        else:
            write.done.set_result(result)
