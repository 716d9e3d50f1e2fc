"""Which pools the models need. This tells the scaler, which decides their workers."""

import itertools
import logging
import time
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace

from dispatch.cluster import feasibility
from dispatch.cluster.placement import Needs, Placement
from dispatch.cluster.scaler import Handover, ScaleDown, Scaler, ScaleUp
from dispatch.cluster.sizing import Size, shared_size
from dispatch.messages import PoolId, Stage, WorkerId
from dispatch.scheduling.loads import Load
from engine.config import Config
from engine.errors import invalid
from engine.runtime import fitting
from engine.runtime.advice import advise
from engine.runtime.batch_sizes import KeptBatchSizes
from engine.runtime.deployment import Deployment
from engine.runtime.worker_handle import WorkerHandle

log = logging.getLogger(__name__)


@dataclass
class Pool:
    """The workers of one stage, for one model or for several that have its weights in common."""

    id: PoolId
    key: Hashable
    """What its models have in common."""
    models: list[Deployment] = field(default_factory=list)
    workers: dict[int, WorkerHandle] = field(default_factory=dict)
    resized: Size | None = None
    settled: bool = False
    """It has had a worker. If it then loses its GPUs, it does not move to a CPU."""

    @property
    def staying(self) -> list[WorkerHandle]:
        return [worker for worker in self.workers.values() if not worker.why_removed]


