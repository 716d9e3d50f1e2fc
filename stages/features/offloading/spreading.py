"""Spreading a denoiser's blocks over several GPUs, each of which computes with those that it has.

All else stays on the first GPU. A block on another gets its inputs from there and sends its result
back, since the model's own code may combine that with anything, such as a ControlNet's residual.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from stages.errors import CheckpointError
from stages.features.offloading.weights import bytes_of, rebuilt
from stages.runtime.devices import runtime
from stages.runtime.private import buffers_of, parameters_of, pytree


def further_gpus(first: torch.device, count: int) -> list[torch.device]:
    """Give the other GPUs of a denoiser that has `count` of them."""
    found = 0 if first.type == "cpu" else runtime(first).device_count() - first.index
    if count > max(found, 1):
        raise CheckpointError(f"--gpus-per-denoiser is {count}, but this worker has {found} GPUs")
    return [torch.device(first.type, first.index + offset) for offset in range(1, count)]


def spread(
    blocks: Sequence[torch.nn.Module], gpus: Sequence[torch.device], most: float
) -> dict[torch.nn.Module, torch.device]:
    """Move the last blocks to these GPUs, up to `most` bytes to each. Say where each one went."""
    places, waiting = {}, list(blocks)
    for gpu in reversed(gpus):
        room = most
        while waiting and (room := room - sum(map(bytes_of, waiting[-1].parameters()))) >= 0:
            move_to(block := waiting.pop(), gpu)
            places[block] = gpu
    return places


def move_to(module: torch.nn.Module, device: torch.device) -> None:
    """Move what is still on the host. `Module.to` would move all, and refuses some quantizers."""
    moved: dict[int, tuple[Any, Any]] = {}
    for layer in module.modules():
        for name, weight in parameters_of(layer).items():
            if weight is not None and weight.is_cpu:
                if id(weight) not in moved:
                    moved[id(weight)] = weight, rebuilt(weight, lambda tensor: tensor.to(device))
                parameters_of(layer)[name] = moved[id(weight)][1]
        for name, buffer in buffers_of(layer).items():
            if buffer is not None and buffer.is_cpu:
                buffers_of(layer)[name] = buffer.to(device)


def compute_on(block: torch.nn.Module, gpu: torch.device, first: torch.device) -> None:
    forward: Callable[..., Any] = block.forward

    @functools.wraps(forward)
    def elsewhere(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = _sent((args, kwargs), first, gpu)
        return _sent(forward(*args, **kwargs), gpu, first)

    vars(block)["forward"] = elsewhere


def _sent(value: Any, source: torch.device, target: torch.device) -> Any:
    def send(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(target) if tensor.device == source else tensor

    return pytree.tree_map_only(torch.Tensor, send, value)
