"""Recognising the errors that come from the device or its memory, and not from the request."""

import re

import torch

# cuDNN finds no engine when the GPU has no room for any engine's workspace.
_NO_MEMORY = re.compile(
    r"out of memory|can't allocate|_ALLOC_FAILED|bad_alloc|unable to find an engine", re.IGNORECASE
)
_DEVICE = re.compile(r"(CUDA|HIP|cuDNN|NCCL) (driver )?error|Triton Error \[CUDA\]")
_STICKY = re.compile(r"illegal|device-side assert|launch failure|misaligned address|ECC error")
"""CUDA documents that a process cannot compute after these errors, so they need no test."""


def is_out_of_memory(error: BaseException) -> bool:
    """Only the GPU's allocator raises a special class. Other libraries raise a `RuntimeError`."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and bool(_NO_MEMORY.search(str(error)))


def poisons_device(error: BaseException) -> bool:
    """Say whether the process can no longer compute. Many device errors spoil only one call."""
    if not isinstance(error, RuntimeError) or is_out_of_memory(error):
        return False
    if not (isinstance(error, torch.AcceleratorError) or _DEVICE.match(str(error))):
        return False
    return bool(_STICKY.search(str(error))) or not _still_computes()


def _still_computes() -> bool:
    try:
        device = torch.accelerator.current_accelerator() or "cpu"
        return bool(torch.ones(2, device=device).sum().item() == 2)
    except RuntimeError as error:
        return is_out_of_memory(error)


def raise_if_grave(error: Exception) -> None:
    """Raise the error again if memory ran out or the device is broken.

    This is for code that tries something and reads any other error as "that does not work".
    """
    if poisons_device(error) or is_out_of_memory(error):
        raise error
