"""Calls that travel to an actor in batches, and answers that come back in batches.

A Ray call costs its two processes more than a small sample's scheduling does. So the calls that
wait for a worker make one Ray call, and their answers share the worker's one stream
with its progress. The engine holds or owns every payload, so that it outlives its worker.
"""

import asyncio
import copyreg
import io
import itertools
import os
import pickle
from collections.abc import AsyncIterator, Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

from ray import ObjectRef, exceptions

from dispatch.messages import Cause, Report
from engine.executors.executor import (
    Method,
    PayloadLost,
    T,
    Ts,
    WorkerClient,
    WorkerError,
    WorkerRaised,
)
from engine.tasks import Tasks
from engine.worker.worker import Worker
from stages.errors import one_line

INLINE_BYTES = min(2**18, int(os.getenv("RAY_max_direct_call_object_size", 2**18)))  # noqa: SIM112
"""A payload up to this size travels inside the batches. A larger one is a Ray object."""
BATCHES_PER_STREAM = 10_000
"""Ray keeps a little for every item of a stream, until the stream ends."""


@dataclass(frozen=True)
class Inline:
    """Stands in for a reference to a small payload. Only whoever awaits it unpickles it."""

    pickled: bytes

    def __await__(self) -> Generator[None, None, Any]:
        yield from ()
        return pickle.loads(self.pickled)


class _Call(NamedTuple):
    number: int | None
    """It is None if no answer is wanted."""
    method: str
    args: tuple[Any, ...]


class _Answer(NamedTuple):
    number: int
    payload: Inline | None
    """It is None if the payload is large, and waits to be claimed."""
    header: Any
    error: str | None = None


class Relay:
    """The actor's end. It is a base of the worker's class, and runs on the actor's event loop."""

    def __init__(self) -> None:
        super().__init__()
        self._outbox: asyncio.Queue[Report | _Answer | BaseException] = asyncio.Queue()
        self._unclaimed: dict[int, Any] = {}
        self._relaying = Tasks(self._outbox.put_nowait)
        self._forwarding = False

    async def deliver(self, pickled: bytes, references: list[Any]) -> None:
        for call in _Unpacker(pickled, references).load():
            self._relaying.spawn(self._answer(call))

    async def stream(self) -> AsyncIterator[bytes]:
        """Yield batches of steps and answers."""
        if not self._forwarding:
            self._forwarding = True
            self._relaying.spawn(self._forward_progress())
        for _ in range(BATCHES_PER_STREAM):
            waiting = [await self._outbox.get()]
            waiting += (self._outbox.get_nowait() for _ in range(self._outbox.qsize()))
            yield pickle.dumps([item for item in waiting if not isinstance(item, BaseException)])
            if errors := [item for item in waiting if isinstance(item, BaseException)]:
                raise errors[0]

    async def claim(self, number: int) -> tuple[Any, None]:
        """Give a large payload, and a second result by which the caller knows that it is stored.

        It cannot be an item of the stream, because Ray fetches an item in order to wait for it.
        """
        return self._unclaimed.pop(number), None

    async def _forward_progress(self) -> None:
        async for reports in cast(Worker, self).progress():
            for report in reports:
                self._outbox.put_nowait(report)

    async def _answer(self, call: _Call) -> None:
        try:
            result, error = await getattr(self, call.method)(*call.args), None
        except Exception as raised:
            result, error = (None, None), one_line(raised)
        if call.number is None:
            return
        payload, header = result
        if payload is None or payload.nbytes <= INLINE_BYTES:
            inline = Inline(pickle.dumps(payload, pickle.HIGHEST_PROTOCOL))
        else:
            inline, self._unclaimed[call.number] = None, payload
        self._outbox.put_nowait(_Answer(call.number, inline, header, error))


