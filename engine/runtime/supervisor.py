"""Starting and ending workers as the scaler decides, and replacing those that are lost."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Iterable

from dispatch import messages as m
from dispatch.cluster.feasibility import cannot_start
from dispatch.cluster.placement import DeviceId, placement_order
from dispatch.cluster.scaler import SCALE_SECONDS, ScaleDown, ScaleUp
from dispatch.scheduling.scheduler import Scheduler
from engine.config import Config
from engine.errors import ExecutorLost, StartError
from engine.executors.executor import Executor
from engine.runtime.deployment import Deployment
from engine.runtime.fitting import Refit
from engine.runtime.pools import Pool, Pools
from engine.runtime.standby import Standby
from engine.runtime.startup import Startup
from engine.runtime.worker_handle import WorkerHandle, WorkerState
from engine.tasks import Changes, Tasks

log = logging.getLogger(__name__)


class Supervisor:
    """Owns every worker's life: it alone changes a `WorkerState`. It runs on the engine's loop.

    It only reads the scheduler. What the scheduler must hear goes into `events`, for the
    coordinator to pass on. So a running worker ends in one way: the scheduler has it retired.
    """

    def __init__(
        self,
        config: Config,
        executor: Executor,
        scheduler: Scheduler,
        on_crash: Callable[[BaseException], None],
    ) -> None:
        self.pools = pools = Pools(config)
        self.standby = Standby(executor, config.standby_processes)
        self.events: asyncio.Queue[tuple[WorkerHandle, m.WorkerEvent]] = asyncio.Queue()
        self._placement, self._scaler = pools.placement, pools.scaler
        self._executor, self._scheduler, self._on_crash = executor, scheduler, on_crash
        self._changes, self._tasks = Changes(), Tasks(self.fail)
        self._startup = Startup(pools, self._changes, config.start_timeout)
        self._wanted: list[dict[str, float]] = []
        """The resources that a cluster was last asked for."""
        self._has_served = self._stopped = False

    async def start(self) -> None:
        self._placement.set_nodes(await self._executor.nodes())
        self._tasks.spawn(self._keep_surveying())

    def stop(self) -> None:
        self._stopped = True
        for tasks in (self._tasks, *(worker.tasks for worker in self.pools.workers)):
            tasks.cancel()
        for model in self.pools.models.values():
            model.refuse(StartError("the server is stopping"))

    async def close(self) -> None:
        self.stop()
        clients = [w.client for w in self.pools.workers if w.state >= WorkerState.STARTING]
        with contextlib.suppress(ExecutorLost):
            await self._executor.end([*clients, *await self.standby.take_all()])
            await self._executor.reserve([], [])

    def fail(self, error: BaseException) -> None:
        """Before any model has served, an error only makes the start fail."""
        for model in self.pools.models.values():
            model.refuse(error)
        if self._has_served:
            self._on_crash(error)
        else:
            self.stop()

    def add(self, model: Deployment) -> None:
        if self._stopped:
            raise StartError("the server is stopping")
        self.pools.add(model)

    async def open(self, model: Deployment) -> None:
        """Return once the model is probed, and every worker of it that has a device is ready."""

        def is_up(pool: Pool) -> bool:
            placed = [w.ready for w in pool.staying if w.id in self._placement.devices]
            return any(placed) and all(placed)

        async def probe() -> None:
            await self._startup.probe(model)
            await self._changes.until(lambda: all(map(is_up, self.pools.of(model))))
            if not model.opened.done():
                model.opened.set_result(None)

        probing = Tasks(self.fail)
        probing.spawn(probe())
        self.scale()
        try:
            await model.opened
        finally:
            probing.cancel()
        self._has_served = True
        self.scale()

    async def until_in_the_way(self, old: Deployment) -> None:
        """Return once the model's replacement needs the devices of its last workers."""
        pools = self.pools
        await self._changes.until(
            lambda: any(new.replaces is old and pools.needs_rest(new) for new in pools.loading)
        )

    def remove(self, model: Deployment) -> None:
        pools = self.pools.of(model)
        self._carry_out(self.pools.remove(model))
        for worker in (w for pool in pools for w in pool.staying if w.state >= WorkerState.LOADING):
            worker.forget(model)
        self._changes.announce()

    def scale(self) -> None:
        if not self._stopped:
            self._carry_out(self.pools.decide(self._scheduler.loads()))
            self._explain_waiting()
            self._changes.announce()

    def retire(self, loss: m.WorkerLost, delay: float) -> None:
        """End the worker, and start another after `delay` unless the scaler has removed it."""
        worker, device = self.pools.worker(loss.worker), self._placement.devices.get(loss.worker)
        story, drained, now = str(loss), loss.cause is m.Cause.DRAINED, time.monotonic()
        if device and not drained:
            self._placement.note_loss(loss, {w.id for w in self.pools.workers if w.ready}, now)
            story += f" (on {self._address(device)})" if self.pools.on_cluster else ""
        story += f": {worker.why_removed}" if drained and worker.why_removed else ""
        log.log(logging.INFO if drained else logging.ERROR, "%s", story)
        if worker.why_removed:
            return self._remove(worker)
        starts, pool = worker.restarts + 1, self.pools[worker.id.pool]
        if not (drained or worker.ready) and cannot_start(self._placement, loss, starts):
            blamed = worker.startup.probing or worker.startup.first_model or pool.models[0]
            blamed.refuse(StartError(story))
        # It keeps its device meanwhile, so that no other worker takes its GPU.
        self._scaler.note_lost(worker.id, now)
        self._end(worker)
        self._launch(worker.id, delay, story, starts)

    def _carry_out(self, decisions: Iterable[ScaleUp | ScaleDown]) -> None:
        for decision in decisions:
            if isinstance(decision, ScaleUp):
                self._launch(decision.worker)
                continue
            worker = self.pools.worker(decision.worker)
            worker.why_removed = decision.reason
            if worker.state < WorkerState.STARTING:
                self._remove(worker)
                continue
            if not worker.ready:
                worker.tasks.cancel()
            worker.report(m.Drain(worker.id))

    def _launch(
        self, name: m.WorkerId, delay: float = 0, error: str | None = None, restarts: int = 0
    ) -> None:
        worker = WorkerHandle(name, Tasks(self.fail), self.events, error, restarts)
        self.pools[name.pool].workers[name.index] = worker
        worker.spawn(self._bring_up, delay)

    async def _bring_up(self, worker: WorkerHandle, delay: float) -> None:
        if worker.restarts:
            await asyncio.sleep(delay)
            self._scaler.place_again(worker.id, time.monotonic())
            self.scale()
        device = await self._changes.until(lambda: self._placement.devices.get(worker.id))
        worker.error = None if worker.state is WorkerState.WAITING else worker.error
        log.info("starting %s on %s", worker.id, self._describe(worker, device))
        self.pools[worker.id.pool].settled = True
        await self.standby.clear_way(device)
        await self._reserve()
        worker.client, worker.state = await self.standby.take(device), WorkerState.STARTING
        worker.report(m.WorkerStarted(worker.id))
        await self._startup.identify(worker, device)
        if not await self._has_room(worker, device):
            return worker.report(
                m.WorkerLost(worker.id, m.Cause.DRAINED, "its device is too small")
            )
        worker.state = WorkerState.LOADING
        self._changes.announce()
        ready = await self._startup.load(worker)
        worker.state, worker.error = WorkerState.READY, None
        self._placement.note_ready(worker.id, device)
        self._scaler.note_ready(worker.id, worker.startup.seconds, time.monotonic())
        log.info("%s is ready", worker.id)
        worker.report(ready)
        self._changes.announce()

    async def _has_room(self, worker: WorkerHandle, device: DeviceId) -> bool:
        """Workers were placed before their devices' memory was known, so some may have to move."""
        placement = self._placement
        await self._changes.until(lambda: not placement.is_being_vacated(device))
        if placement.is_overfull(device):
            empty = (w.id for w in self.pools.workers if w.state < WorkerState.LOADING)
            here = set(placement.on_node(device.node)) - placement.leaving
            for name in sorted(
                (w for w in empty if w in here), key=lambda w: placement_order(w.pool)
            ):
                self._scaler.unplace(name)
            self.scale()
        return placement.devices.get(worker.id) == device

    def _explain_waiting(self) -> None:
        """Also refit or refuse each new model that would wait for ever."""
        for worker in map(self.pools.worker, self._scaler.unplaced):
            if worker.state < WorkerState.STARTING and not self._placement.awaits_measuring(
                worker.id
            ):
                worker.error = self._placement.explain_no_device(worker.id)
                if worker.state is WorkerState.NEW:
                    log.warning("%s is waiting: %s", worker.id, worker.error)
                worker.state = WorkerState.WAITING
        if all(self.pools.worker(name).device for name in self._placement.devices):
            for model in (model for model in self.pools.loading if not model.sizing.locked()):
                if reason := self.pools.why_never_serves(model):
                    fitted = self.pools.refitted(model)
                    model.refuse(Refit(fitted) if fitted else StartError(reason))

    def _remove(self, worker: WorkerHandle) -> None:
        pool, device = self.pools[worker.id.pool], self._placement.devices.get(worker.id)
        self.pools.remove_worker(worker.id)
        if device and worker.ready and pool.models and self.pools.size_of(pool).elastic:
            checkpoints = [model.checkpoint for model in self.pools.models.values()]
            self._tasks.spawn(self.standby.add(device, checkpoints))
        self._end(worker)

    def _end(self, worker: WorkerHandle) -> None:
        async def end() -> None:
            await self._executor.end(clients)
            await self._reserve()

        clients = [worker.client] if worker.state >= WorkerState.STARTING else []
        worker.state = WorkerState.ENDED
        worker.tasks.cancel()
        self._tasks.spawn(end())
        self._changes.announce()

    async def _reserve(self) -> None:
        # If a GPU that another program fills were given back, Ray would offer it again at once.
        held = {*self._placement.devices.values(), *self.standby.devices, *self._placement.foreign}
        await self._executor.reserve(held, self._wanted)

    async def _keep_surveying(self) -> None:
        """Ray tells nobody when a node joins, so it has to be asked."""
        placement = self._placement
        while True:
            await asyncio.sleep(SCALE_SECONDS)
            nodes = await self._executor.nodes()
            for name in placement.outside(nodes):
                self.pools.worker(name).report(
                    m.WorkerLost(name, m.Cause.DIED, "its node has gone")
                )
            await self.events.join()  # They are retired while their nodes are still known.
            changed, now = nodes != placement.nodes, time.monotonic()
            placement.set_nodes(nodes)
            for name in placement.outside(nodes):
                self._scaler.unplace(name)
            if placement.forget_foreign(now):
                await self._reserve()
            self.scale()
            # After a change, the workers that wait for a device have the first choice.
            if not changed and not self.pools.loading:
                self._carry_out(self._scaler.move_one(now))
            if self.pools.on_cluster:
                self._wanted = placement.demand(self._scaler.unplaced)
                await self._reserve()

    def _address(self, device: DeviceId) -> str:
        return self._placement.nodes[device.node].address

    def _describe(self, worker: WorkerHandle, device: DeviceId) -> str:
        sharers = ", ".join(map(str, self._placement.workers_on(device)))
        where = "the CPU" if device.gpu is None else f"a GPU for {sharers}"
        where = f"{device.span} GPUs" if device.span > 1 else where
        where += f" of {self._address(device)}" if self.pools.on_cluster else ""
        names = ", ".join(model.name for model in self.pools[worker.id.pool].models)
        return f"{where}, for {names}" if len(self.pools.names) > 1 else where
