"""One model's pools, kept at their sizes as workers and nodes come and go."""

import asyncio
import contextlib
import copy
import logging
import time
from collections.abc import Callable, Mapping

from dispatch import messages as m
from dispatch.messages import Cause, Stage, WorkerId
from dispatch.placement import Needs, Seat, Seating
from engine.config import Config
from engine.errors import JobError, RayLost, StartError, invalid
from engine.nodes import Nodes
from engine.onboarding import Onboarding
from engine.pool import Member, Pool
from engine.protocol import Progress
from engine.tasks import Changes, Tasks
from stages.checkpoint import Checkpoint
from stages.errors import CannotSplit

log = logging.getLogger(__name__)

SURVEY_SECONDS = 2.0
"""Ray tells nobody when a node joins, so it has to be asked."""


class Fleet:
    """A process ends in one way only: `tell` hears of it, and the scheduler has it retired."""

    def __init__(
        self,
        config: Config,
        checkpoint: Checkpoint,
        why_whole: str | None,
        tell: Callable[[m.Event], None],
        on_progress: Callable[[Member, Progress], None],
        on_crash: Callable[[BaseException], None],
        nodes: Nodes,
    ) -> None:
        sizes = {Stage.DENOISER: config.denoisers} if why_whole else config.pool_sizes
        own = [stage for stage in Stage if sizes.get(stage)]
        fused = {Stage.DENOISER: set(Stage) - set(own)}
        self.pools = {s: Pool(s, frozenset({s, *fused.get(s, ())}), sizes[s]) for s in own}
        self.why_whole = why_whole
        self.seating = Seating({})
        self.node_errors: dict[str, str] = {}
        """Why the last worker that tried could not start there."""
        self._config = config
        self._tell = tell
        self._on_progress = on_progress
        self._on_crash = on_crash
        self._changes = Changes()
        self.onboarding = Onboarding(
            config, checkpoint, bool(why_whole), self.pools, self.seating, self._changes
        )
        self._nodes = nodes
        self._ever_seated: set[Stage] = set()
        """Their needs are settled, so a pool that has lost its GPUs does not move to a CPU."""
        self._tasks = Tasks(self.fail)
        self._started: asyncio.Future[None] = asyncio.Future()

    @property
    def members(self) -> list[Member]:
        return [pool.members[i] for pool in self.pools.values() for i in sorted(pool.members)]

    def member(self, worker: WorkerId) -> Member:
        return self.pools[worker.stage].members[worker.index]

    async def start(self) -> None:
        """Return once every pool serves, and only workers that wait for a node are missing."""
        self._tasks.spawn(self._keep_surveying())
        self._tasks.spawn(self._start())
        await self._started

    def stop(self) -> None:
        for tasks in (self._tasks, *(member.tasks for member in self.members)):
            tasks.cancel()

    async def close(self) -> None:
        self.stop()
        with contextlib.suppress(RayLost):
            await self._nodes.release([member.actor for member in self.members if member.actor], [])
        self._nodes.close()

    def fail(self, error: BaseException) -> None:
        if self._started.done():
            self._on_crash(error)
        else:
            self.stop()
            self._started.set_exception(error)

    def resize(self, asked: Mapping[str, int]) -> None:
        """Change all of these pools, named as in `denoisers`, or raise and change none."""
        sizes = {Stage(name.removesuffix("s")): size for name, size in asked.items()}
        trial = copy.deepcopy(self.seating)
        for stage, size in sizes.items():
            if stage not in self.pools:
                raise invalid(f"{stage}s", "this stage runs on the denoisers, and has no pool")
            pool = self.pools[stage]
            # In a cluster, a worker for which there is no room can wait for another node.
            for worker in [] if self._config.ray_address else pool.unused_ids(size - pool.size):
                if not (seat := trial.take(worker, time.monotonic())):
                    raise invalid(f"{stage}s", trial.explain_no_seat(worker))
                if misfit := self.onboarding.explain_misfit(trial, seat):
                    raise invalid(f"{stage}s", misfit)
        for stage, size in sizes.items():
            log.info("the %ss go from %d to %d", stage, self.pools[stage].size, size)
            self.pools[stage].size = size
            self._fit(self.pools[stage])

    def drain(self, name: str) -> None:
        member = next((member for member in self.members if str(member.id) == name), None)
        if member is None:
            raise JobError("not_found", "there is no worker with this id; see /status")
        if member.ready:
            self._tell(m.Drain(member.id))

    def retire(self, loss: m.WorkerLost, delay: float) -> None:
        member, pool = self.member(loss.worker), self.pools[loss.worker.stage]
        seat = self.seating.seats.get(member.id)
        story = str(loss)
        if seat and loss.cause is not Cause.DRAINED:
            self._judge_node(member, seat, loss)
            story += f" (on {self._address(seat)})" if self._config.ray_address else ""
        log.log(logging.INFO if loss.cause is Cause.DRAINED else logging.ERROR, "%s", story)
        if member.dismissed or len(pool.staying) > pool.size:
            self._remove(member)
        elif self._started.done() or member.ready or self.seating.has_untried_seat(member.id):
            # It keeps its seat meanwhile, so that nobody else takes its GPU.
            self._end_process(member)
            self._launch(member.id, delay, error=story, restarts=member.restarts + 1)
        else:
            self.fail(StartError(story))

    async def _start(self) -> None:
        await self._changes.until(lambda: self.seating.nodes)
        # The denoisers choose their seats first.
        for stage in sorted(self.pools, key=lambda stage: stage is not Stage.DENOISER):
            self._fit(self.pools[stage])
        await self._changes.until(
            lambda: (
                all(any(w.ready for w in pool.staying) for pool in self.pools.values())
                and all(w.ready or w.id not in self.seating.seats for w in self.members)
            )
        )
        self._started.set_result(None)

    def _fit(self, pool: Pool) -> None:
        for worker in pool.unused_ids(pool.size - len(pool.staying)):
            self._launch(worker)
        while len(staying := pool.staying) > pool.size:
            unready = [member for member in staying if not member.ready]
            surplus = (
                unready[-1].id if unready else self.seating.most_crowded([w.id for w in staying])
            )
            member = self.member(surplus)
            member.dismissed = True
            if member.actor:
                self._tell(m.Drain(member.id))
            else:
                self._remove(member)

    def _launch(
        self,
        worker: WorkerId,
        delay: float = 0,
        seat: Seat | None = None,
        error: str | None = None,
        restarts: int = 0,
    ) -> None:
        pool = self.pools[worker.stage]
        member = Member(worker, pool.stages, Tasks(self.fail), self._tell, error, restarts)
        pool.members[worker.index] = member
        member.converse(self._live, delay, seat)

    async def _live(self, member: Member, delay: float, seat: Seat | None) -> None:
        await asyncio.sleep(delay)
        if seat and seat.node in self.seating.nodes:
            self.seating.seats[member.id] = seat
        else:
            seat = await self._changes.until(lambda: self._find_seat(member))
        log.info("starting %s on %s", member.id, self._describe(seat))
        await self._nodes.release([], set(self.seating.seats.values()))
        member.actor = await self._nodes.spawn(seat)
        self._tell(m.WorkerStarted(member.id))
        try:
            await self.onboarding.bring_up(member, seat)
        except CannotSplit as reason:
            if self._started.done():
                raise
            return self.fail(CannotSplit(getattr(reason, "cause", reason)))

        member.ready, member.error = True, None
        self.seating.trust(seat.node, member.id.stage)
        self.node_errors.pop(seat.node, None)
        log.info("%s is ready", member.id)
        resumes = member.id.stage is Stage.DENOISER and not self.onboarding.abilities.why_not_resume
        self._tell(m.WorkerReady(member.id, member.slots, member.batch_tokens, resumes))
        self._fit(self.pools[member.id.stage])
        self._changes.announce()
        async for news in member.actor.progress.remote():
            for progress in await news:
                self._on_progress(member, progress)

    def _find_seat(self, member: Member) -> Seat | None:
        stage = member.id.stage
        if stage not in self._ever_seated:
            self.seating.needs[stage] = self._needs(stage)
        if seat := self.seating.take(member.id, time.monotonic()):
            self._ever_seated.add(stage)
            return seat
        reason = self.seating.explain_no_seat(member.id)
        if not self._config.ray_address and not self._started.done():
            self.fail(StartError(reason))
        elif member.error != reason:
            log.warning("%s is waiting: %s", member.id, reason)
            member.error = reason
            self._changes.announce()
        return None

    def _needs(self, stage: Stage) -> Needs:
        """Unless it is told, a stage runs on GPUs if the nodes that suit it have any."""
        resources = dict(self._config.resources(stage))
        told = resources.pop("GPU", {"cpu": 0, "cuda": 1}.get(self._config.device))
        offered = any(
            (node.cores or resources) and all(key in node.resources for key in ("GPU", *resources))
            for node in self.seating.nodes.values()
        )
        return Needs(offered if told is None else bool(told), resources)

    def _judge_node(self, member: Member, seat: Seat, loss: m.WorkerLost) -> None:
        now, seats = time.monotonic(), self.seating.seats
        mates = (w for w in self.members if w.ready and w is not member)
        if not member.ready:
            self.node_errors[seat.node] = str(loss)
            self.seating.shun(seat.node, member.id.stage, now)
        elif loss.cause is Cause.SILENT and all(seats[w.id].node != seat.node for w in mates):
            # Ray takes up to a minute to give up on a node, and would start nothing there.
            for stage in self.pools:
                self.seating.shun(seat.node, stage, now)

    def _remove(self, member: Member) -> None:
        del self.pools[member.id.stage].members[member.id.index]
        self.seating.seats.pop(member.id, None)
        self._end_process(member)

    def _end_process(self, member: Member) -> None:
        member.tasks.cancel()
        actors = [member.actor] if member.actor else []
        self._tasks.spawn(self._nodes.release(actors, set(self.seating.seats.values())))
        self._changes.announce()

    async def _keep_surveying(self) -> None:
        while True:
            nodes = await self._nodes.survey()
            for member in self.members:
                if (seat := self.seating.seats.get(member.id)) and seat.node not in nodes:
                    self._tell(m.WorkerLost(member.id, Cause.DIED, "its node has gone"))
                    self.seating.seats.pop(member.id, None)
            if nodes != self.seating.nodes:
                self.seating.nodes = nodes
                self.node_errors = {n: error for n, error in self.node_errors.items() if n in nodes}
                self._changes.announce()
            else:
                # Not at a change, when the workers that wait for a seat have the first choice.
                self._move_one()
            await asyncio.sleep(SURVEY_SECONDS)

    def _move_one(self) -> None:
        """Start a worker in a better seat. Once it is ready, `_fit` dismisses the worst placed."""
        seated = (member for member in self.members if member.id in self.seating.seats)
        settled = self._started.done() and all(w.ready and not w.dismissed for w in seated)
        if settled and (move := self.seating.better_seat(time.monotonic())):
            stage, seat = move
            self._launch(self.pools[stage].unused_ids(1)[0], seat=seat)

    def _address(self, seat: Seat) -> str:
        return self.seating.nodes[seat.node].address

    def _describe(self, seat: Seat) -> str:
        sharers = [str(w) for w, other in self.seating.seats.items() if other == seat]
        device = "the CPU" if seat.gpu is None else f"a GPU for {', '.join(sharers)}"
        return f"{device} of {self._address(seat)}" if self._config.ray_address else device
