"""Taking a worker's process from empty to warm."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Awaitable, Collection, Mapping
from dataclasses import replace
from typing import Any

from dispatch.messages import Stage, WorkerId
from dispatch.placement import Seat, Seating
from engine.config import Config
from engine.errors import StartError
from engine.pool import Member, Pool
from engine.protocol import Vitals
from engine.tasks import Changes
from stages.checkpoint import Checkpoint
from stages.findings import Abilities, Findings
from stages.options import DECODE_TOKENS
from stages.work import Work

log = logging.getLogger(__name__)


class Onboarding:
    """What the first workers find out about the model, later ones need not find out again."""

    def __init__(
        self,
        config: Config,
        checkpoint: Checkpoint,
        whole: bool,
        pools: Mapping[Stage, Pool],
        seating: Seating,
        changes: Changes,
    ) -> None:
        self.findings = Findings()
        self._config = config
        self._checkpoint = checkpoint
        self._whole = whole
        self._pools = pools
        self._seating = seating
        self._changes = changes
        self._automatic_dtype: str | None = None
        self._memory: dict[tuple[str, bool], int] = {}
        """By node, and whether it is a GPU's."""
        self._trial_work: dict[Stage, Mapping[str, Work]] = {next(iter(pools)): {}}
        """Held by value, because it must outlast every node."""
        self._tried: set[Stage] = set()
        self._batch_tokens: dict[Seat, int] = {}
        self._measuring: defaultdict[Seat, asyncio.Lock] = defaultdict(asyncio.Lock)

    @property
    def abilities(self) -> Abilities:
        return self.findings.abilities or Abilities()

    async def bring_up(self, member: Member, seat: Seat) -> None:
        """Raises a `StartError` or Ray's error, with the worker's own reason."""
        actor, device = member.actor, "cpu" if seat.gpu is None else self._config.device
        member.pid = await actor.pid.remote()
        found = actor.identify.remote(self._checkpoint, device)
        member.identity = identity = await self._in_time(found, "finding the model")
        self._memory[seat.node, seat.gpu is not None] = identity.memory
        # An encoder on a CPU must give a denoiser on a GPU the dtype that it expects.
        if member.id.stage is Stage.DENOISER and not self._automatic_dtype:
            self._automatic_dtype = identity.automatic_dtype
            self._changes.announce()
        await self._changes.until(lambda: self._automatic_dtype)
        # Two that fit only singly, as after a node's loss, must not keep each other from starting.
        in_backoff = [other.id for other in self._neighbours(seat) if not other.actor]
        if misfit := self.explain_misfit(self._seating, seat, in_backoff):
            raise StartError(misfit)

        assert self._automatic_dtype
        options = replace(self._config.options.with_dtype(self._automatic_dtype), device=device)
        loaded = actor.load.remote({str(stage) for stage in member.stages}, options, self._whole)
        member.weights = await self._in_time(loaded, "loading")
        log.info("%s loaded %s", member.id, ", ".join(member.weights) or "no weights")
        await self._warm_up(member, seat)
        if member.id.stage is Stage.ENCODER or not self.abilities.why_not_interleave:
            member.slots = self._config.max_batch_size
            if member.id.stage is Stage.DENOISER:
                await self._size(member, seat)
            elif member.id.stage is Stage.DECODER:
                member.batch_tokens = DECODE_TOKENS
        if member.id.stage is Stage.DENOISER and self._config.compile:
            await self._in_time(actor.start_compiling.remote(self.abilities), "warming up")
            member.vitals = Vitals(compiling=True)

    def explain_misfit(
        self, seating: Seating, seat: Seat, absent: Collection[WorkerId] = ()
    ) -> str | None:
        """None also while the seat's memory is not known."""
        memory = self._memory.get((seat.node, seat.gpu is not None))
        if memory is None or self._automatic_dtype is None:
            return None
        weight_bytes = {
            stage: sum(
                self._checkpoint.components[name].parameters
                * self._config.options.bytes_per_weight(name, self._automatic_dtype)
                for held in pool.stages
                for name in self._checkpoint.weighted(held)
            )
            for stage, pool in self._pools.items()
        }
        return seating.explain_misfit(seat, weight_bytes, memory, absent)

    async def _warm_up(self, member: Member, seat: Seat) -> None:
        stage, route = member.id.stage, list(self._pools)
        await self._changes.until(lambda: stage in self._trial_work)
        warming = [m for m in self._neighbours(seat) if m.id.stage is stage or m.ready]
        member.set_threads(max(1, int(self._seating.nodes[seat.node].cores) // len(warming)))
        first = stage not in self._tried
        tried = member.actor.warm_up.remote(self._trial_work[stage], self.findings, first)
        works, found = await self._in_time(tried, "warming up")
        if stage not in self._tried:
            self._tried.add(stage)
            if found.abilities and not self.findings.abilities and not self._whole:
                _log_limits(found.abilities)
            self.findings = found
            for later in route[route.index(stage) + 1 :][:1]:
                self._trial_work[later] = works
        member.warm = True
        self._changes.announce()

    async def _size(self, member: Member, seat: Seat) -> None:
        tokens = self._config.batch_tokens
        if tokens is None and self._config.max_batch_size > 1:
            async with self._measuring[seat]:
                if seat not in self._batch_tokens:
                    # The timings mean little while a neighbour loads.
                    await self._changes.until(
                        lambda: all(m.warm or not m.actor for m in self._neighbours(seat))
                    )
                    log.info("%s is measuring how large a batch pays", member.id)
                    measured = member.actor.measure.remote()
                    self._batch_tokens[seat] = await self._in_time(measured, "measuring")
            tokens = self._batch_tokens[seat]
        member.batch_tokens = await member.actor.limit_batches.remote(tokens)

    def _neighbours(self, seat: Seat) -> list[Member]:
        here = (worker for worker, other in self._seating.seats.items() if other.node == seat.node)
        return [self._pools[worker.stage].members[worker.index] for worker in here]

    async def _in_time(self, call: Awaitable[Any], doing: str) -> Any:
        seconds = self._config.start_timeout
        try:
            async with asyncio.timeout(seconds) as limit:
                return await call
        except TimeoutError:
            if not limit.expired():
                raise
        raise StartError(f"it was still {doing} after {seconds:g} s (--start-timeout)")


def _log_limits(abilities: Abilities) -> None:
    if abilities.why_not_resume:
        log.warning("samples cannot be resumed: %s", abilities.why_not_resume)
    if abilities.why_not_interleave:
        log.warning("a denoiser takes one sample at a time: %s", abilities.why_not_interleave)
