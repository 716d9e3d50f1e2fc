"""The workers' processes: started and ended as the scaler decides, and replaced when lost."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Iterable, Mapping

from dispatch import messages as m
from dispatch.cluster.placement import DeviceId, placement_order
from dispatch.cluster.scaler import SCALE_SECONDS, ScaleDown, ScaleUp
from dispatch.messages import Cause, PoolId, Stage, WorkerId
from dispatch.scheduling.loads import Load
from engine.config import Config
from engine.errors import ExecutorLost, JobError, StartError
from engine.executors.ray.executor import Nodes
from engine.runtime.deployment import Deployment
from engine.runtime.pools import Pools
from engine.runtime.standby import Standby
from engine.runtime.startup import Startup
from engine.runtime.worker_handle import Pool, WorkerHandle
from engine.tasks import Changes, Tasks
from engine.worker.protocol import Progress

log = logging.getLogger(__name__)

MOST_STARTS = 3


class Supervisor:
    """A process ends in one way only: `tell` hears of it, and the scheduler has it retired."""

    def __init__(
        self,
        config: Config,
        tell: Callable[[m.Event], None],
        loads: Callable[[], Mapping[PoolId, Load]],
        on_progress: Callable[[WorkerHandle, Progress], None],
        on_crash: Callable[[BaseException], None],
        nodes: Nodes,
    ) -> None:
        self.pools = pools = Pools(config)
        self.placement, self._scaler = pools.placement, pools.scaler
        self.standby = Standby(nodes, config.standby_processes)
        self.node_errors: dict[str, str] = {}
        """Why the last worker that tried could not start there."""
        self._on_cluster = bool(config.ray_address)
        self._tell = tell
        self._loads = loads
        self._on_progress = on_progress
        self._on_crash = on_crash
        self._changes = Changes()
        self._onboarding = Startup(pools, self._changes, config.start_timeout, self._reseat)
        self._nodes = nodes
        self._tasks = Tasks(self.fail)
        self._has_served = self._stopped = False

    async def start(self) -> None:
        self.placement.nodes = await self._nodes.survey()
        self._tasks.spawn(self._keep_surveying())

    def stop(self) -> None:
        self._stopped = True
        for tasks in (self._tasks, *(member.tasks for member in self.pools.members)):
            tasks.cancel()
        for model in self.pools.models.values():
            model.refuse(StartError("the server is stopping"))

    async def close(self) -> None:
        self.stop()
        with contextlib.suppress(ExecutorLost):
            await self.standby.close()
            await self._nodes.end([member.actor for member in self.pools.members if member.actor])
            await self._nodes.keep_gpus([])
            if self._on_cluster:
                await self._nodes.demand([])
        self._nodes.close()

    def fail(self, error: BaseException) -> None:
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
        """Return once it is tried, and only workers that wait for a seat are missing."""

        def is_up(pool: Pool) -> bool:
            placed = [w.ready for w in pool.staying if w.id in self.placement.devices]
            return any(placed) and all(placed)

        async def try_out() -> None:
            await self._onboarding.try_out(model)
            await self._changes.until(lambda: all(map(is_up, self.pools.of(model))))
            if not model.opened.done():
                model.opened.set_result(None)

        trial = Tasks(self.fail)
        trial.spawn(try_out())
        self.scale()
        try:
            await model.opened
        finally:
            trial.cancel()
        self._has_served = True
        self.scale()

    def remove(self, model: Deployment) -> None:
        self._carry_out(self.pools.remove(model))
        self._changes.announce()

    def scale(self) -> None:
        if not self._stopped:
            self._carry_out(self.pools.decide(self._loads()))
            self.pools.explain_waiting()
            self._changes.announce()

    def wake(self, model: Deployment) -> None:
        if any(map(self._scaler.asleep, model.route.values())):
            self.scale()

    def drain(self, name: str) -> None:
        member = next((member for member in self.pools.members if str(member.id) == name), None)
        if member is None:
            raise JobError("not_found", "there is no worker with this id; see /status")
        if member.ready:
            self._tell(m.Drain(member.id))

    def _carry_out(self, decisions: Iterable[ScaleUp | ScaleDown]) -> None:
        for decision in decisions:
            if isinstance(decision, ScaleUp):
                self._launch(decision.worker)
                continue
            member = self.pools.member(decision.worker)
            member.dismissed = decision.reason
            if member.actor:
                self._tell(m.Drain(member.id))
            else:
                self._remove(member)

    def retire(self, loss: m.WorkerLost, delay: float) -> None:
        member, device = self.pools.member(loss.worker), self.placement.devices.get(loss.worker)
        story, drained = str(loss), loss.cause is Cause.DRAINED
        if device and not drained:
            self._judge_node(member, device, loss)
            story += f" (on {self._address(device)})" if self._on_cluster else ""
        story += f": {member.dismissed}" if drained and member.dismissed else ""
        log.log(logging.INFO if drained else logging.ERROR, "%s", story)
        if member.dismissed:
            return self._remove(member)
        # One that raised would raise again. One that was killed or frozen may have been unlucky.
        hopeless = loss.cause is Cause.FAILED_TO_START or member.restarts + 1 >= MOST_STARTS
        if hopeless and not (
            drained or member.ready or self.placement.has_untried_device(member.id)
        ):
            blamed = member.trying or member.guest or self.pools[member.id.pool].models[0]
            blamed.refuse(StartError(story))
        # It keeps its seat meanwhile, so that nobody else takes its GPU.
        self._scaler.note_lost(member.id, time.monotonic())
        self._end_process(member)
        self._launch(member.id, delay, error=story, restarts=member.restarts + 1)

    def _launch(
        self, worker: WorkerId, delay: float = 0, error: str | None = None, restarts: int = 0
    ) -> None:
        pool = self.pools[worker.pool]
        stages = pool.models[0].stages[worker.stage]
        member = WorkerHandle(worker, stages, Tasks(self.fail), self._tell, error, restarts)
        pool.members[worker.index] = member
        member.converse(self._live, delay)

    async def _live(self, member: WorkerHandle, delay: float) -> None:
        if member.restarts:
            await asyncio.sleep(delay)
            self._scaler.place_again(member.id, time.monotonic())
            self.scale()
        device = await self._changes.until(lambda: self.placement.devices.get(member.id))
        member.error, member.waiting = None if member.waiting else member.error, False
        log.info("starting %s on %s", member.id, self._describe(member, device))
        self.pools[member.id.pool].settled = True
        await self._nodes.keep_gpus(self._seats_in_use())
        member.actor = await self.standby.take(device)
        self._tell(m.WorkerStarted(member.id))
        if not await self._onboarding.bring_up(member, device):
            return self._tell(m.WorkerLost(member.id, Cause.DRAINED, "its device is too small"))

        member.ready, member.error = True, None
        self.placement.trust(device.node, member.id.pool)
        self.node_errors.pop(device.node, None)
        log.info("%s is ready", member.id)
        self._scaler.note_ready(member.id, member.start_seconds, time.monotonic())
        capabilities = self.pools[member.id.pool].models[0].capabilities
        resumes = member.id.stage is Stage.DENOISER and not capabilities.why_not_resume
        self._tell(m.WorkerReady(member.id, member.slots, member.batch_tokens, resumes))
        self._changes.announce()
        while True:
            async for news in member.actor.progress.remote():
                for progress in await news:
                    self._on_progress(member, progress)

    def _reseat(self, node: str) -> None:
        """They took seats before the memory was known. One whose seat changes starts again."""
        devices = self.placement.devices
        unloaded = (w.id for w in self.pools.members if not (w.cleared or w.dismissed))
        here = [worker for worker in unloaded if worker in devices and devices[worker].node == node]
        for worker in sorted(here, key=lambda worker: placement_order(worker.pool)):
            self._scaler.unplace(worker)
        self.scale()

    def _judge_node(self, member: WorkerHandle, device: DeviceId, loss: m.WorkerLost) -> None:
        now, devices = time.monotonic(), self.placement.devices
        mates = (devices.get(w.id) for w in self.pools.members if w.ready and w is not member)
        if not member.ready:
            self.node_errors[device.node] = str(loss)
            self.placement.back_off(device.node, member.id.pool, now)
        elif loss.cause is Cause.SILENT and all(at and at.node != device.node for at in mates):
            # Ray takes up to a minute to give up on a node, and would start nothing there.
            for pool in self.pools:
                self.placement.back_off(device.node, pool, now)

    def _remove(self, member: WorkerHandle) -> None:
        pool, device = self.pools[member.id.pool], self.placement.devices.get(member.id)
        self.pools.strike_off(member.id)
        if device and member.ready and pool.models and self.pools.size_of(pool).elastic:
            checkpoints = [model.checkpoint for model in self.pools.models.values()]
            self._tasks.spawn(self.standby.add(device, checkpoints))
        self._end_process(member)

    def _end_process(self, member: WorkerHandle) -> None:
        async def end() -> None:
            await self._nodes.end([member.actor] if member.actor else [])
            await self._nodes.keep_gpus(self._seats_in_use())

        member.tasks.cancel()
        self._tasks.spawn(end())
        self._changes.announce()

    def _seats_in_use(self) -> set[DeviceId]:
        # If a GPU that another program fills were given back, Ray would offer it again at once.
        return {*self.placement.devices.values(), *self.standby.devices, *self.placement.foreign}

    async def _keep_surveying(self) -> None:
        """Ray tells nobody when a node joins, so it has to be asked."""
        while True:
            await asyncio.sleep(SCALE_SECONDS)
            nodes, now = await self._nodes.survey(), time.monotonic()
            gone = [w for w, device in self.placement.devices.items() if device.node not in nodes]
            for worker in gone:
                self._tell(m.WorkerLost(worker, Cause.DIED, "its node has gone"))
            changed, self.placement.nodes = nodes != self.placement.nodes, nodes
            for worker in (worker for worker in gone if worker in self.placement.devices):
                self._scaler.unplace(worker)
            self.node_errors = {n: error for n, error in self.node_errors.items() if n in nodes}
            if self.placement.forget_foreign(now):
                await self._nodes.keep_gpus(self._seats_in_use())
            self.scale()
            # Not at a change, when the workers that wait for a seat have the first choice.
            if not changed and not self.pools.loading:
                self._carry_out(self._scaler.move_one(now))
            if self._on_cluster:
                await self._nodes.demand(self.placement.demand(self._scaler.unplaced))

    def _address(self, device: DeviceId) -> str:
        return self.placement.nodes[device.node].address

    def _describe(self, member: WorkerHandle, device: DeviceId) -> str:
        sharers = ", ".join(map(str, self.placement.workers_on(device)))
        where = "the CPU" if device.gpu is None else f"a GPU for {sharers}"
        where += f" of {self._address(device)}" if self._on_cluster else ""
        names = ", ".join(model.name for model in self.pools[member.id.pool].models)
        return f"{where}, for {names}" if len(self.pools.models) > 1 else where
