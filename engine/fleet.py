"""One model's pools, and how they are brought from nothing to ready."""

import asyncio
import logging
from collections.abc import Callable, Coroutine, Iterable, Mapping
from typing import Any, TypeVar

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.placement_group import PlacementGroup, remove_placement_group

from dispatch.messages import Stage, WorkerId
from dispatch.placement import explain_misfit, place
from engine.config import Config
from engine.errors import StartError
from engine.pool import Member, Pool, reserve_gpus
from engine.protocol import Findings
from stages.checkpoint import Checkpoint
from stages.errors import CannotSplit, one_line
from stages.findings import Abilities, Interface
from stages.options import DTYPE_BYTES

log = logging.getLogger(__name__)
T = TypeVar("T")


class Fleet:
    def __init__(self, config: Config, checkpoint: Checkpoint) -> None:
        self.pools: dict[Stage, Pool] = {}
        self.interface: Interface | None = None
        self.abilities = Abilities()
        self.why_whole = checkpoint.why_not_split()
        self.cores = 1
        self._config = config
        self._checkpoint = checkpoint
        self._gpus: PlacementGroup | None = None
        self._trial_work: dict[Stage, list[Any]] = {}

    @property
    def members(self) -> list[Member]:
        return [member for pool in self.pools.values() for member in pool.members]

    def member(self, worker: WorkerId) -> Member:
        return self.pools[worker.stage].members[worker.index]

    async def start(self) -> None:
        if not self.why_whole:
            try:
                return await self._start(self._config.pool_sizes)
            except CannotSplit as reason:
                self.why_whole = str(reason)
                self.close()
        log.warning(
            "the pipeline cannot be cut, so each denoiser runs it whole: %s", self.why_whole
        )
        await self._start({**dict.fromkeys(Stage, 0), Stage.DENOISER: self._config.denoisers})

    async def replace(self, old: Member) -> Member:
        """Start a worker in the place of one that died."""
        member = self.pools[old.id.stage].replace(old.id.index)
        member.slots, member.batch_tokens = old.slots, old.batch_tokens
        for phase in (self._identify, self._load, self._warm_up, self._declare_ready):
            await _explained(member, phase(member))
        return member

    def close(self) -> None:
        for pool in self.pools.values():
            pool.close()
        if self._gpus:
            remove_placement_group(self._gpus)
        self.pools, self._gpus, self._trial_work = {}, None, {}

    async def _start(self, sizes: Mapping[Stage, int]) -> None:
        resources = ray.cluster_resources()
        self.cores = max(1, int(resources.get("CPU", 1)))
        gpus = 0 if self._config.device == "cpu" else int(resources.get("GPU", 0))
        if self._config.device == "cuda" and not gpus:
            raise StartError("--device is cuda, but this machine has no GPU")
        plan = place(sizes, gpus)
        where = (f"{p.worker} on {'the CPU' if p.gpu is None else f'GPU {p.gpu}'}" for p in plan)
        log.info("starting %s", ", ".join(where))
        self._gpus = reserve_gpus(plan)
        self.pools = {
            stage: Pool([p for p in plan if p.worker.stage is stage], self._gpus)
            for stage in Stage
            if sizes[stage]
        }

        await _each(self.members, self._identify)
        self._check_memory()
        await _each(self.members, self._load)
        source: list[Any] = []
        for stage, pool in self.pools.items():
            log.info("warming up the %ss", stage)
            self._trial_work[stage] = source
            source = (await _each(pool.members, self._warm_up))[:1]
        await self._size_denoisers()
        await _each(self.members, self._declare_ready)

    async def _identify(self, member: Member) -> None:
        member.identity = await member.actor.identify.remote(self._config.device)

    def _check_memory(self) -> None:
        identities = {m.placement.gpu: m.identity for m in self.members if m.identity}
        automatic = next(iter(identities.values())).automatic_dtype
        weight_bytes = {
            stage: sum(
                self._checkpoint.components[name].parameters
                * DTYPE_BYTES[self._config.options.dtype_of(name, automatic)]
                for name in self._checkpoint.weighted(stage)
            )
            for stage in Stage
        }
        memory = {gpu: identity.memory for gpu, identity in identities.items()}
        if misfit := explain_misfit([m.placement for m in self.members], weight_bytes, memory):
            raise StartError(misfit)

    async def _load(self, member: Member) -> None:
        stages = {str(stage) for stage in member.placement.stages}
        member.weights = await member.actor.load.remote(
            self._checkpoint, stages, self._config.options, bool(self.why_whole)
        )
        log.info("%s loaded %s", member.id, ", ".join(member.weights) or "no weights")

    async def _warm_up(self, member: Member) -> Any:
        member.set_threads(max(1, self.cores // len(self.pools[member.id.stage].members)))
        work, header = member.actor.warm_up.remote(self._trial_work[member.id.stage])
        findings: Findings = await header
        self.interface = findings.interface or self.interface
        self.abilities = findings.abilities or self.abilities
        return work

    async def _size_denoisers(self) -> None:
        """Runs while all else is idle, and once per device, so that the timings mean something."""
        denoisers = self.pools[Stage.DENOISER].members
        if self.why_whole:
            return
        if self.abilities.why_not_resume:
            log.warning("samples cannot be resumed: %s", self.abilities.why_not_resume)
        if self.abilities.why_not_interleave:
            log.warning(
                "a denoiser takes one sample at a time: %s", self.abilities.why_not_interleave
            )
            return
        tokens = dict.fromkeys((m.device for m in denoisers), self._config.batch_tokens)
        if self._config.batch_tokens is None and self._config.max_batch_size > 1:
            log.info("measuring how large a batch pays")

            async def measure(member: Member) -> None:
                tokens[member.device] = await member.actor.measure.remote()

            await _each({m.device: m for m in denoisers}.values(), measure)
        for member in denoisers:
            member.slots, member.batch_tokens = self._config.max_batch_size, tokens[member.device]

    async def _declare_ready(self, member: Member) -> None:
        if member.batch_tokens:
            await member.actor.set_batch_tokens.remote(member.batch_tokens)
        member.state = "ready"


async def _each(
    members: Iterable[Member], phase: Callable[[Member], Coroutine[Any, Any, T]]
) -> list[T]:
    """Take all the members through a phase at once, and stop at the first that fails."""
    tasks = [asyncio.create_task(_explained(member, phase(member))) for member in members]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


async def _explained(member: Member, phase: Coroutine[Any, Any, T]) -> T:
    try:
        return await phase
    except RayError as error:
        cause = error.cause if isinstance(error, RayTaskError) else error
        if isinstance(cause, CannotSplit):
            raise cause from None
        raise StartError(f"{member.id} could not start the model: {one_line(cause)}") from error
