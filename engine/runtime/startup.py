"""Taking a worker from empty to warm, and a new model through its probes."""

import asyncio
import logging
import time
from dataclasses import replace

from dispatch.cluster.placement import DeviceId
from dispatch.messages import Stage, WorkerReady
from engine.errors import StartError
from engine.executors.executor import Method, T, Ts, WorkerRaised
from engine.runtime.deployment import Deployment
from engine.runtime.pools import Pool, Pools
from engine.runtime.worker_handle import WorkerHandle, WorkerState
from engine.tasks import Changes
from engine.worker.protocol import DevicePoisoned
from engine.worker.worker import Worker
from stages.errors import CannotSplit
from stages.options import DECODE_TOKENS
from stages.probe.results import Capabilities

log = logging.getLogger(__name__)


class Startup:
    """Makes the calls of a start for the supervisor, and notes their results on the model.

    What a model's probes find out, no later worker needs to find out again. A failed call raises
    `WorkerError`. It runs on the engine's event loop.
    """

    def __init__(self, pools: Pools, changes: Changes, timeout: float) -> None:
        self._pools, self._placement = pools, pools.placement
        self._changes, self._timeout = changes, timeout

    async def identify(self, worker: WorkerHandle, device: DeviceId) -> None:
        """Learn about the device, and return once some model's need of memory is known too."""
        pool, record = self._pools[worker.id.pool], worker.startup
        record.on_gpu = device.gpu is not None
        record.pid = await self._call(worker, "starting", Worker.pid)
        name = pool.models[0].device_name(record.on_gpu)
        record.identity = identity = await self._call(worker, "starting", Worker.identify, name)
        self._placement.note_memory(device, identity.memory)
        sharers = [*map(self._pools.worker, self._placement.workers_on(device))]
        empty = all(other.state < WorkerState.LOADING for other in sharers)
        if identity.free is not None and worker in sharers and empty:
            contexts = sum(other.device is not None for other in sharers)
            self._placement.note_free(device, identity.free, contexts, time.monotonic())
        for model in list(pool.models) if pool.id.stage is Stage.DENOISER else ():
            async with model.sizing:
                if record.on_gpu and not model.best_dtype:
                    await self._find_footprint(worker, model, identity.best_dtype)
                model.best_dtype = model.best_dtype or identity.best_dtype
        self._pools.adjust_limits()
        self._pools.weigh()
        self._changes.announce()
        await self._changes.until(lambda: any(model.best_dtype for model in pool.models))

    async def load(self, worker: WorkerHandle) -> WorkerReady:
        """Load and warm the worker, and say how much it can take."""
        pool, stage = self._pools[worker.id.pool], worker.id.stage
        await self._load_any(worker, pool)
        probed = await self._changes.until(lambda: [m for m in pool.models if stage in m.probed])
        if not worker.startup.warm:
            await self._warm_up(worker, min(probed, key=lambda m: m.id not in worker.models), False)
        if stage is Stage.DENOISER:
            return await self._prepare_denoiser(worker, pool.models[0])
        slots = max(model.config.max_batch_size for model in pool.models)
        if stage is Stage.ENCODER:
            return WorkerReady(worker.id, slots)
        degrees = 1, max(model.config.degrees[1] for model in pool.models)
        return await self._open_to_peers(
            worker, WorkerReady(worker.id, slots, DECODE_TOKENS), degrees
        )

    async def probe(self, model: Deployment) -> None:
        """Hand small requests from stage to stage, on whichever workers there come to be."""
        model.probe_work[next(iter(model.route))] = {}
        await self._changes.until(lambda: model.best_dtype)
        for pool in self._pools.of(model):
            while pool.id.stage not in model.probed and not model.opened.done():
                await self._probe_in(pool, model)

    async def _probe_in(self, pool: Pool, model: Deployment) -> None:
        def free() -> list[WorkerHandle]:
            return [
                w for w in pool.staying if w.state >= WorkerState.LOADING and not w.startup.probing
            ]

        worker, *_ = await self._changes.until(free)
        worker.startup.probing = model
        worker.spawn(self._probe_on, pool, model)
        await self._changes.until(lambda: all(w.startup.probing is not model for w in pool.staying))

    async def _probe_on(self, worker: WorkerHandle, pool: Pool, model: Deployment) -> None:
        try:
            await self._warm_up(worker, model, first=True)
        except WorkerRaised as raised:
            if isinstance(raised.error, CannotSplit):
                model.refuse(raised.error)
            # A worker that has only this model is replaced, and may have better luck elsewhere.
            elif pool.models == [model] or isinstance(raised.error, DevicePoisoned | StartError):
                raise
            else:
                model.refuse(StartError(f"{worker.id} could not load it: {raised.detail}"))
        if model not in pool.models:  # It has failed elsewhere meanwhile.
            worker.forget(model)
        worker.startup.probing = None
        self._changes.announce()

    async def _find_footprint(self, worker: WorkerHandle, model: Deployment, dtype: str) -> None:
        asked = (
            model.checkpoint,
            replace(model.config.options, best_dtype=dtype),
            model.default_size,
        )
        model.footprint = await self._call(
            worker, "sizing the model", Worker.footprint, *asked, once=True
        )
        if reason := model.footprint.why_unknown:
            problem = "%s is placed by its weights alone, since a run without them failed: %s"
            log.warning(problem, model.name, reason)

    async def _load_any(self, worker: WorkerHandle, pool: Pool) -> None:
        """Load the weights that the pool's models share. The rest comes with a model's work."""
        known = [model for model in pool.models if model.best_dtype]
        for model in (models := sorted(known, key=lambda model: not model.opened.done())):
            worker.startup.first_model = model
            try:
                await self._load(worker, model, once=False)
            except WorkerRaised as raised:
                if model is models[-1] or isinstance(raised.error, StartError):
                    raise
            else:
                weights = ", ".join(worker.startup.weights) or "no weights"
                return log.info("%s loaded %s", worker.id, weights)

    async def _load(self, worker: WorkerHandle, model: Deployment, once: bool) -> None:
        if spec := worker.load_spec(model):
            worker.startup.weights = await self._call(
                worker, "loading", Worker.load, spec, once=once
            )
            worker.note_loaded(model)

    async def _warm_up(self, worker: WorkerHandle, model: Deployment, first: bool) -> None:
        stage, route = worker.id.stage, list(model.route)
        await self._load(worker, model, once=first)
        if not worker.ready:
            node = self._placement.nodes[self._placement.devices[worker.id].node]
            busy = [w for w in self._neighbours(node.id) if w.id.stage is stage or w.ready]
            worker.set_threads(max(1, int(node.cores) // len(busy)))
        size = model.default_size if model.footprint else None
        asked = model.id, model.probe_work[stage], model.probe_results, first, size
        works, found = await self._call(worker, "warming up", Worker.warm_up, *asked, once=first)
        worker.startup.warm = True
        if first:
            if found.capabilities and not model.probe_results.capabilities and not model.why_whole:
                _log_limits(found.capabilities)
            model.probe_results = found
            model.probe_work |= dict.fromkeys(route[route.index(stage) + 1 :][:1], works)
            model.probed.add(stage)

    async def _prepare_denoiser(self, worker: WorkerHandle, model: Deployment) -> WorkerReady:
        config, able, slots, tokens = model.config, model.capabilities, 1, None
        if not able.why_not_interleave:
            assert worker.startup.identity
            learned = self._pools.batch_sizes.get(model, worker.startup.identity)
            slots, tokens = (
                config.max_batch_size,
                await worker.client.call(Worker.batch_size, learned),
            )
        if config.parallel != 1 and not model.ways:
            model.ways = await self._call(worker, "warming up", Worker.find_ways, once=True)
            if model.ways.why_none:
                log.warning("--parallel does nothing for %s: %s", model.name, model.ways.why_none)
        if config.compile:
            await self._call(worker, "warming up", Worker.start_compiling, able)
        ready = WorkerReady(worker.id, slots, tokens, can_pause=not able.why_not_resume)
        degrees = config.degrees if model.ways and model.ways.names else (1, 1)
        return await self._open_to_peers(worker, ready, degrees)

    async def _open_to_peers(
        self, worker: WorkerHandle, ready: WorkerReady, degrees: tuple[int, int]
    ) -> WorkerReady:
        if degrees[1] == 1:
            return ready
        worker.startup.address = await self._call(worker, "warming up", Worker.open_to_peers)
        return replace(ready, degrees=degrees, node=self._placement.devices[worker.id].node)

    def _neighbours(self, node: str) -> list[WorkerHandle]:
        return [*map(self._pools.worker, self._placement.on_node(node))]

    async def _call(
        self,
        worker: WorkerHandle,
        doing: str,
        method: Method[*Ts, T],
        *args: *Ts,
        once: bool = False,
    ) -> T:
        """What is done only `once` for a model does not count as the pool's start-up time."""
        began, record = time.monotonic(), worker.startup
        try:
            async with asyncio.timeout(self._timeout):
                return await worker.client.call(method, *args)
        except TimeoutError:
            problem = f"it was still {doing} after {self._timeout:g} s (--start-timeout)"
            raise WorkerRaised(StartError(problem)) from None
        finally:
            record.seconds += 0 if once else time.monotonic() - began
            self._changes.announce()


def _log_limits(capabilities: Capabilities) -> None:
    if capabilities.why_not_resume:
        log.warning("samples cannot be resumed: %s", capabilities.why_not_resume)
    if capabilities.why_not_interleave:
        log.warning("a denoiser takes one sample at a time: %s", capabilities.why_not_interleave)
