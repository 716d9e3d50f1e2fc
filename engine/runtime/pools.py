"""Which pools the models need, and how large. The scaler decides; this tells it what there is."""

import copy
import itertools
import logging
import time
from collections.abc import Callable, Hashable, Mapping

from dispatch.cluster.placement import Placement
from dispatch.cluster.scaler import ScaleDown, Scaler, ScaleUp
from dispatch.cluster.sizing import Size
from dispatch.messages import PoolId, Stage, WorkerId
from dispatch.scheduling.loads import Load
from engine.config import Config
from engine.errors import StartError, invalid
from engine.runtime.advice import advise
from engine.runtime.deployment import Deployment
from engine.runtime.worker_handle import Pool, WorkerHandle

log = logging.getLogger(__name__)


class Pools(dict[PoolId, Pool]):
    """A pool that has lost its models stays until its last worker has gone."""

    def __init__(self, config: Config) -> None:
        self.models: dict[str, Deployment] = {}
        self.placement = Placement({}, config.memory_budget and config.memory_budget * 1e9)
        self.scaler = Scaler(self.placement, config.rules)
        self._on_cluster = bool(config.ray_address)
        self._serial = itertools.count()

    @property
    def members(self) -> list[WorkerHandle]:
        members = (member for pool in self.values() for member in pool.members.values())
        return sorted(members, key=lambda w: (list(Stage).index(w.id.stage), w.id.index))

    @property
    def loading(self) -> list[Deployment]:
        return [model for model in self.models.values() if not model.opened.done()]

    def member(self, worker: WorkerId) -> WorkerHandle:
        return self[worker.pool].members[worker.index]

    def of(self, model: Deployment) -> list[Pool]:
        return [self[name] for name in model.route.values()]

    def size_of(self, pool: Pool) -> Size:
        return pool.size(alone=len(self.models) == 1)

    def can_serve(self, model: Deployment, is_open: Callable[[WorkerId], bool]) -> bool:
        """A pool that sleeps or is waking counts, unless its workers fail to start."""
        return all(
            any(is_open(member.id) for member in pool.members.values())
            or not (self.size_of(pool).least or any(member.restarts for member in pool.staying))
            for pool in self.of(model)
        )

    def add(self, model: Deployment) -> None:
        keys: dict[Hashable, Pool] = {pool.key: pool for pool in self.values() if pool.models}
        for stage in model.stages:
            key, name = model.pool_key(stage), PoolId(stage, str(next(self._serial)))
            pool = keys.get(key) or self.setdefault(name, Pool(name, key))
            pool.models.append(model)
            model.route[stage] = pool.id
        self.models[model.name] = model

    def remove(self, model: Deployment) -> list[ScaleDown]:
        del self.models[model.name]
        leaving = []
        for pool in self.of(model):
            pool.models.remove(model)
            if pool.models:
                for member in (member for member in pool.staying if member.cleared):
                    member.forget(model)
            else:
                leaving += self.scaler.remove(pool.id)
                self._forget_if_unused(pool)
        return leaving

    def strike_off(self, worker: WorkerId) -> None:
        del self[worker.pool].members[worker.index]
        self.scaler.note_gone(worker)
        self._forget_if_unused(self[worker.pool])

    def weigh(self) -> None:
        """Bring every pool's size and needs up to date."""
        pools = (pool for pool in self.values() if pool.models)
        # The others' weights follow the denoisers' dtype, and so their kind of device.
        for pool in sorted(pools, key=lambda pool: pool.id.stage is not Stage.DENOISER):
            self.scaler.resize(pool.id, self.size_of(pool))
            self.placement.needs[pool.id] = pool.needs(self.placement)

    def decide(self, loads: Mapping[PoolId, Load]) -> list[ScaleUp | ScaleDown]:
        self.weigh()
        # One that waits for a node of its own kind is not to hold up the others.
        loading = sorted(self.loading, key=lambda model: bool(self._hopeless(model)))
        routes = [list(model.route.values()) for model in loading]
        return self.scaler.decide(loads, time.monotonic(), routes)

    def explain_waiting(self) -> None:
        """Also refuse each new model that would wait for ever."""
        for worker in self.scaler.unplaced:
            member, reason = self.member(worker), self.placement.explain_no_device(worker)
            if self.placement.awaits_measuring(worker):
                continue
            if not member.waiting:
                log.warning("%s is waiting: %s", worker, reason)
            member.error, member.waiting = reason, True
        for model in self.loading:
            for worker in self._hopeless(model):
                if never := self._why_never(worker, model):
                    model.refuse(StartError(never))

    def resize(self, model: Deployment, sizes: Mapping[Stage, Size]) -> None:
        """Change all of these pools, or raise and change none."""
        trial = copy.deepcopy(self.placement)
        for worker in self.scaler.movable(model.route.values()):
            trial.vacate(worker)
        for stage, size in sizes.items():
            if not (name := model.route.get(stage)):
                raise invalid(f"{stage}s", "this stage runs on the denoisers, and has no pool")
            more = size.least - sum(worker.pool == name for worker in trial.devices)
            # In a cluster, a worker for which there is no room can wait for another node.
            for worker in [] if self._on_cluster else self.scaler.unused_ids(name, more):
                if not trial.take(worker, time.monotonic()):
                    raise invalid(f"{stage}s", trial.explain_no_device(worker))
        for stage, size in sizes.items():
            pool = self[model.route[stage]]
            log.info("the %ss go from %s to %s", stage, self.size_of(pool), size)
            pool.resized = size

    def _hopeless(self, model: Deployment) -> list[WorkerId]:
        """Its workers that would have no seat even if every other model gave way."""
        route = model.route.values()
        waiting = [worker for worker in self.scaler.unplaced if worker.pool in route]
        movable = self.scaler.movable(route) if waiting else []
        return [w for w in waiting if not self.placement.has_vacancy(w.pool, movable)]

    def _why_never(self, worker: WorkerId, model: Deployment) -> str | None:
        devices = self.placement.devices
        enough = 1 if self._on_cluster else max(self.size_of(self[worker.pool]).least, 1)
        if sum(other.pool == worker.pool for other in devices) >= enough:
            return None
        if not all(self.member(other).identity for other in devices):
            return None  # Some device's memory may not be known yet.
        movable = self.scaler.movable(model.route.values())
        misfit = self.placement.explain_misfit(worker, movable)
        if misfit and self.placement.needs[worker.pool].gpu:
            misfit = self.placement.explain_misfit(worker, movable, advise(model, self.placement))
        # A cluster may yet get a node, but is unlikely to get one with more memory.
        return misfit or (None if self._on_cluster else self.placement.explain_no_device(worker))

    def _forget_if_unused(self, pool: Pool) -> None:
        if not pool.models and not pool.members:
            del self[pool.id]
            self.placement.needs.pop(pool.id, None)
