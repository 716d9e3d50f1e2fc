"""All that the engine asks of whatever runs its workers."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Collection, Coroutine
from contextlib import AbstractContextManager
from typing import Any, TypeVar, TypeVarTuple

from dispatch.cluster.placement import DeviceId, Node
from dispatch.messages import Cause, Report
from engine.worker.worker import Worker
from stages.errors import one_line

T = TypeVar("T")
Ts = TypeVarTuple("Ts")
Method = Callable[[Worker, *Ts], Coroutine[Any, Any, T]]
"""A method of `Worker`, such as `Worker.load`."""

PATIENCE_SECONDS = 20
"""An executor or an idle worker counts as dead once it has not answered for this long."""


class WorkerError(Exception):
    """A call failed. Nobody can say whether it ran, so it is never simply made again."""

    def __init__(self, cause: Cause, detail: str = "") -> None:
        self.cause, self.detail = cause, detail


class WorkerRaised(WorkerError):
    def __init__(self, error: BaseException) -> None:
        super().__init__(Cause.DIED, one_line(error))
        self.error = error


class PayloadLost(WorkerError):
    """The result was on a node that has gone."""


class WorkerClient(ABC):
    """Calls one `Worker`, from the engine's event loop. A failed call raises `WorkerError`."""

    @abstractmethod
    async def call(self, method: Method[*Ts, T], *args: *Ts) -> T: ...

    @abstractmethod
    def send(self, method: Method[*Ts, None], *args: *Ts) -> None:
        """Start a call, and ignore what comes of it."""

    @abstractmethod
    async def request(self, method: Method[*Ts, tuple[Any, T]], *args: *Ts) -> tuple[Any, T]:
        """Call a method that gives a payload and a header. Only a reference to the payload comes.

        The reference outlives the worker. Another worker can await it, and `fetch` loads it here.
        A payload has `nbytes`, or is None. `progress` must be followed meanwhile.
        """

    @abstractmethod
    async def fetch(self, reference: Any) -> Any: ...

    @abstractmethod
    def progress(self) -> AsyncIterator[list[Report]]:
        """Follow `Worker.progress`. It raises as soon as the worker dies."""


class Executor(ABC):
    """Starts and ends workers. Any method raises `ExecutorLost` if the engine cannot go on.

    `connected` and `has_gpus` block. The rest run on the engine's event loop.
    """

    @abstractmethod
    def connected(self) -> AbstractContextManager[object]:
        """The other methods work only within this."""

    def has_gpus(self) -> bool | None:
        """None if that is for this machine's own devices to tell."""
        return None

    @abstractmethod
    async def nodes(self) -> dict[str, Node]: ...

    @abstractmethod
    async def spawn(self, device: DeviceId) -> WorkerClient: ...

    @abstractmethod
    async def end(self, workers: Collection[Any]) -> None:
        """`workers` came from `spawn`."""

    async def reserve(self, held: Collection[DeviceId], wanted: list[dict[str, float]]) -> None:  # noqa: B027
        """Give back every GPU that is not `held`, and ask for nodes with the `wanted` resources."""
