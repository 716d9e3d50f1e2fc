"""A sample's state on the shared modules, in a form that another worker can put in place."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from stages.features.lora import Adapted
from stages.model.model import Model
from stages.model.model_state import ModelState
from stages.recipe import Lora, Recipe


class PortableLoras(NamedTuple):
    loras: tuple[Lora, ...]
    in_slots: bool

    @classmethod
    def of(cls, adapted: Adapted | None) -> "PortableLoras | None":
        if not adapted:
            return None
        pairs = zip(adapted.stack.loras, adapted.scales, strict=True)
        return cls(tuple(replace(lora, scale=scale) for lora, scale in pairs), bool(adapted.slots))

    def on(self, model: Model) -> Adapted | None:
        """Load them, unless the model has them."""
        adapted = model.adapters.choose(Recipe(loras=self.loras))
        return adapted._replace(slots=None) if adapted and not self.in_slots else adapted


class PortableState(NamedTuple):
    processors: dict[int, Any]
    """These attention processors are not the model's own."""
    decoder_dtypes: tuple[torch.dtype, ...]
    autocast: bool
    autocast_dtype: torch.dtype
    loras: PortableLoras | None
    threads: int
    ip_adapters: tuple[tuple[str, float], ...]

    @classmethod
    def of(cls, model: Model, state: ModelState, members: int) -> "PortableState":
        """On a CPU, the team's `members` divide the cores that their leader has."""
        pairs = enumerate(zip(state.processors, model.states.initial.processors, strict=True))
        swapped = {place: now for place, (now, own) in pairs if now is not own}
        plain = state.decoder_dtypes, state.autocast, state.autocast_dtype
        threads = max(1, torch.get_num_threads() // members)
        worn = state.image_prompts
        ip_adapters = tuple(zip(worn.stack.names, worn.scales, strict=True)) if worn else ()
        return cls(swapped, *plain, PortableLoras.of(state.adapters), threads, ip_adapters)

    @contextlib.contextmanager
    def in_place(self, model: Model) -> Iterator[None]:
        """No other state may be in place."""
        initial = model.states.initial
        processors = tuple(self.processors.get(i, own) for i, own in enumerate(initial.processors))
        adapters = self.loras.on(model) if self.loras else None
        worn = adapters, model.ip_adapters.choose(self.ip_adapters)
        model.states.enter(ModelState(processors, *self[1:4], initial.cache, *worn))
        try:
            with with_threads(self.threads), torch.inference_mode():
                yield
        finally:
            model.states.leave()


@contextlib.contextmanager
def with_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
