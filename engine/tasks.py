"""Background tasks whose failure is never overlooked, and waiting for what they change."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

T = TypeVar("T")


class Tasks:
    """Owns a group of background tasks on one event loop, and reports any that raises."""

    def __init__(self, on_crash: Callable[[BaseException], None]) -> None:
        self.on_crash = on_crash
        self._running: set[asyncio.Task[None]] = set()

    def spawn(self, coroutine: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(coroutine)
        self._running.add(task)
        task.add_done_callback(self._done)

    def cancel(self) -> None:
        for task in self._running:
            task.cancel()

    def _done(self, task: asyncio.Task[None]) -> None:
        self._running.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self.on_crash(error)


class Changes:
    """Wakes the coroutines that wait for some state to change. It belongs to one event loop."""

    def __init__(self) -> None:
        self.next = asyncio.Event()

    def announce(self) -> None:
        self.next.set()
        self.next = asyncio.Event()

    async def until(self, condition: Callable[[], T | None]) -> T:
        """Wait until the condition is true, and give its value. It is tested after every change."""
        while not (value := condition()):
            await self.next.wait()
        return value