class Pools(dict[PoolId, Pool]):
    """Owns the table of models and pools, on the engine's event loop. It starts no worker.

    A pool that has lost its models stays until its last worker has gone.
    """

    def __init__(self, config: Config) -> None:
        self.models: dict[str, Deployment] = {}
        """They are by id, as two have one name while the one replaces the other."""
        self.placement = Placement({}, config.memory_budget and config.memory_budget * 1e9)
        self.scaler = Scaler(self.placement, config.rules)
        self.on_cluster = bool(config.ray_address)
        self.batch_sizes = KeptBatchSizes(config.state_dir)
        self._serial = itertools.count()

    @property
    def workers(self) -> list[WorkerHandle]:
        workers = (worker for pool in self.values() for worker in pool.workers.values())
        return sorted(workers, key=lambda w: (list(Stage).index(w.id.stage), w.id.index))

    @property
    def names(self) -> set[str]:
        return {model.name for model in self.models.values()}

    @property
    def loading(self) -> list[Deployment]:
        return [model for model in self.models.values() if not model.opened.done()]

    def worker(self, name: WorkerId) -> WorkerHandle:
        return self[name.pool].workers[name.index]

    def of(self, model: Deployment) -> list[Pool]:
        return [self[name] for name in model.route.values()]

    def size_of(self, pool: Pool) -> Size:
        stage, configs = pool.id.stage, [model.config for model in pool.models]
        asked = [c.pool_sizes[stage] for c in configs if f"{stage}s" in c.model_fields_set]
        return pool.resized or shared_size(asked, only_model=len(self.names) == 1)

    def add(self, model: Deployment) -> None:
        keys: dict[Hashable, Pool] = {pool.key: pool for pool in self.values() if pool.models}
        for stage in model.stages:
            key, name = model.pool_key(stage), PoolId(stage, str(next(self._serial)))
            pool = keys.get(key) or self.setdefault(name, Pool(name, key))
            pool.models.append(model)
            model.route[stage] = pool.id
        self.models[model.id] = model

    def remove(self, model: Deployment) -> list[ScaleDown]:
        del self.models[model.id]
        leaving = []
        for pool in self.of(model):
            pool.models.remove(model)
            if not pool.models:
                leaving += self.scaler.remove(pool.id)
                self._forget_if_unused(pool)
        return leaving

    def remove_worker(self, name: WorkerId) -> None:
        del self[name.pool].workers[name.index]
        self.scaler.note_gone(name)
        self._forget_if_unused(self[name.pool])

    def weigh(self) -> None:
        """Bring every pool's size and needs up to date."""
        pools = (pool for pool in self.values() if pool.models)
        # The others' weights follow the denoisers' dtype, and so their kind of device.
        for pool in sorted(pools, key=lambda pool: pool.id.stage is not Stage.DENOISER):
            self.scaler.resize(pool.id, self.size_of(pool))
            self.placement.set_needs(pool.id, self._needs(pool))
        self.scaler.handovers = [*filter(None, map(self._handover, self.models.values()))]

    def needs_rest(self, model: Deployment) -> bool:
        """Say whether it can start only if the model that it replaces gives up a whole pool."""
        handover = self._handover(model) if model.id in self.models else None
        return bool(handover and self.scaler.needs_rest(handover))

    def decide(self, loads: Mapping[PoolId, Load]) -> list[ScaleUp | ScaleDown]:
        self.weigh()
        routes = [list(model.route.values()) for model in self.loading]
        # A model that waits for a node of its own kind is not to hold up the others.
        routes.sort(key=lambda route: bool(feasibility.stranded(self.scaler, route)))
        return self.scaler.decide(loads, time.monotonic(), routes)

    def why_never_serves(self, model: Deployment) -> str | None:
        route, advice = model.route.values(), lambda: advise(model, self.placement)
        return feasibility.why_never_serves(self.scaler, route, self.on_cluster, advice)

    def refitted(self, model: Deployment) -> Deployment | None:
        """Give another form of a model that never serves, if it is too large even by itself."""
        if model.config.offload == "none" or fitting.fits(model, self.placement):
            return None
        return fitting.fit(model, self.placement, self.on_cluster)

    def adjust_limits(self) -> None:
        for model in (model for model in self.models.values() if model.offloaded):
            fitting.adjust_limits(model, self.placement, self.on_cluster)

    def resize(self, model: Deployment, sizes: Mapping[Stage, Size]) -> None:
        """Change all of these pools, or raise `JobError` and change none."""
        for stage in (stage for stage in sizes if stage not in model.route):
            raise invalid(f"{stage}s", "this stage runs on the denoisers, and has no pool")
        wanted, route = {model.route[s]: size for s, size in sizes.items()}, model.route.values()
        misfit = feasibility.why_not_resize(self.scaler, route, wanted, time.monotonic())
        # In a cluster, a worker for which there is no room can wait for another node.
        if misfit and not self.on_cluster:
            raise invalid(f"{misfit[0].stage}s", misfit[1])
        for name, size in wanted.items():
            log.info("the %ss go from %s to %s", name.stage, self.size_of(self[name]), size)
            self[name].resized = size

    def _handover(self, model: Deployment) -> Handover | None:
        if not ((old := model.replaces) and old.id in self.models):
            return None
        own = [pool.id for pool in self.of(old) if pool.models == [old]]
        return Handover(own, list(model.route.values()), old.at_rest)

    def _needs(self, pool: Pool) -> Needs:
        stage, first, known = pool.id.stage, pool.models[0], self.placement.needs
        bare = first.bare_needs(stage, self.placement)
        gpu = known[pool.id].gpu if pool.settled else bare.gpu
        weights: dict[Hashable, float] = {}
        for model in pool.models:
            denoisers = known.get(model.route[Stage.DENOISER], Needs(gpu))
            weights |= model.weight_bytes(stage, "bfloat16" if denoisers.gpu else "float32")
        streaming = stage in first.offloaded
        working = max(model.working_bytes(stage, streaming) for model in pool.models) if gpu else 0
        weight = first.offloaded.get(stage, sum(weights.values()))
        return replace(bare, gpu=gpu, weight_bytes=weight, working_bytes=working)

    def _forget_if_unused(self, pool: Pool) -> None:
        if not pool.models and not pool.workers:
            del self[pool.id]
            self.placement.forget_pool(pool.id)
