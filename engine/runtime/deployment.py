"""One model in the pools, and what its probes have found out."""

import asyncio
import secrets
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from dispatch import PoolDispatcher
from dispatch.cluster.placement import CONTEXT_BYTES, HEADROOM, Needs, Placement
from dispatch.messages import PoolId, Stage
from engine.config.model import ModelConfig
from engine.requests.request import Request
from engine.worker.protocol import LoadSpec
from stages.checkpoint import DECODER, ENCODER, Checkpoint, stage_of
from stages.checkpoint.blocks import WINDOW_BLOCKS
from stages.checkpoint.dtypes import parse_dtype
from stages.checkpoint.weight_files import QUANTIZED
from stages.moderation.policy import Moderation
from stages.probe.results import Capabilities, DefaultSize, Footprint, ProbeResults, Ways
from stages.runtime.process import GPU
from stages.work import Work

WIDENING_BYTES = 0.5e9
"""A GGUF or fp8 layer is assumed to need this much for its widened weight while it computes."""
MODERATOR_FACTOR = 2.5
"""A moderator is assumed to need this many times its files, which may hold 16-bit weights."""
CPU_SHARE = 2 / 3
"""On a CPU, weights that stream get this share of their memory, and activations the rest."""


@dataclass(eq=False)
class Deployment:
    """`Startup` fills in what is learned about the model. It is used on the engine's event loop."""

    config: ModelConfig
    checkpoint: Checkpoint
    keys: Mapping[str, str] = field(default_factory=dict)
    """A digest of each component that could be shared. Equal content gives an equal key."""
    why_whole: str | None = None
    """Why the pipeline is served whole. It is None for one that is cut into stages."""
    moderation: Moderation | None = None

    id: str = field(default_factory=lambda: secrets.token_hex(8))
    """Workers know the model by this, since its name can later go to another model."""
    replaces: "Deployment | None" = None
    at_rest: bool = False
    """Its jobs are held back, so that its replacement can have its last workers' devices."""
    route: dict[Stage, PoolId] = field(default_factory=dict)
    probe_results: ProbeResults = field(default_factory=ProbeResults)
    ways: Ways | None = None
    """How its denoisers can share a step. Only `--parallel` has that found out."""
    best_dtype: str | None = None
    """The best dtype of its denoisers' device, once a denoiser has reported it."""
    footprint: Footprint | None = None
    """It is set together with `best_dtype`, if that device is a GPU."""
    offloaded: dict[Stage, float] = field(default_factory=dict)
    """For each pool that cannot hold all its weights, the bytes of them that a worker may hold."""
    first_limits: Mapping[Stage, float] = field(default_factory=dict)
    """`offloaded` began as this, and is lower while other programs hold more of the devices."""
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
        return default_size(self.config)

    def again(self, config: ModelConfig) -> "Deployment":
        """Give a new deployment with other pools, which keeps what is known about the model."""
        known = self.checkpoint, self.keys, self.why_whole, self.moderation
        other = Deployment(config, *known, best_dtype=self.best_dtype, footprint=self.footprint)
        other.replaces = self.replaces
        return other

    def refuse(self, error: BaseException) -> None:
        """Fail the model's start. This does nothing once the model has served."""
        if not self.opened.done():
            self.opened.set_exception(error)

    def pool_key(self, stage: Stage) -> Hashable:
        """Models with the same key share the stage's pool."""
        parts = {name: key for name, key in self.keys.items() if stage_of(name) == stage}
        if not parts or stage in self.offloaded:
            return stage, self
        dtypes = parse_dtype(self.config.dtype)
        quantization = self.config.options.quantization_of
        content = [
            (name, key, dtypes.get(name, dtypes.get("", "auto")), quantization(name))
            for name, key in sorted(parts.items())
        ]
        usual = self.checkpoint.usual_dtype("bfloat16")
        return (
            stage,
            *content,
            usual,
            self.config.device,
            *sorted(self.config.resources(stage).items()),
        )

    def bare_needs(self, stage: Stage, placement: Placement) -> Needs:
        """Unless it is told otherwise, a pool runs on GPUs if the nodes that suit it have any."""
        resources = dict(self.config.resources(stage))
        span = self.config.gpus_per_denoiser if stage is Stage.DENOISER else 1
        told = resources.pop(
            "GPU", 1 if span > 1 else {"cpu": 0, "cuda": 1}.get(self.config.device)
        )
        gpu = placement.offers_gpu(resources) if told is None else bool(told)
        return Needs(gpu, resources, span=span)

    def likely_dtype(self, placement: Placement) -> str:
        """This stands for `best_dtype` until a denoiser has reported that."""
        return "bfloat16" if self.bare_needs(Stage.DENOISER, placement).gpu else "float32"

    def weight_bytes(self, stage: Stage, best_dtype: str) -> dict[Hashable, float]:
        """Give the weights on one worker of the stage. Shared components have equal keys."""
        shares = dict.fromkeys(self.stages[stage], 1.0)
        if ENCODER in shares:
            # An encoder also holds the VAE's encoding half.
            shares.setdefault(Stage(DECODER), 0.5)
        return {
            (name, self.keys.get(name, self)): share * size
            for held, share in shares.items()
            for name, size in self.sizes_of(held, best_dtype).items()
        }

    def sizes_of(self, stage: Stage, best_dtype: str) -> dict[str, float]:
        """Give the bytes of the stage's own components, as far as they are on its first device."""
        span = self.config.gpus_per_denoiser if stage is Stage.DENOISER else 1
        # Each further GPU takes whole blocks, up to an equal share.
        return {
            name: min(size, size / span + (span - 1) * block) if "controlnet" not in name else size
            for name, (size, block) in self._measures(stage, best_dtype).items()
        }

    def window_bytes(self, stage: Stage, best_dtype: str) -> float:
        """Give the room through which the stage's own weights can be streamed."""
        blocks = (block for _, block in self._measures(stage, best_dtype).values())
        return WINDOW_BLOCKS * max(blocks, default=0)

    def least_bytes(self, stage: Stage, best_dtype: str, on_gpu: bool) -> float:
        window = max(self.window_bytes(held, best_dtype) for held in self.stages[stage])
        return window if on_gpu else window / CPU_SHARE

    def working_bytes(self, stage: Stage, streaming: bool = False) -> float:
        """What one worker of the stage needs on a GPU besides the model's weights."""
        held, config = self.stages[stage], self.config
        parts = (self.checkpoint.components[n] for s in held for n in self.checkpoint.weighted(s))
        extra = WIDENING_BYTES * any(part.quantizer == QUANTIZED for part in parts)
        if self.footprint:
            extra += sum(self.footprint.image_prompt_bytes.get(name, 0) for name in held)
        if self.moderation and Stage.DECODER in held:
            extra += MODERATOR_FACTOR * self.moderation.classifier.file_bytes
        if Stage.DENOISER in held:
            extra += config.lora_cache_mb * 2**20 if config.lora or config.lora_dir else 0
            extra += self.footprint.controlnet_bytes if self.footprint and not streaming else 0
            # The process that compiles needs room too, and would find none left.
            if streaming and config.compile:
                extra += CONTEXT_BYTES + self.window_bytes(stage, "bfloat16")
        # A worker runs one stage at a time, and weights that stream give way to a fused one.
        peak = max(self._activations(name) for name in ([stage] if streaming else held))
        return CONTEXT_BYTES + extra + peak

    def memory_limits(self, stage: Stage, on_gpu: bool) -> dict[str, float]:
        """Give the bytes of weights that a worker may hold while it runs each of its stages."""
        if (limit := self.offloaded.get(stage)) is None:
            return {}
        if not on_gpu:
            return dict.fromkeys(map(str, self.stages[stage]), CPU_SHARE * limit)
        more = {
            held: self._activations(held) - self._activations(stage) for held in self.stages[stage]
        }
        return {str(held): limit - max(size, 0) for held, size in more.items()}

    def _activations(self, stage: Stage) -> float:
        return HEADROOM * self.footprint.activations.get(stage, 0) if self.footprint else 0

    def _measures(self, stage: Stage, best_dtype: str) -> dict[str, tuple[float, float]]:
        """Give the bytes of each of the stage's components, and those of its largest block."""
        measures, options = {}, self.config.options
        usual = self.checkpoint.usual_dtype(self.best_dtype or best_dtype)
        for name in self.checkpoint.weighted(stage):
            # The footprint also knows of a VAE that stays in float32.
            seen = self.footprint.dtypes[name] if self.footprint and stage == DECODER else usual
            part = self.checkpoint.components[name]
            size = options.weight_bytes(name, part, options.dtype_of(name, seen))
            measures[name] = float(size), size * part.contents.largest_block
        return measures

    def device_name(self, on_gpu: bool) -> str:
        """A worker that was given a GPU must use it, or fail to start."""
        return "cpu" if not on_gpu else GPU if self.config.device == "auto" else self.config.device

    def load_spec(self, stage: Stage, on_gpu: bool) -> LoadSpec:
        """An encoder on a CPU must give a denoiser on a GPU the dtype that it expects."""
        assert self.best_dtype
        options = replace(self.config.options, best_dtype=self.best_dtype)
        limits = self.memory_limits(stage, on_gpu)
        options = replace(options, device=self.device_name(on_gpu), memory_limits=limits)
        stages, whole = frozenset(map(str, self.stages[stage])), bool(self.why_whole)
        moderation = self.moderation if DECODER in stages else None
        return LoadSpec(self.id, self.checkpoint, stages, options, whole, self.keys, moderation)


def default_size(config: ModelConfig) -> DefaultSize:
    told = Request.parse({}, config.default).settled()
    return DefaultSize(told.width, told.height, told.num_frames)
