"""Giving each sample its own state of diffusers' step caches, which keep it on the model."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import diffusers
import torch
from diffusers.hooks.hooks import StateManager

from stages.errors import CheckpointError
from stages.runtime.private import CACHE_CONTEXT, CACHE_STATES, HOOK_REGISTRY


@dataclass(eq=False)
class CacheState:
    """One sample's cache state. It never equals another's, so their calls are never joined."""

    contents: list[dict[str, Any]]
    contexts: list[Any]

    def snapshot(self) -> list[dict[str, Any]]:
        """The caches replace their tensors, but change their dicts in place."""
        return [{name: _copy(state) for name, state in part.items()} for part in self.contents]

    def restore(self, snapshot: list[dict[str, Any]]) -> None:
        for part, saved in zip(self.contents, snapshot, strict=True):
            part.update({name: _copy(state) for name, state in saved.items()})


class StepCache:
    """Enables a step cache on the denoisers, and swaps its state on the model's thread."""

    def __init__(self, denoisers: Mapping[str, Any], kind: str, amount: float) -> None:
        managers: dict[StateManager, None] = {}
        for name, module in denoisers.items():
            if not hasattr(module, "enable_cache"):
                raise CheckpointError(f"--step-cache: diffusers has none for this model's {name}")
            module.enable_cache(
                diffusers.FirstBlockCacheConfig(threshold=amount)
                if kind == "first_block"
                else diffusers.TaylorSeerCacheConfig(cache_interval=int(amount))
            )
            managers |= dict.fromkeys(_managers(module))
        self._managers = list(managers)

    def fresh(self) -> CacheState:
        return CacheState([{} for _ in self._managers], [None] * len(self._managers))

    def swap(self, old: CacheState, new: CacheState) -> None:
        old.contexts = [getattr(manager, CACHE_CONTEXT) for manager in self._managers]
        for manager, part, context in zip(self._managers, new.contents, new.contexts, strict=True):
            vars(manager).update({CACHE_STATES: part, CACHE_CONTEXT: context})


def _managers(module: torch.nn.Module) -> list[StateManager]:
    registries = (vars(layer).get(HOOK_REGISTRY) for layer in module.modules())
    hooks = (hook for registry in registries if registry for hook in registry.hooks.values())
    attributes = (value for hook in hooks for value in vars(hook).values())
    return [value for value in attributes if isinstance(value, StateManager)]


def _copy(state: Any) -> Any:
    clone = copy.copy(state)
    vars(clone).update({k: dict(v) for k, v in vars(state).items() if isinstance(v, dict)})
    return clone
