"""Calls that one thread is asked to make."""

import queue
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


class Inbox(queue.SimpleQueue[Callable[[], None]]):
    """A daemon thread reads it. A `ThreadPoolExecutor` would block the exit if a call hung."""

    def call(self, function: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()

        def run() -> None:
            try:
                future.set_result(function())
            except Exception as error:
                future.set_exception(error)

        self.put(run)
        return future
