"""A loaded model: the weights of some stages, and what all its samples share."""

import functools
import logging
import traceback
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import TypeVar, cast

import torch

from stages.checkpoint import DENOISER, ENCODER, Checkpoint, stage_of
from stages.features.attention import AUTO, AttentionChooser, set_attention_backend
from stages.features.compiling.blocks import Compiler
from stages.features.compiling.requests import CannotCompile
from stages.features.compiling.units import find_units
from stages.features.graphs import Graphs
from stages.features.ip_adapters import IpAdapters
from stages.features.layout import lay_out_for_processor
from stages.features.linears import Linears
from stages.features.lora import Adapters
from stages.features.offloading.weights import bytes_of
from stages.features.parallel.peers import Peers
from stages.features.step_cache import StepCache
from stages.model import derived
from stages.model.component_cache import ComponentCache
from stages.model.controlnets import ControlNets
from stages.model.interceptors import Interceptors
from stages.model.loading import choose_dtypes, load_pipeline
from stages.model.model_state import ModelStates
from stages.model.modular import ModularInterceptors
from stages.model.placing import Placer
from stages.options import Options, parse_step_cache
from stages.recipe import Recipe
from stages.runtime.devices import choose_device
from stages.runtime.faults import is_out_of_memory
from stages.runtime.process import BUILDING_MODULES
from stages.runtime.progress import ProgressCounter
from stages.runtime.randomness import Randomness

log = logging.getLogger(__name__)

T = TypeVar("T")


