"""A pool: the workers of one stage."""

import itertools
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any

from ray.exceptions import ActorUnavailableError, OutOfMemoryError, RayError, RayTaskError

from dispatch.messages import Cause, HandOut, Stage, WorkerId, WorkerLost
from engine.errors import RayLost, StartError
from engine.protocol import DevicePoisoned, Identity, Vitals
from engine.tasks import Tasks
from stages.errors import one_line


@dataclass(eq=False)
class Member:
    """The coordinator's view of one worker process. A replacement is a new member."""

    id: WorkerId
    stages: frozenset[Stage]
    tasks: Tasks
    """All that waits for this process. It is cancelled with it, so nothing late is ever heard."""
    on_lost: Callable[[WorkerLost], None]
    error: str | None = None
    """Until it is ready: why the process before it ended, or what it is waiting for."""
    restarts: int = 0
    actor: Any = None
    pid: int | None = None
    identity: Identity | None = None
    weights: dict[str, int] = field(default_factory=dict)
    warm: bool = False
    ready: bool = False
    dismissed: bool = False
    """It is not to be replaced."""
    slots: int = 1
    batch_tokens: int | None = None
    threads: int | None = None
    completed: int = 0
    vitals: Vitals = field(default_factory=Vitals)
    attempts: dict[int, HandOut] = field(default_factory=dict)
    """The hand-outs whose progress is still wanted."""

    @property
    def device(self) -> str | None:
        return self.identity.device if self.identity else None

    def set_threads(self, count: int) -> None:
        if count != self.threads:
            self.threads = count
            self.actor.set_threads.remote(count)

    def converse(self, talk: Callable[..., Coroutine[Any, Any, None]], *args: Any) -> None:
        """Talk to the process in the background. If a call fails, the worker is lost.

        Ray cannot say whether such a call ran, so it is never simply made again.
        """

        async def guarded() -> None:
            try:
                await talk(self, *args)
            except RayLost:
                raise
            except (RayError, StartError) as error:
                self.on_lost(WorkerLost(self.id, *self._diagnose(error)))

        self.tasks.spawn(guarded())

    def _diagnose(self, error: Exception) -> tuple[Cause, str]:
        if isinstance(error, RayTaskError | StartError):
            raised = error.cause if isinstance(error, RayTaskError) else error
            if isinstance(raised, DevicePoisoned):
                return Cause.POISONED, str(raised)
            return Cause.DIED if self.ready else Cause.FAILED_TO_START, one_line(raised)
        if isinstance(error, ActorUnavailableError):
            return Cause.SILENT, "its connection broke"
        if isinstance(error, OutOfMemoryError):
            return Cause.OUT_OF_MEMORY, ""
        # Ray says why in its last line.
        last = str(error).strip().rpartition("\n")[2]
        if "connection error code" in last:
            return Cause.DIED, "it crashed, or was killed by a person or for lack of memory"
        return Cause.DIED, last[:300]


@dataclass
class Pool:
    stage: Stage
    stages: frozenset[Stage]
    """The stages whose weights its workers hold."""
    size: int
    members: dict[int, Member] = field(default_factory=dict)

    @property
    def staying(self) -> list[Member]:
        """More than `size` while a worker is being moved to a better seat."""
        return [member for member in self.members.values() if not member.dismissed]

    def unused_ids(self, count: int) -> list[WorkerId]:
        unused = (WorkerId(self.stage, i) for i in itertools.count() if i not in self.members)
        return list(itertools.islice(unused, max(count, 0)))
