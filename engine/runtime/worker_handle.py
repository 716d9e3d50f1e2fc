"""What the engine knows about one worker. Each part of it has one writer."""

import asyncio
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from enum import IntEnum, auto
from typing import Any

from dispatch.messages import Cause, WorkerEvent, WorkerId, WorkerLost
from engine.executors.executor import WorkerClient, WorkerError, WorkerRaised
from engine.runtime.deployment import Deployment
from engine.tasks import Tasks
from engine.worker.protocol import DevicePoisoned, Identity, LoadSpec, WorkerStats
from engine.worker.worker import Worker


class WorkerState(IntEnum):
    """A worker's life, in order. The scheduler adds whether a ready one is suspect or draining."""

    NEW = auto()
    WAITING = auto()
    """No device has room for it, and the log has said why."""
    STARTING = auto()
    """It has a process or a thread, and is finding out about its device."""
    LOADING = auto()
    """Its device has room for its weights, which it loads and warms up."""
    READY = auto()
    ENDED = auto()


@dataclass
class StartupRecord:
    """Written by `Startup`."""

    on_gpu: bool = False
    pid: int | None = None
    identity: Identity | None = None
    weights: dict[str, int] = field(default_factory=dict)
    first_model: Deployment | None = None
    probing: Deployment | None = None
    seconds: float = 0.0
    warm: bool = False
    address: str = ""
    """Other workers reach it here, if it can share passes."""


@dataclass
class WorkerCounters:
    """Written by `Coordinator`, for `/status`."""

    completed: int = 0
    preemptions: int = 0
    moved_bytes: int = 0
    """The size of all the work and the cursors that it has handed on."""
    busy_seconds: float = 0.0
    """The latest that it has reported, with a step, a result or a heartbeat."""
    stats: WorkerStats | None = None


@dataclass(eq=False)
class WorkerHandle:
    """Stands for one process or thread, on the engine's event loop. A replacement gets a new one.

    Only `Supervisor` writes its own fields, except for the last two, which its methods keep.
    """

    id: WorkerId
    tasks: Tasks
    """All that waits for this worker. It is cancelled with it, so no late answer is ever heard."""
    events: "asyncio.Queue[tuple[WorkerHandle, WorkerEvent]]"
    error: str | None = None
    """Until it is ready, this says why the one before it ended, or what it is waiting for."""
    restarts: int = 0
    state: WorkerState = WorkerState.NEW
    why_removed: str | None = None
    """Why it is to end without a replacement."""
    client: WorkerClient = field(init=False, repr=False)
    """It is there from `STARTING` on."""
    startup: StartupRecord = field(default_factory=StartupRecord)
    counters: WorkerCounters = field(default_factory=WorkerCounters)
    models: set[str] = field(default_factory=set)
    """The ids of the models that it is known to have loaded."""
    threads: int | None = None

    @property
    def ready(self) -> bool:
        return self.state is WorkerState.READY

    @property
    def device(self) -> str | None:
        return self.startup.identity.device if self.startup.identity else None

    def load_spec(self, model: Deployment) -> LoadSpec | None:
        """None if it has the model already."""
        return (
            None if model.id in self.models else model.load_spec(self.id.stage, self.startup.on_gpu)
        )

    def note_loaded(self, model: Deployment) -> None:
        self.models.add(model.id)

    def forget(self, model: Deployment) -> None:
        self.models.discard(model.id)
        self.client.send(Worker.forget, model.id)

    def set_threads(self, count: int, with_its_work: bool = False) -> None:
        """A hand-out that is about to be sent carries the count, which saves a call."""
        if count != self.threads and not with_its_work:
            self.client.send(Worker.set_threads, count)
        self.threads = count

    def report(self, event: WorkerEvent) -> None:
        self.events.put_nowait((self, event))

    def spawn(self, talk: Callable[..., Coroutine[Any, Any, None]], *args: Any) -> None:
        """Run `talk(self, *args)` in the background. If a call in it fails, report the loss."""

        async def guarded() -> None:
            try:
                await talk(self, *args)
            except WorkerRaised as raised:
                cause = Cause.DIED if self.ready else Cause.FAILED_TO_START
                cause = Cause.POISONED if isinstance(raised.error, DevicePoisoned) else cause
                self.report(WorkerLost(self.id, cause, raised.detail))
            except WorkerError as error:
                self.report(WorkerLost(self.id, error.cause, error.detail))

        self.tasks.spawn(guarded())
