"""Telling apart the errors of a forward pass that are not simply the request's own."""

import re

import torch

_NO_MEMORY = re.compile(r"out of memory|can't allocate|_ALLOC_FAILED|bad_alloc", re.IGNORECASE)
_DEVICE = re.compile(r"(CUDA|HIP|cuDNN|NCCL) (driver )?error|Triton Error \[CUDA\]")


def is_out_of_memory(error: BaseException) -> bool:
    """Only the GPU's allocator has a class for it. Other libraries raise a `RuntimeError`."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and bool(_NO_MEMORY.search(str(error)))


def poisons_device(error: BaseException) -> bool:
    """After such an error, as an illegal memory access, the process may never compute again."""
    if not isinstance(error, RuntimeError) or is_out_of_memory(error):
        return False
    return isinstance(error, torch.AcceleratorError) or bool(_DEVICE.match(str(error)))


def raise_if_grave(error: Exception) -> None:
    """For code that takes any other error as a verdict on what it was trying."""
    if poisons_device(error) or is_out_of_memory(error):
        raise error