class ActorClient(WorkerClient):
    """The engine's end. A `request` is answered only while `progress` is being followed."""

    def __init__(self, actor: Any) -> None:
        self.actor = actor
        self._numbers = itertools.count()
        self._unsent: list[_Call] = []
        self._waiting: dict[int, asyncio.Future[tuple[Any, Any]]] = {}
        self._sending, self._busy = Tasks(self._lose), False
        self._lost: BaseException | None = None

    async def call(self, method: Method[*Ts, T], *args: *Ts) -> T:
        if self._unsent:  # Calls keep their order.
            self._sending.spawn(self.fetch(self._send_all()))
        result: T = await self.fetch(getattr(self.actor, method.__name__).remote(*args))
        return result

    def send(self, method: Method[*Ts, None], *args: *Ts) -> None:
        self._queue(_Call(None, method.__name__, args))

    async def request(self, method: Method[*Ts, tuple[Any, T]], *args: *Ts) -> tuple[Any, T]:
        if self._lost:
            raise self._lost
        answer = self._waiting[number := next(self._numbers)] = asyncio.Future()
        self._queue(_Call(number, method.__name__, args))
        try:
            return await answer
        finally:
            del self._waiting[number]

    async def fetch(self, reference: Any) -> Any:
        with _as_worker_error():
            return await reference

    async def progress(self) -> AsyncIterator[list[Report]]:
        lost = WorkerError(Cause.DIED, "it has been ended")
        try:
            with _as_worker_error():
                while True:
                    async for batch in self.actor.stream.remote():
                        news = pickle.loads(await batch)
                        if reports := [item for item in news if isinstance(item, Report)]:
                            yield reports
                        for answer in (item for item in news if isinstance(item, _Answer)):
                            self._take(answer)
        except WorkerError as error:
            lost = WorkerError(error.cause, error.detail)
            raise
        finally:
            self._lose(lost)

    def _take(self, answer: _Answer) -> None:
        if answer.payload:
            self._settle(answer, answer.payload)
        else:
            self._sending.spawn(self._claim(answer))

    async def _claim(self, answer: _Answer) -> None:
        """A Ray object dies with its owner, and a returned one is owned by the caller."""
        payload, stored = self.actor.claim.options(num_returns=2).remote(answer.number)
        await self.fetch(stored)
        self._settle(answer, payload)

    def _settle(self, answer: _Answer, payload: Any) -> None:
        if (waiting := self._waiting.get(answer.number)) and not waiting.done():
            if answer.error:
                waiting.set_exception(WorkerRaised(RuntimeError(answer.error)))
            else:
                waiting.set_result((payload, answer.header))

    def _queue(self, call: _Call) -> None:
        self._unsent.append(call)
        if not self._busy:
            self._busy = True
            self._sending.spawn(self._keep_sending())

    async def _keep_sending(self) -> None:
        """The calls that come while a batch is on its way make the next batch."""
        try:
            while self._unsent:
                await self.fetch(self._send_all())
        finally:
            self._busy = False

    def _send_all(self) -> Any:
        calls, self._unsent = self._unsent, []
        return self.actor.deliver.remote(*_pack(calls))

    def _lose(self, error: BaseException) -> None:
        """Fail every request, now and from now on, since nobody can say which of them arrived."""
        self._lost = self._lost or error
        for answer in self._waiting.values():
            if not answer.done():
                answer.set_exception(self._lost)


def _pack(calls: list[_Call]) -> tuple[bytes, list[Any]]:
    """Ray's pickler is several times as slow as Python's, but must see every reference."""
    references: list[Any] = []

    def set_aside(reference: Any) -> Any:
        references.append(reference)
        return _reference, (len(references) - 1,)

    pickler = pickle.Pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
    pickler.dispatch_table = {**copyreg.dispatch_table, ObjectRef: set_aside}
    pickler.dump(calls)
    return file.getvalue(), references


def _reference(index: int) -> None:
    """This name marks a reference's place in a pickle."""


class _Unpacker(pickle.Unpickler):
    def __init__(self, pickled: bytes, references: list[Any]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._references = references

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self._references.__getitem__ if found is _reference else found


@contextmanager
def _as_worker_error() -> Iterator[None]:
    try:
        yield
    except exceptions.RayTaskError as error:
        raise WorkerRaised(error.cause) from None
    except exceptions.ActorUnavailableError:
        raise WorkerError(Cause.SILENT, "its connection broke") from None
    except exceptions.OutOfMemoryError:
        raise WorkerError(Cause.OUT_OF_MEMORY) from None
    except exceptions.RayError as error:
        # Ray says why in its last line.
        why = str(error).strip().rpartition("\n")[2]
        if "connection error code" in why:
            why = "it crashed, or was killed by a person or for lack of memory"
        kind = PayloadLost if isinstance(error, exceptions.ObjectLostError) else WorkerError
        raise kind(Cause.DIED, why[:300]) from None