class Model:
    """Owns one pipeline's modules, and every lasting change to them.

    `__init__` makes those changes in one order, and a new feature takes its place there. What
    differs between samples, such as LoRAs, is swapped in and out by `ModelStates` instead, and what
    differs between passes is set by `stages.batching.forward`.
    Only the thread that runs the model may use it, except where a method says otherwise.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        stages: Collection[str],
        options: Options,
        cache: ComponentCache | None = None,
        keys: Mapping[str, str] | None = None,
        progress: ProgressCounter | None = None,
    ) -> None:
        """The components that `keys` names are taken from the `cache`, if it has them."""
        cache = cache or ComponentCache()
        Randomness.give_back()
        self.stages, self.options = frozenset(stages), options
        self.device = choose_device(options.device)
        self.dtypes = choose_dtypes(checkpoint, options, self.device)
        self.id, self.peers = "", cast(Peers | None, None)
        """A worker that can share calls sets these. Its peers know the model by that id."""
        self.prompt_cache = cache.prompt_cache(options.prompt_cache_bytes)

        # 1. Load. The modules of other stages stay on the meta device.
        self.placer = placer = Placer(self.device, options, DENOISER in stages)
        with BUILDING_MODULES:
            parts = checkpoint, stages, self.device, options
            pipeline = load_pipeline(*parts, cache, keys or {}, placer)
            own = placer if DENOISER in stages else None
            self.controlnets = ControlNets(options, self.dtypes["controlnet"], self.device, own)
        modules = {n: m for n, m in pipeline.components.items() if isinstance(m, torch.nn.Module)}
        denoisers = {n: m for n, m in modules.items() if stage_of(n) == DENOISER in stages}

        # 2. Choose layouts, places and attention. This goes by the layers' exact classes, which
        # step 3 changes.
        nets = self.controlnets.modules
        for name, module in (modules | nets).items():
            in_float32 = self.dtypes.get("controlnet" if name in nets else name) == "float32"
            if self.device.type == "cpu" and in_float32:
                lay_out_for_processor(module, copying=placer.is_plain)
        placer.place(modules | nets)
        self.attention = None
        if options.attention_backend == AUTO:
            self.attention = AttentionChooser(denoisers, self.device)
        elif options.attention_backend:
            for name, module in denoisers.items():
                set_attention_backend(module, name, options.attention_backend)

        # 3. Intercept the calls at which the pipeline is cut.
        kind = ModularInterceptors if checkpoint.modular else Interceptors
        self.interceptors = kind(pipeline, self.device)

        # 4. Clone the modules for adapters to be loaded into, while no `forward` is replaced yet.
        self.adapters = Adapters(pipeline, modules, options.lora_cache_bytes, self.device)
        dtype = getattr(torch, self.dtypes["controlnet"])
        self.ip_adapters = IpAdapters(pipeline, modules, options, self.device, dtype)

        # 5. Give the denoisers' linear layers their LoRA slots. They never change again.
        self.linears = Linears(denoisers.values(), self.adapters.slots)

        # 6. Wrap the blocks. A step cache goes outside, so that it skips compiled code too.
        self.compiler, step_cache = None, None
        held = {name: module for name, module in modules.items() if stage_of(name) in stages}
        if options.compile and (units := find_units(held, self.device, bool(options.step_cache))):
            whole = [unit for unit in units if placer.can_compile(unit.module)]
            self.compiler = Compiler(whole, self.linears, self.device, options.compile_dir)
            if any(not (unit in whole or unit.optional) for unit in units):
                self.compiler.give_up(CannotCompile("it is on another GPU, or streamed in parts"))
            if not denoisers:  # Only a denoiser has probes to wait for.
                self.compiler.start()
        placer.wrap_blocks()
        if denoisers and options.step_cache:
            step_cache = StepCache(denoisers, *parse_step_cache(options.step_cache))

        # 7. Note the state that every sample starts from.
        self.states = ModelStates(modules, self.device, step_cache)

        # 8. Intercept the added ControlNets. They get none of steps 4 to 7.
        for name, net in nets.items():
            self.interceptors.add_module(name, net)
        # 9. Count the blocks that run, for the worker's progress counter.
        if progress:
            progress.listen(self.interceptors.modules.values())
        on_gpu = self.device.type != "cpu"
        self.graphs = Graphs(self.device) if options.cuda_graphs and on_gpu else None
        if self.graphs and not placer.is_plain:
            log.warning("--cuda-graphs is off, as a graph needs all weights in place on one GPU")
            self.graphs = None
        self.pins_copies = options.pinned_copies and on_gpu
        self._derived = functools.lru_cache(64)(self._derive)

    def _derive(self, recipe: Recipe) -> Interceptors:
        pipeline = derived.build(self.interceptors.pipeline, recipe, self.controlnets.by_name)
        if recipe.ip_adapters and ENCODER in self.stages:
            vars(pipeline).update(self.ip_adapters.components(recipe.ip_adapters[0][0]))
        return self.interceptors.of(pipeline)

    def interceptors_for(self, recipe: Recipe) -> Interceptors:
        """Give the interceptors of the recipe's pipeline. Any thread may call this."""
        if not (recipe.pipeline or recipe.scheduler or recipe.ip_adapters):
            return self.interceptors
        chosen = recipe.pipeline, recipe.scheduler, recipe.scheduler_options, recipe.controlnets
        first = tuple((name, 1.0) for name, _ in recipe.ip_adapters[:1])
        return self._derived(Recipe(*chosen, ip_adapters=first))

    def prepare(self, recipe: Recipe) -> object:
        """Load all that the recipe needs, on any thread. It stays while the result is kept."""
        self.interceptors_for(recipe)
        nets = self.controlnets.hold(recipe.controlnets)
        return nets, self.adapters.choose(recipe), self.ip_adapters.choose(recipe.ip_adapters)

    def making_room(self, attempt: Callable[[], T], repeatable: bool = True) -> T:
        """If the device's memory runs out, have offloaded weights give way, and try again."""
        while True:
            try:
                return attempt()
            except Exception as error:
                offloader = self.placer.offloader
                if not (offloader and is_out_of_memory(error)):
                    raise
                traceback.clear_frames(error.__traceback__)
                if not (offloader.give_way() and repeatable):
                    raise

    @property
    def weights(self) -> dict[str, int]:
        return weights_of([self])


def weights_of(models: Iterable[Model]) -> dict[str, int]:
    """Give the bytes of the parameters that are loaded, by component."""
    sizes: Counter[str] = Counter()
    for name, module in {pair for model in models for pair in model.interceptors.modules.items()}:
        sizes[name] += sum(bytes_of(weight) for weight in module.parameters() if not weight.is_meta)
    return dict(sorted((+sizes).items()))
