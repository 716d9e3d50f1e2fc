"""A pool: the workers of one stage, for one model or for several that have it in common."""

from collections.abc import Callable, Coroutine, Hashable
from dataclasses import dataclass, field
from typing import Any

from ray.exceptions import ActorUnavailableError, OutOfMemoryError, RayError, RayTaskError

from dispatch.cluster.placement import Needs, Placement
from dispatch.cluster.sizing import Size
from dispatch.messages import Cause, HandOut, PoolId, Stage, WorkerId, WorkerLost
from engine.errors import ExecutorLost, StartError
from engine.runtime.deployment import Deployment
from engine.tasks import Tasks
from engine.worker.protocol import DevicePoisoned, Identity, LoadSpec, WorkerStats
from stages.errors import one_line


@dataclass(eq=False)
class WorkerHandle:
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
    waiting: bool = False
    """For a seat."""
    on_gpu: bool = False
    cleared: bool = False
    """Its device has room for its weights."""
    guest: Deployment | None = None
    """The model that it loaded first."""
    trying: Deployment | None = None
    """The model whose trial it is running."""
    models: set[str] = field(default_factory=set)
    """Those that it is known to have loaded."""
    calls: int = 0
    """How many calls that load or warm it are under way."""
    start_seconds: float = 0.0
    warm: bool = False
    ready: bool = False
    dismissed: str | None = None
    """Why it is not to be replaced."""
    slots: int = 1
    batch_tokens: int | None = None
    threads: int | None = None
    completed: int = 0
    preemptions: int = 0
    moved_bytes: int = 0
    """Of the work and the cursors that it has put into the object store."""
    stats: WorkerStats = field(default_factory=WorkerStats)
    attempts: dict[int, HandOut] = field(default_factory=dict)
    """The hand-outs whose progress is still wanted."""

    @property
    def device(self) -> str | None:
        return self.identity.device if self.identity else None

    def load_spec(self, model: Deployment) -> LoadSpec | None:
        """None once it is not needed any more."""
        return None if model.id in self.models else model.load_spec(self.id.stage, self.on_gpu)

    def forget(self, model: Deployment) -> None:
        self.models.discard(model.id)
        self.actor.forget.remote(model.id)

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
            except ExecutorLost:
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
    id: PoolId
    key: Hashable
    """What its models have in common."""
    models: list[Deployment] = field(default_factory=list)
    members: dict[int, WorkerHandle] = field(default_factory=dict)
    resized: Size | None = None
    settled: bool = False
    """It has had a worker. If it then loses its GPUs, it does not move to a CPU."""

    @property
    def staying(self) -> list[WorkerHandle]:
        return [member for member in self.members.values() if not member.dismissed]

    def size(self, alone: bool) -> Size:
        """The largest that any of its models asks for. If none does, it yields to other models."""
        stage, configs = self.id.stage, [model.config for model in self.models]
        asked = [c.pool_sizes[stage] for c in configs if f"{stage}s" in c.model_fields_set]
        if self.resized or not asked:
            return self.resized or (Size(1, 1) if alone else Size(0, 1, lingers=True))
        return Size(max(size.least for size in asked), max(size.most for size in asked))

    def needs(self, placement: Placement) -> Needs:
        """Unless it is told, a pool runs on GPUs if the nodes that suit it have any."""
        stage, config = self.id.stage, self.models[0].config
        resources = dict(config.resources(stage))
        told = resources.pop("GPU", {"cpu": 0, "cuda": 1}.get(config.device))
        offered = any(
            (node.cores or resources) and all(key in node.resources for key in ("GPU", *resources))
            for node in placement.nodes.values()
        )
        gpu = placement.needs[self.id].gpu if self.settled else offered if told is None else told
        weights: dict[Hashable, float] = {}
        for model in self.models:
            denoisers = placement.needs.get(model.route[Stage.DENOISER], Needs(bool(gpu)))
            weights |= model.weight_bytes(stage, "bfloat16" if denoisers.gpu else "float32")
        working = max(model.working_bytes(stage) for model in self.models) if gpu else 0
        return Needs(bool(gpu), resources, sum(weights.values()), working)
