"""State that a pipeline sets on what all samples share: the modules and the thread."""

import functools
from collections.abc import Callable, Mapping
from itertools import repeat
from typing import Any, NamedTuple

import torch

from stages.checkpoint import DECODER, DENOISER, stage_of
from stages.features.ip_adapters import ImagePrompts
from stages.features.lora import Adapted
from stages.features.step_cache import CacheState, StepCache
from stages.runtime.private import parameters_of


class ModelState(NamedTuple):
    processors: tuple[Any, ...]
    """These are the attention processors. PAG swaps them, and swaps back only if it finishes."""
    decoder_dtypes: tuple[torch.dtype, ...]
    """A float16 VAE is upcast for `decode`, and would stay so if that raised."""
    autocast: bool
    autocast_dtype: torch.dtype
    cache: CacheState | None
    adapters: Adapted | None
    image_prompts: ImagePrompts | None = None
    """Their processors are not among `processors`, which has those that they replace."""


class ModelStates:
    """Owns the state that is in place on the shared modules, and swaps each sample's in and out.

    Only the thread that runs the model may use it, because autocast is a setting of that thread.
    """

    def __init__(
        self, modules: Mapping[str, Any], device: torch.device, step_cache: StepCache | None = None
    ) -> None:
        self._step_cache = step_cache
        self._cache = step_cache.fresh() if step_cache else None
        self._adapters: Adapted | None = None
        self._image_prompts: ImagePrompts | None = None
        self._device_type = device.type
        denoisers = (module for name, module in modules.items() if stage_of(name) == DENOISER)
        layers = (m for module in denoisers for m in module.modules() if hasattr(m, "processor"))
        self._attention = [layer for layer in layers if hasattr(layer, "set_processor")]
        self._attributes = [vars(layer) for layer in self._attention]
        decoders = (module for name, module in modules.items() if stage_of(name) == DECODER)
        self._decoders = [module for module in decoders if list(module.parameters())]
        self._decoder_weights = [_first_weight(module) for module in self._decoders]
        self.initial = self.read()

    def for_new_sample(
        self, adapters: Adapted | None, image_prompts: ImagePrompts | None
    ) -> ModelState:
        cache = self._step_cache.fresh() if self._step_cache else None
        return self.initial._replace(cache=cache, adapters=adapters, image_prompts=image_prompts)

    def read(self) -> ModelState:
        # This runs three times in every step, and `getattr` on a module is slow.
        processors = tuple(map(dict.get, self._attributes, repeat("processor")))
        if not all(processors):
            # A processor that has weights is kept among the layer's submodules instead.
            processors = tuple(layer.processor for layer in self._attention)
        if self._image_prompts:
            replaced = self._image_prompts.stack.replaced
            processors = tuple(replaced.get(processor, processor) for processor in processors)
        return ModelState(
            processors,
            tuple([weight().dtype for weight in self._decoder_weights]),
            torch.is_autocast_enabled(self._device_type),
            torch.get_autocast_dtype(self._device_type),
            self._cache,
            self._adapters,
            self._image_prompts,
        )

    def enter(self, state: ModelState) -> None:
        """Put a sample's state in place. `leave` must follow, whatever happens in between."""
        self._change(self.initial, state)

    def leave(self) -> ModelState:
        """Put the initial state back, and give the state that the sample has left."""
        state = self.read()
        self._change(state, self.initial)
        return state

    def _change(self, old: ModelState, new: ModelState) -> None:
        if old == new:
            return
        if old.adapters != new.adapters:
            if old.adapters:
                old.adapters.take_off()
            if new.adapters:
                new.adapters.put_on()
            self._adapters = new.adapters
        if self._step_cache and old.cache and new.cache:
            self._step_cache.swap(old.cache, new.cache)
            self._cache = new.cache
        if old.image_prompts:
            old.image_prompts.take_off()
        if old.processors != new.processors:
            for layer, processor in zip(self._attention, new.processors, strict=True):
                if layer.processor is not processor:
                    layer.set_processor(processor)
        if new.image_prompts:
            new.image_prompts.put_on()
        self._image_prompts = new.image_prompts
        changes = zip(self._decoders, old.decoder_dtypes, new.decoder_dtypes, strict=True)
        for module, old_dtype, dtype in changes:
            if old_dtype != dtype:
                module.to(dtype=dtype)
        torch.set_autocast_enabled(self._device_type, new.autocast)
        torch.set_autocast_dtype(self._device_type, new.autocast_dtype)


def _first_weight(module: torch.nn.Module) -> Callable[[], Any]:
    """Offloading swaps the weight, and would fetch it for any lookup but `get`."""
    path, _, name = next(module.named_parameters())[0].rpartition(".")
    return functools.partial(parameters_of(module.get_submodule(path)).get, name)
