"""A loaded model: the weights of some stages, and what all its samples share."""

import functools
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

import torch

from stages.checkpoint import DENOISER, Checkpoint, stage_of
from stages.features.compiling.blocks import Compiler
from stages.features.lora import Adapters
from stages.features.step_cache import StepCache
from stages.model import derived
from stages.model.component_cache import ComponentCache
from stages.model.controlnets import load_controlnet
from stages.model.interceptors import Interceptors
from stages.model.loading import choose_dtypes, load_pipeline
from stages.model.model_state import ModelStates
from stages.model.modular import ModularInterceptors
from stages.options import Options, parse_step_cache
from stages.recipe import Recipe
from stages.runtime.devices import choose_device
from stages.runtime.randomness import Randomness


class Model:
    def __init__(
        self,
        checkpoint: Checkpoint,
        stages: Collection[str],
        options: Options,
        component_cache: ComponentCache | None = None,
        keys: Mapping[str, str] | None = None,
    ) -> None:
        """The components that `keys` names are taken from the `component_cache`, if it has them."""
        component_cache = component_cache or ComponentCache()
        Randomness.give_back()
        self.stages = frozenset(stages)
        self.options = options
        self.device = choose_device(options.device)
        pipeline = load_pipeline(
            checkpoint, stages, self.device, options, component_cache, keys or {}
        )
        self.interceptors = (ModularInterceptors if checkpoint.modular else Interceptors)(
            pipeline, self.device
        )
        modules = self.interceptors.modules
        self.adapters = Adapters(self.interceptors.pipeline, modules, options.lora_cache_bytes)
        denoisers = {n: m for n, m in modules.items() if stage_of(n) == DENOISER in self.stages}
        self.compiler, step_cache = None, None
        # In this order, so that a cache that skips a block skips its kernel too.
        if denoisers and options.compile:
            self.compiler = Compiler(denoisers.values(), self.device, options.compile_dir)
        if denoisers and options.step_cache:
            step_cache = StepCache(denoisers, *parse_step_cache(options.step_cache))
        self.states = ModelStates(modules, self.device, step_cache)
        self.prompt_cache = component_cache.prompt_cache(options.prompt_cache_bytes)
        self.dtypes = choose_dtypes(checkpoint, options, self.device)
        device = self.device if DENOISER in self.stages else None
        self.controlnets = {
            name: load_controlnet(source, self.dtypes["controlnet"], device, options.allow_pickle)
            for name, source in options.controlnets
        }
        for index, net in enumerate(self.controlnets.values()):
            self.interceptors.add_module(f"controlnet_{index}", net)
        self._derived = functools.lru_cache(64)(
            lambda recipe: self.interceptors.of(
                derived.build(self.interceptors.pipeline, recipe, self.controlnets)
            )
        )

    def interceptors_for(self, recipe: Recipe) -> Interceptors:
        """Any thread may ask."""
        if not (recipe.pipeline or recipe.scheduler):
            return self.interceptors
        return self._derived(replace(recipe, loras=()))

    @property
    def weights(self) -> dict[str, int]:
        return weights_of([self])


def weights_of(models: Iterable[Model]) -> dict[str, int]:
    """Bytes of parameters really in memory, by component."""
    sizes: Counter[str] = Counter()
    for name, module in {pair for model in models for pair in model.interceptors.modules.items()}:
        sizes[name] += sum(_bytes(weight) for weight in module.parameters() if not weight.is_meta)
    return dict(sorted((+sizes).items()))


def _bytes(weight: torch.Tensor) -> int:
    """A quantized weight reports the size of what it stands for, and holds other tensors."""
    if not hasattr(weight, "__tensor_flatten__"):
        return weight.nbytes
    return sum(_bytes(getattr(weight, name)) for name in weight.__tensor_flatten__()[0])
