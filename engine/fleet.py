"""The workers' processes: started and ended as the scaler decides, and replaced when lost."""

import asyncio
import contextlib
import copy
import itertools
import logging
import time
from collections.abc import Callable, Hashable, Iterable, Mapping

from dispatch import messages as m
from dispatch.loads import Load
from dispatch.messages import Cause, PoolId, Stage, WorkerId
from dispatch.placement import Seat, Seating
from dispatch.scaler import SCALE_SECONDS, Dismiss, Hire, Scaler
from dispatch.sizing import Size
from engine.config import Config
from engine.deployment import Deployment
from engine.errors import JobError, RayLost, StartError, invalid
from engine.nodes import Nodes
from engine.onboarding import Onboarding
from engine.pool import Member, Pool
from engine.protocol import Progress
from engine.standby import Standby
from engine.tasks import Changes, Tasks

log = logging.getLogger(__name__)


class Fleet:
    """A process ends in one way only: `tell` hears of it, and the scheduler has it retired."""

    def __init__(
        self,
        config: Config,
        tell: Callable[[m.Event], None],
        loads: Callable[[], Mapping[PoolId, Load]],
        on_progress: Callable[[Member, Progress], None],
        on_crash: Callable[[BaseException], None],
        nodes: Nodes,
    ) -> None:
        self.models: dict[str, Deployment] = {}
        self.pools: dict[PoolId, Pool] = {}
        """One that has lost its models stays until its last worker has gone."""
        self.seating = Seating({}, config.memory_budget and config.memory_budget * 1e9)
        self.scaler = Scaler(self.seating, config.rules)
        self.standby = Standby(nodes, config.standby_processes)
        self.node_errors: dict[str, str] = {}
        """Why the last worker that tried could not start there."""
        self._on_cluster = bool(config.ray_address)
        self._tell = tell
        self._loads = loads
        self._on_progress = on_progress
        self._on_crash = on_crash
        self._changes = Changes()
        self._onboarding = Onboarding(self.pools, self.seating, self._changes, config.start_timeout)
        self._nodes = nodes
        self._tasks = Tasks(self.fail)
        self._serial = itertools.count()
        self._has_served = self._stopped = False

    @property
    def members(self) -> list[Member]:
        members = (member for pool in self.pools.values() for member in pool.members.values())
        return sorted(members, key=lambda w: (list(Stage).index(w.id.stage), w.id.index))

    def member(self, worker: WorkerId) -> Member:
        return self.pools[worker.pool].members[worker.index]

    async def start(self) -> None:
        self.seating.nodes = await self._nodes.survey()
        self._tasks.spawn(self._keep_surveying())

    def stop(self) -> None:
        self._stopped = True
        for tasks in (self._tasks, *(member.tasks for member in self.members)):
            tasks.cancel()
        for model in self.models.values():
            model.refuse(StartError("the server is stopping"))

    async def close(self) -> None:
        self.stop()
        with contextlib.suppress(RayLost):
            await self.standby.close()
            await self._nodes.end([member.actor for member in self.members if member.actor])
            await self._nodes.keep_gpus([])
            if self._on_cluster:
                await self._nodes.demand([])
        self._nodes.close()

    def fail(self, error: BaseException) -> None:
        for model in self.models.values():
            model.refuse(error)
        if self._has_served:
            self._on_crash(error)
        else:
            self.stop()

    # Models

    def add(self, model: Deployment) -> None:
        if self._stopped:
            raise StartError("the server is stopping")
        keys: dict[Hashable, Pool] = {pool.key: pool for pool in self.pools.values() if pool.models}
        for stage in model.stages:
            key, name = model.pool_key(stage), PoolId(stage, str(next(self._serial)))
            pool = keys.get(key) or self.pools.setdefault(name, Pool(name, key))
            pool.models.append(model)
            model.route[stage] = pool.id
        self.models[model.name] = model

    async def open(self, model: Deployment) -> None:
        """Return once it is tried, and only workers that wait for a seat are missing."""
        pools = [self.pools[name] for name in model.route.values()]

        def is_up(pool: Pool) -> bool:
            seated = [w.ready for w in pool.staying if w.id in self.seating.seats]
            return any(seated) and all(seated)

        async def try_out() -> None:
            await self._onboarding.try_out(model)
            await self._changes.until(lambda: all(map(is_up, pools)))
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
        del self.models[model.name]
        for pool in (self.pools[name] for name in model.route.values()):
            pool.models.remove(model)
            if pool.models:
                for member in (member for member in pool.staying if member.cleared):
                    member.forget(model)
            else:
                self._carry_out(self.scaler.remove(pool.id))
                self._forget_if_unused(pool)
        self._changes.announce()

    def size_of(self, pool: Pool) -> Size:
        return pool.size(alone=len(self.models) == 1)

    def can_serve(self, model: Deployment, is_open: Callable[[WorkerId], bool]) -> bool:
        """A pool that sleeps or is waking counts, unless its workers fail to start."""
        return all(
            any(is_open(member.id) for member in pool.members.values())
            or not (self.size_of(pool).least or any(member.restarts for member in pool.staying))
            for pool in (self.pools[name] for name in model.route.values())
        )

    # Sizes

    def scale(self) -> None:
        if self._stopped:
            return
        pools = [pool for pool in self.pools.values() if pool.models]
        for pool in sorted(pools, key=lambda pool: pool.id.stage is not Stage.DENOISER):
            self.scaler.resize(pool.id, self.size_of(pool))
            self.seating.needs[pool.id] = pool.needs(self.seating)
        loading = [model for model in self.models.values() if not model.opened.done()]
        # One that waits for a node of its own kind is not to hold up the others.
        routes = [list(model.route.values()) for model in loading if not self._hopeless(model)]
        routes += [list(model.route.values()) for model in loading if self._hopeless(model)]
        self._carry_out(self.scaler.decide(self._loads(), time.monotonic(), routes))
        for worker in self.scaler.unseated:
            member, reason = self.member(worker), self.seating.explain_no_seat(worker)
            if member.error != reason:
                log.warning("%s is waiting: %s", worker, reason)
                member.error = reason
        for model in loading:
            self._refuse_if_hopeless(model)
        self._changes.announce()

    def wake(self, model: Deployment) -> None:
        if any(map(self.scaler.asleep, model.route.values())):
            self.scale()

    def resize(self, model: Deployment, sizes: Mapping[Stage, Size]) -> None:
        """Change all of these pools, or raise and change none."""
        trial = copy.deepcopy(self.seating)
        for stage, size in sizes.items():
            if stage not in model.route:
                raise invalid(f"{stage}s", "this stage runs on the denoisers, and has no pool")
            pool = self.pools[model.route[stage]]
            for worker in self.scaler.movable(model.route.values()):
                trial.vacate(worker)
            more = size.least - sum(worker.pool == pool.id for worker in trial.seats)
            # In a cluster, a worker for which there is no room can wait for another node.
            for worker in [] if self._on_cluster else self.scaler.unused_ids(pool.id, more):
                if not trial.take(worker, time.monotonic()):
                    raise invalid(f"{stage}s", trial.explain_no_seat(worker))
        for stage, size in sizes.items():
            pool = self.pools[model.route[stage]]
            log.info("the %ss go from %s to %s", stage, self.size_of(pool), size)
            pool.resized = size
        self.scale()

    def drain(self, name: str) -> None:
        member = next((member for member in self.members if str(member.id) == name), None)
        if member is None:
            raise JobError("not_found", "there is no worker with this id; see /status")
        if member.ready:
            self._tell(m.Drain(member.id))

    def _hopeless(self, model: Deployment) -> list[WorkerId]:
        """Its workers that would have no seat even if every other model gave way."""
        route = model.route.values()
        waiting = [worker for worker in self.scaler.unseated if worker.pool in route]
        movable = self.scaler.movable(route) if waiting else []
        return [w for w in waiting if not self.seating.has_vacancy(w.pool, movable)]

    def _refuse_if_hopeless(self, model: Deployment) -> None:
        for worker in self._hopeless(model):
            misfit = self.seating.explain_misfit(worker, self.scaler.movable(model.route.values()))
            seated = sum(other.pool == worker.pool for other in self.seating.seats)
            # A cluster may yet get a node, but is unlikely to get one with more memory.
            enough = 1 if self._on_cluster else max(self.size_of(self.pools[worker.pool]).least, 1)
            known = all(w.identity for w in self.members if w.id in self.seating.seats)
            if seated < enough and (misfit or not self._on_cluster) and known:
                model.refuse(StartError(misfit or self.seating.explain_no_seat(worker)))

    def _carry_out(self, decisions: Iterable[Hire | Dismiss]) -> None:
        for decision in decisions:
            if isinstance(decision, Hire):
                self._launch(decision.worker)
                continue
            member = self.member(decision.worker)
            member.dismissed = decision.reason
            if member.actor:
                self._tell(m.Drain(member.id))
            else:
                self._remove(member)

    # Processes

    def retire(self, loss: m.WorkerLost, delay: float) -> None:
        member, seat = self.member(loss.worker), self.seating.seats.get(loss.worker)
        story, drained = str(loss), loss.cause is Cause.DRAINED
        if seat and not drained:
            self._judge_node(member, seat, loss)
            story += f" (on {self._address(seat)})" if self._on_cluster else ""
        story += f": {member.dismissed}" if drained and member.dismissed else ""
        log.log(logging.INFO if drained else logging.ERROR, "%s", story)
        if member.dismissed:
            return self._remove(member)
        if not (drained or member.ready or self.seating.has_untried_seat(member.id)):
            (member.trying or member.guest or self.pools[member.id.pool].models[0]).refuse(
                StartError(story)
            )
        # It keeps its seat meanwhile, so that nobody else takes its GPU.
        self.scaler.note_lost(member.id, time.monotonic())
        self._end_process(member)
        self._launch(member.id, delay, error=story, restarts=member.restarts + 1)

    def _launch(
        self, worker: WorkerId, delay: float = 0, error: str | None = None, restarts: int = 0
    ) -> None:
        pool = self.pools[worker.pool]
        stages = pool.models[0].stages[worker.stage]
        member = Member(worker, stages, Tasks(self.fail), self._tell, error, restarts)
        pool.members[worker.index] = member
        member.converse(self._live, delay)

    async def _live(self, member: Member, delay: float) -> None:
        if member.restarts:
            await asyncio.sleep(delay)
            self.scaler.reseat(member.id, time.monotonic())
            self.scale()
        seat = await self._changes.until(lambda: self.seating.seats.get(member.id))
        log.info("starting %s on %s", member.id, self._describe(member, seat))
        self.pools[member.id.pool].settled = True
        await self._nodes.keep_gpus(self._seats_in_use())
        member.actor = await self.standby.take(seat)
        self._tell(m.WorkerStarted(member.id))
        if not await self._onboarding.bring_up(member, seat):
            return self._tell(m.WorkerLost(member.id, Cause.DRAINED, "its device is too small"))

        member.ready, member.error = True, None
        self.seating.trust(seat.node, member.id.pool)
        self.node_errors.pop(seat.node, None)
        log.info("%s is ready", member.id)
        self.scaler.note_ready(member.id, member.start_seconds, time.monotonic())
        abilities = self.pools[member.id.pool].models[0].abilities
        resumes = member.id.stage is Stage.DENOISER and not abilities.why_not_resume
        self._tell(m.WorkerReady(member.id, member.slots, member.batch_tokens, resumes))
        self._changes.announce()
        async for news in member.actor.progress.remote():
            for progress in await news:
                self._on_progress(member, progress)

    def _judge_node(self, member: Member, seat: Seat, loss: m.WorkerLost) -> None:
        now, seats = time.monotonic(), self.seating.seats
        mates = (seats.get(w.id) for w in self.members if w.ready and w is not member)
        if not member.ready:
            self.node_errors[seat.node] = str(loss)
            self.seating.shun(seat.node, member.id.pool, now)
        elif loss.cause is Cause.SILENT and all(at and at.node != seat.node for at in mates):
            # Ray takes up to a minute to give up on a node, and would start nothing there.
            for pool in self.pools:
                self.seating.shun(seat.node, pool, now)

    def _remove(self, member: Member) -> None:
        pool, seat = self.pools[member.id.pool], self.seating.seats.get(member.id)
        del pool.members[member.id.index]
        self.scaler.note_gone(member.id)
        if seat and member.ready and pool.models and self.size_of(pool).elastic:
            checkpoints = [model.checkpoint for model in self.models.values()]
            self._tasks.spawn(self.standby.add(seat, checkpoints))
        self._end_process(member)
        self._forget_if_unused(pool)

    def _forget_if_unused(self, pool: Pool) -> None:
        if not pool.models and not pool.members:
            self.pools.pop(pool.id, None)
            self.seating.needs.pop(pool.id, None)

    def _end_process(self, member: Member) -> None:
        async def end() -> None:
            await self._nodes.end([member.actor] if member.actor else [])
            await self._nodes.keep_gpus(self._seats_in_use())

        member.tasks.cancel()
        self._tasks.spawn(end())
        self._changes.announce()

    def _seats_in_use(self) -> set[Seat]:
        return {*self.seating.seats.values(), *self.standby.seats}

    async def _keep_surveying(self) -> None:
        """Ray tells nobody when a node joins, so it has to be asked."""
        while True:
            await asyncio.sleep(SCALE_SECONDS)
            nodes, now = await self._nodes.survey(), time.monotonic()
            gone = [w for w, seat in self.seating.seats.items() if seat.node not in nodes]
            for worker in gone:
                self._tell(m.WorkerLost(worker, Cause.DIED, "its node has gone"))
            changed, self.seating.nodes = nodes != self.seating.nodes, nodes
            for worker in (worker for worker in gone if worker in self.seating.seats):
                self.scaler.unseat(worker)
            self.node_errors = {n: error for n, error in self.node_errors.items() if n in nodes}
            self.scale()
            # Not at a change, when the workers that wait for a seat have the first choice.
            if not changed and all(model.opened.done() for model in self.models.values()):
                self._carry_out(self.scaler.move_one(now))
            if self._on_cluster:
                await self._nodes.demand(self.seating.demand(self.scaler.unseated))

    def _address(self, seat: Seat) -> str:
        return self.seating.nodes[seat.node].address

    def _describe(self, member: Member, seat: Seat) -> str:
        sharers = ", ".join(map(str, self.seating.tenants(seat)))
        device = "the CPU" if seat.gpu is None else f"a GPU for {sharers}"
        device += f" of {self._address(seat)}" if self._on_cluster else ""
        names = ", ".join(model.name for model in self.pools[member.id.pool].models)
        return f"{device}, for {names}" if len(self.models) > 1 else device
