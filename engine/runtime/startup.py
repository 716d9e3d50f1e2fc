"""Taking a worker's process from empty to warm, and a new model through its trials."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

from ray.exceptions import RayTaskError

from dispatch.cluster.placement import DeviceId
from dispatch.messages import Stage
from engine.errors import StartError
from engine.runtime.deployment import Deployment
from engine.runtime.pools import Pools
from engine.runtime.worker_handle import Pool, WorkerHandle
from engine.tasks import Changes
from engine.worker.protocol import DevicePoisoned, WorkerStats
from stages.errors import CannotSplit, one_line
from stages.options import DECODE_TOKENS
from stages.probe.results import Capabilities, Footprint

log = logging.getLogger(__name__)


class Startup:
    """What a model's trial finds out, no later worker needs to find out again."""

    def __init__(
        self, pools: Pools, changes: Changes, timeout: float, place_again: Callable[[str], None]
    ) -> None:
        """`place_again` seats anew all the workers on a node that have loaded nothing yet."""
        self._pools = pools
        self._placement = pools.placement
        self._changes = changes
        self._timeout = timeout
        self._reseat = place_again
        self._measuring: defaultdict[DeviceId, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def bring_up(self, member: WorkerHandle, device: DeviceId) -> bool:
        """False if the device turns out too small. Raises a `StartError` or Ray's error."""
        pool, placement = self._pools[member.id.pool], self._placement
        await self._identify(member, pool, device)
        await self._changes.until(lambda: any(model.best_dtype for model in pool.models))
        await self._changes.until(
            lambda: (
                not (
                    placement.is_overfull(device)
                    and placement.leaving & {*placement.workers_on(device)}
                )
            )
        )
        if placement.is_overfull(device):
            self._reseat(device.node)
        if placement.devices.get(member.id) != device:
            return False
        member.cleared = True
        self._changes.announce()

        await self._load_any(member, pool)
        stage = pool.id.stage
        tried = await self._changes.until(lambda: [m for m in pool.models if stage in m.tried])
        if not member.warm:
            model = min(tried, key=lambda model: model.id not in member.models)
            await self._warm_up(member, model, first=False)
        if stage is Stage.DENOISER:
            await self._prepare_denoiser(member, pool.models[0], device)
        else:
            member.slots = max(model.config.max_batch_size for model in pool.models)
            member.batch_tokens = DECODE_TOKENS if stage is Stage.DECODER else None
        return True

    async def _identify(self, member: WorkerHandle, pool: Pool, device: DeviceId) -> None:
        """Learn of the device and, from a model's first denoiser, what the model will need."""
        member.on_gpu = device.gpu is not None
        member.pid = await self._in_time(member, member.actor.pid.remote(), "starting")
        call = member.actor.identify.remote(pool.models[0].device_name(member.on_gpu))
        member.identity = identity = await self._in_time(member, call, "starting")
        self._placement.memory[device.node, member.on_gpu] = identity.memory
        tenants = [self._pools.member(worker) for worker in self._placement.workers_on(device)]
        if identity.free is not None and member in tenants and not any(w.cleared for w in tenants):
            contexts = sum(tenant.identity is not None for tenant in tenants)
            self._placement.note_free(device, identity.free, contexts, time.monotonic())
        for model in list(pool.models) if pool.id.stage is Stage.DENOISER else ():
            async with model.sizing:
                if member.on_gpu and not model.best_dtype:
                    model.footprint = await self._footprint(member, model, identity.best_dtype)
                model.best_dtype = model.best_dtype or identity.best_dtype
        self._pools.weigh()
        self._changes.announce()

    async def _footprint(
        self, member: WorkerHandle, model: Deployment, best_dtype: str
    ) -> Footprint:
        options = replace(model.config.options, best_dtype=best_dtype)
        call = member.actor.footprint.remote(model.checkpoint, options, model.default_size)
        footprint: Footprint = await self._in_time(member, call, "sizing the model", False)
        if footprint.why_unknown:
            problem = "%s is placed by its weights alone, since a run without them failed: %s"
            log.warning(problem, model.name, footprint.why_unknown)
        return footprint

    async def try_out(self, model: Deployment) -> None:
        """Hand small requests from stage to stage, on whichever workers there come to be."""
        model.trial_work[next(iter(model.route))] = {}
        await self._changes.until(lambda: model.best_dtype)
        for name in model.route.values():
            await self._try_in(self._pools[name], model)

    async def _try_in(self, pool: Pool, model: Deployment) -> None:
        while pool.id.stage not in model.tried and not model.opened.done():
            member = await self._changes.until(
                lambda: next((w for w in pool.staying if w.cleared and not w.trying), None)
            )
            member.trying = model
            member.converse(self._try_on, pool, model)
            await self._changes.until(lambda: all(w.trying is not model for w in pool.staying))

    async def _try_on(self, member: WorkerHandle, pool: Pool, model: Deployment) -> None:
        try:
            await self._warm_up(member, model, first=True)
        except CannotSplit as reason:
            model.refuse(CannotSplit(getattr(reason, "cause", reason)))
        except RayTaskError as error:
            # A worker that has only this model is replaced, and may have better luck elsewhere.
            if len(pool.models) == 1 or isinstance(error.cause, DevicePoisoned):
                raise
            model.refuse(StartError(f"{member.id} could not load it: {one_line(error.cause)}"))
        member.trying = None
        self._changes.announce()

    async def _load_any(self, member: WorkerHandle, pool: Pool) -> None:
        """The weights that the pool's models share. Their own parts come with their first work."""
        known = [model for model in pool.models if model.best_dtype]
        for model in (models := sorted(known, key=lambda model: not model.opened.done())):
            member.guest = model
            try:
                await self._load(member, model)
            except RayTaskError:
                if model is models[-1]:
                    raise
            else:
                log.info("%s loaded %s", member.id, ", ".join(member.weights) or "no weights")
                return

    async def _load(self, member: WorkerHandle, model: Deployment, every_time: bool = True) -> None:
        if load_spec := member.load_spec(model):
            loaded = member.actor.load.remote(load_spec)
            member.weights = await self._in_time(member, loaded, "loading", every_time)
            member.models.add(model.id)

    async def _warm_up(self, member: WorkerHandle, model: Deployment, first: bool) -> None:
        stage, route = member.id.stage, list(model.route)
        await self._load(member, model, not first)
        if not member.ready:
            device = self._placement.devices[member.id]
            warming = [w for w in self._neighbours(device) if w.id.stage is stage or w.ready]
            member.set_threads(
                max(1, int(self._placement.nodes[device.node].cores) // len(warming))
            )
        works, size = model.trial_work[stage], model.default_size if model.footprint else None
        call = member.actor.warm_up.remote(model.id, works, model.probe_results, first, size)
        works, found = await self._in_time(member, call, "warming up", not first)
        member.warm = True
        if first:
            if found.capabilities and not model.probe_results.capabilities and not model.why_whole:
                _log_limits(found.capabilities)
            model.probe_results = found
            model.trial_work |= dict.fromkeys(route[route.index(stage) + 1 :][:1], works)
            model.tried.add(stage)

    async def _prepare_denoiser(
        self, member: WorkerHandle, model: Deployment, device: DeviceId
    ) -> None:
        config = model.config
        if not model.capabilities.why_not_interleave:
            member.slots, tokens = config.max_batch_size, config.batch_tokens
            if tokens is None and config.max_batch_size > 1:
                tokens = await self._measure(member, model, device)
            member.batch_tokens = await member.actor.limit_batches.remote(tokens)
        if config.compile:
            started = member.actor.start_compiling.remote(model.capabilities)
            await self._in_time(member, started, "warming up")
            member.stats = WorkerStats(compiling=True)

    async def _measure(self, member: WorkerHandle, model: Deployment, device: DeviceId) -> int:
        kind = device.node, member.on_gpu
        async with self._measuring[device]:
            if kind not in model.batch_tokens:
                # The timings mean little while a neighbour loads.
                await self._changes.until(
                    lambda: (
                        len(model.tried) == len(model.route)
                        and not any(other.calls for other in self._neighbours(device))
                    )
                )
            if kind not in model.batch_tokens:
                log.info("%s is measuring how large a batch pays", member.id)
                call = member.actor.measure.remote()
                model.batch_tokens[kind] = await self._in_time(member, call, "measuring", False)
        return model.batch_tokens[kind]

    def _neighbours(self, device: DeviceId) -> list[WorkerHandle]:
        here = (
            worker for worker, other in self._placement.devices.items() if other.node == device.node
        )
        return [self._pools[worker.pool].members[worker.index] for worker in here]

    async def _in_time(
        self, member: WorkerHandle, call: Awaitable[Any], doing: str, every_time: bool = True
    ) -> Any:
        """Only what is done `every_time` counts as the pool's start-up time."""
        began, member.calls = time.monotonic(), member.calls + 1
        try:
            async with asyncio.timeout(self._timeout) as limit:
                return await call
        except TimeoutError:
            if not limit.expired():
                raise
        finally:
            member.calls -= 1
            member.start_seconds += every_time * (time.monotonic() - began)
            self._changes.announce()
        raise StartError(f"it was still {doing} after {self._timeout:g} s (--start-timeout)")


def _log_limits(capabilities: Capabilities) -> None:
    if capabilities.why_not_resume:
        log.warning("samples cannot be resumed: %s", capabilities.why_not_resume)
    if capabilities.why_not_interleave:
        log.warning("a denoiser takes one sample at a time: %s", capabilities.why_not_interleave)
