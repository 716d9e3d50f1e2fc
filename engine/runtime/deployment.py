"""One model in the pools, and what its probes have found out."""

import asyncio
import secrets
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from dispatch import PoolDispatcher
from dispatch.cluster.placement import CONTEXT_BYTES, HEADROOM
from dispatch.messages import PoolId, Stage
from engine.config.model import ModelConfig
from engine.requests.request import Request
from engine.worker.protocol import LoadSpec
from stages.checkpoint import DECODER, ENCODER, Checkpoint, stage_of
from stages.checkpoint.dtypes import parse_dtype
from stages.probe.results import Capabilities, DefaultSize, Footprint, ProbeResults
from stages.runtime.process import GPU
from stages.work import Work


@dataclass(eq=False)
class Deployment:
    """`Startup` fills in what is learned about the model. It is used on the engine's event loop."""

    config: ModelConfig
    checkpoint: Checkpoint
    keys: Mapping[str, str] = field(default_factory=dict)
    """A digest of each component that could be shared. Equal content gives an equal key."""
    why_whole: str | None = None
    """Why the pipeline is served whole. It is None for one that is cut into stages."""

    id: str = field(default_factory=lambda: secrets.token_hex(8))
    """Workers know the model by this, since its name can later go to another model."""
    route: dict[Stage, PoolId] = field(default_factory=dict)
    probe_results: ProbeResults = field(default_factory=ProbeResults)
    best_dtype: str | None = None
    """The best dtype of its denoisers' device, once a denoiser has reported it."""
    footprint: Footprint | None = None
    """It is set together with `best_dtype`, if that device is a GPU."""
    sizing: asyncio.Lock = field(default_factory=asyncio.Lock)
    """The denoiser that computes the footprint holds this lock."""
    probe_work: dict[Stage, Mapping[str, Work]] = field(default_factory=dict)
    """The input of each stage's probe. It is held here by value, so that it outlasts any node."""
    probed: set[Stage] = field(default_factory=set)
    opened: asyncio.Future[None] = field(default_factory=asyncio.Future)
    """It is done once the model serves, or is known never to."""

    @property
    def name(self) -> str:
        return self.config.name

    @property
    def capabilities(self) -> Capabilities:
        return self.probe_results.capabilities or Capabilities()

    @cached_property
    def stages(self) -> dict[Stage, frozenset[Stage]]:
        """Each stage that has a pool, with those whose weights its workers hold."""
        sizes = {} if self.why_whole else self.config.pool_sizes
        own = [stage for stage in Stage if stage is Stage.DENOISER or stage in sizes]
        fused = {Stage.DENOISER: set(Stage) - set(own)}
        return {stage: frozenset({stage, *fused.get(stage, ())}) for stage in own}

    def new_dispatcher(self) -> PoolDispatcher:
        sizes, config = self.config.pool_sizes, self.config
        encoders, denoisers, decoders = (
            sizes[stage].most if stage in sizes else 1 for stage in Stage
        )
        policies = config.model_dump(include={f"{stage}_policy" for stage in Stage})
        return PoolDispatcher(encoders, denoisers, decoders, config.dispatch_policy, **policies)

    @property
    def default_size(self) -> DefaultSize:
        told = Request.parse({}, self.config.default).settled()
        return DefaultSize(told.width, told.height, told.num_frames)

    def refuse(self, error: BaseException) -> None:
        """Fail the model's start. This does nothing once the model has served."""
        if not self.opened.done():
            self.opened.set_exception(error)

    def pool_key(self, stage: Stage) -> Hashable:
        """Models with the same key share the stage's pool."""
        parts = {name: key for name, key in self.keys.items() if stage_of(name) == stage}
        if not parts:
            return stage, self
        dtypes = parse_dtype(self.config.dtype)
        content = sorted((n, parts[n], dtypes.get(n, dtypes.get("", "auto"))) for n in parts)
        usual = self.checkpoint.usual_dtype("bfloat16")
        return (
            stage,
            *content,
            usual,
            self.config.device,
            *sorted(self.config.resources(stage).items()),
        )

    def weight_bytes(self, stage: Stage, best_dtype: str) -> dict[Hashable, float]:
        """Give the weights on one worker of the stage. Shared components have equal keys."""
        shares, options = dict.fromkeys(self.stages[stage], 1.0), self.config.options
        if ENCODER in shares:
            # An encoder also holds the VAE's encoding half.
            shares.setdefault(Stage(DECODER), 0.5)
        usual = self.checkpoint.usual_dtype(self.best_dtype or best_dtype)
        sizes: dict[Hashable, float] = {}
        for held, share in shares.items():
            for name in self.checkpoint.weighted(held):
                # The footprint also knows of a VAE that stays in float32.
                seen = self.footprint.dtypes[name] if self.footprint and held == DECODER else usual
                part, dtype = self.checkpoint.components[name], options.dtype_of(name, seen)
                size = options.weight_bytes(name, part, dtype)
                sizes[name, self.keys.get(name, self)] = share * size
        return sizes

    def working_bytes(self, stage: Stage) -> float:
        """What one worker of the stage needs on a GPU besides the model's weights."""
        held, config = self.stages[stage], self.config
        adapters = 0
        if Stage.DENOISER in held:
            adapters += config.lora_cache_mb * 2**20 if config.lora or config.lora_dir else 0
            adapters += self.footprint.controlnet_bytes if self.footprint else 0
        activations = self.footprint.activations if self.footprint else {}
        # A worker runs one stage at a time.
        peak = max(activations.get(name, 0) for name in held)
        return CONTEXT_BYTES + adapters + HEADROOM * peak

    def device_name(self, on_gpu: bool) -> str:
        """A worker that was given a GPU must use it, or fail to start."""
        return "cpu" if not on_gpu else GPU if self.config.device == "auto" else self.config.device

    def load_spec(self, stage: Stage, on_gpu: bool) -> LoadSpec:
        """An encoder on a CPU must give a denoiser on a GPU the dtype that it expects."""
        assert self.best_dtype
        options = replace(self.config.options, best_dtype=self.best_dtype)
        options = replace(options, device=self.device_name(on_gpu))
        stages, whole = frozenset(map(str, self.stages[stage])), bool(self.why_whole)
        return LoadSpec(self.id, self.checkpoint, stages, options, whole, self.keys)
