"""Choosing a denoiser's attention backend: by its name, or by trying those that are installed."""

import logging
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch

from stages.errors import CheckpointError, one_line
from stages.runtime.devices import timed
from stages.runtime.faults import raise_if_grave
from stages.runtime.private import ATTENTION_BACKEND
from stages.runtime.tensors import agree, rounds_coarsely

log = logging.getLogger(__name__)

AUTO = "auto"
CANDIDATES = (
    "_flash_3",
    "flash",
    "_native_cudnn",
    "_native_flash",
    "_native_efficient",
    "xformers",
)
"""These compute attention exactly, and download nothing."""
CLEAR_GAIN = 1.02
"""A backend must be this much faster than the best so far, to take its place."""


def set_attention_backend(module: Any, name: str, backend: str) -> None:
    # Diffusers silently skips the processors that cannot take a backend.
    if not _processors(module):
        raise CheckpointError(f"--attention-backend: diffusers has no choice for this {name}")
    try:
        module.set_attention_backend(backend)
    except (ValueError, RuntimeError) as error:
        raise CheckpointError(f"--attention-backend: {one_line(error)}") from None


class AttentionChooser:
    """Owns the fastest right backend for each kind of call. Only for the model's thread.

    The choice is made for each kind, since a backend may refuse masks or gain only at some sizes.
    """

    def __init__(self, denoisers: Mapping[str, Any], device: torch.device) -> None:
        self.chosen: dict[Hashable, str | None] = {}
        """None stands for diffusers' own choice."""
        self._modules = {name: module for name, module in denoisers.items() if _processors(module)}
        self._device = device
        self._in_place: dict[str, str | None] = dict.fromkeys(self._modules)

    def prepare(self, name: str, kind: Hashable, trial: Callable[[], Any] | None) -> None:
        """Put the backend for this kind of call in place. `trial` makes one, if that is safe."""
        if name in self._modules:
            if kind not in self.chosen and trial:
                self.chosen[kind] = self._fastest(name, trial)
                log.info("%s uses the attention backend %s", name, self.chosen[kind] or "native")
            self._put(name, self.chosen.get(kind))

    def _fastest(self, name: str, trial: Callable[[], Any]) -> str | None:
        self._put(name, None)
        expected, best, least = trial(), None, timed(self._device, trial)
        tolerance = 0.02 if rounds_coarsely(expected) else 1e-4
        for backend in CANDIDATES:
            try:
                self._put(name, backend)
                if not agree(trial(), expected, tolerance):
                    continue
                if (seconds := timed(self._device, trial)) * CLEAR_GAIN < least:
                    best, least = backend, seconds
            except Exception as error:
                # It is not installed, or does not take this call.
                raise_if_grave(error)
        return best

    def _put(self, name: str, backend: str | None) -> None:
        if backend != self._in_place[name]:
            if backend:
                self._modules[name].set_attention_backend(backend)
            else:
                for processor in _processors(self._modules[name]):
                    setattr(processor, ATTENTION_BACKEND, None)
            self._in_place[name] = backend


def _processors(module: Any) -> list[Any]:
    found = (getattr(layer, "processor", None) for layer in module.modules())
    return [processor for processor in found if hasattr(processor, ATTENTION_BACKEND)]
