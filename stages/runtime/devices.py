"""Choosing the device, and sharing its memory with other processes."""

import re
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch

from stages.errors import CheckpointError
from stages.runtime.faults import is_out_of_memory
from stages.runtime.process import GPU, has_gpu

T = TypeVar("T")

NEIGHBOUR_BYTES = 1e9
"""If more memory than this is in use outside our allocator, another process is using it.

Our own CUDA context takes less.
"""
ROOM_SECONDS = 3.0
"""Another process on the same GPU gets this long to pass its peak of memory."""
_DRIVER = Path("/proc/driver/nvidia/version")


def choose_device(name: str) -> torch.device:
    """Give the device with its index, as tensors report it. An unusable GPU is an error."""
    if name in ("auto", GPU, "cuda"):
        found = torch.accelerator.current_accelerator(check_available=True)
        if found and name in ("auto", GPU, found.type):
            name = found.type
        elif name != "auto" or has_gpu():
            raise CheckpointError(_why_no_gpu())
        else:
            name = "cpu"
    return torch.empty(0, device=name).device


def _why_no_gpu() -> str:
    version = re.search(r"\d+\.\d+[.\d]*", _DRIVER.read_text()) if _DRIVER.exists() else None
    driver = f"the NVIDIA driver is {version[0]}" if version else "no NVIDIA driver is loaded"
    build = f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
    return (
        f"torch cannot use the GPU: {driver}, and torch {torch.__version__} is built {build}; "
        "install a driver and a build of torch that suit each other, or pass --device cpu"
    )


def best_dtype(device: torch.device) -> str:
    if device.type == "cpu":
        return "float32"
    emulated = device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False)
    return "float16" if emulated else "bfloat16"


def runtime(device: torch.device) -> Any:
    """Give `torch.cuda`, or the corresponding module for another kind of device."""
    return torch.get_device_module(device)


def synchronize(device: torch.device) -> None:
    runtime(device).synchronize(device)


def timed(device: torch.device, action: Callable[[], object], waits: bool = False) -> float:
    """Give the seconds of the action.

    On a CPU, the time that other programs took is left out, unless the action itself `waits`.
    """
    clock = time.thread_time if device.type == "cpu" and not waits else time.perf_counter
    synchronize(device)
    began = clock()
    action()
    synchronize(device)
    return clock() - began


def release_memory(device: torch.device) -> None:
    """Free torch's cached memory, which no other process on the GPU could otherwise use."""
    if device.type != "cpu":
        runtime(device).empty_cache()


def is_shared(device: torch.device) -> bool:
    """Say whether another process holds memory on this GPU."""
    if device.type == "cpu":
        return False
    free, total = runtime(device).mem_get_info(device)
    return bool(total - free - runtime(device).memory_reserved(device) > NEIGHBOUR_BYTES)


def with_second_try(device: torch.device, attempt: Callable[[], T]) -> T:
    """If the GPU's memory runs out, free our cache, wait for other processes, and try again.

    A failed attempt must leave no state behind that would affect the second one.
    """
    try:
        return attempt()
    except Exception as error:
        if device.type == "cpu" or not is_out_of_memory(error):
            raise
        traceback.clear_frames(error.__traceback__)
    release_memory(device)
    before, deadline = runtime(device).mem_get_info(device)[0], time.monotonic() + ROOM_SECONDS
    while is_shared(device) and time.monotonic() < deadline:
        if runtime(device).mem_get_info(device)[0] > before:
            break
        time.sleep(0.02)
    return attempt()
