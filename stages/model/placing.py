"""Putting loaded modules on their devices: whole, spread over several GPUs, or offloaded."""

import contextlib
import math
from collections.abc import Iterator, Mapping

import torch

from stages.checkpoint import DENOISER, stage_of
from stages.errors import CheckpointError
from stages.features.compiling.units import repeated_blocks
from stages.features.offloading import spreading
from stages.features.offloading.offloader import Offloader
from stages.features.offloading.weights import bytes_of
from stages.options import Options

HOST = torch.device("cpu")


class Placer:
    """Knows where one model's weights are. Only for the thread that runs the model."""

    def __init__(self, device: torch.device, options: Options, denoises: bool) -> None:
        self.offloader = Offloader(device, options.memory_limits) if options.memory_limits else None
        self.elsewhere: dict[torch.nn.Module, torch.device] = {}
        """These blocks are on a denoiser's further GPUs."""
        self._bytes_elsewhere = 0
        self._device, self._options = device, options
        self._gpus = spreading.further_gpus(device, options.gpus_per_denoiser) if denoises else []

    @property
    def is_plain(self) -> bool:
        """Say whether every weight is on the one device all the time."""
        return not (self.offloader or self._gpus)

    @property
    def resident_bytes(self) -> int | None:
        """Give the bytes on the devices now, or None if nothing is offloaded. For any thread."""
        return self.offloader.resident_bytes + self._bytes_elsewhere if self.offloader else None

    @contextlib.contextmanager
    def loading(self, quantizing: bool = False) -> Iterator[torch.device]:
        """Load one component within this, onto the device that it gives."""
        host = self.offloader and self.offloader.host
        with host.loading(keep_casts=not quantizing) if host else contextlib.nullcontext():
            yield self._device if self.is_plain else HOST

    def place(self, modules: Mapping[str, torch.nn.Module]) -> None:
        if self._gpus:
            self._spread([m for name, m in modules.items() if _is_spread(name)])
        for name, module in modules.items():
            if self.offloader:
                self.offloader.adopt(name, module)
            elif self._gpus:
                spreading.move_to(module, self._device)

    def wrap_blocks(self) -> None:
        for block, gpu in self.elsewhere.items():
            spreading.compute_on(block, gpu, self._device)

    def can_compile(self, module: torch.nn.Module) -> bool:
        """Compiled code takes all its weights at once, and on the first device."""
        together = not self.offloader or self.offloader.holds_together(module)
        return together and self.elsewhere.keys().isdisjoint(module.modules())

    def _spread(self, denoisers: list[torch.nn.Module]) -> None:
        sizes = [sum(map(bytes_of, module.parameters())) for module in denoisers]
        limit = self._options.memory_limits.get(DENOISER, math.inf)
        share = min(1 / (1 + len(self._gpus)), limit / sum(sizes))
        for module, size in zip(denoisers, sizes, strict=True):
            if not (blocks := repeated_blocks(module)):
                name = type(module).__name__
                raise CheckpointError(f"--gpus-per-denoiser: diffusers names no blocks of {name}")
            self.elsewhere |= spreading.spread(blocks, self._gpus, share * size)
        self._bytes_elsewhere = sum(bytes_of(w) for b in self.elsewhere for w in b.parameters())


def _is_spread(name: str) -> bool:
    return stage_of(name) == DENOISER and "controlnet" not in name
