"""This process's memory as the kernel sees it: mapped files, and how much room there is."""

import ctypes
import mmap
from collections.abc import Iterable
from pathlib import Path

import psutil
import torch

MADV_PAGEOUT, MADV_POPULATE_READ = 21, 22
_CGROUP = Path("/sys/fs/cgroup")
_LIBC = ctypes.CDLL(None)


def span_of(tensor: torch.Tensor) -> range:
    """Give the addresses of a dense tensor's bytes."""
    return range(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes)


def pages_of(tensors: Iterable[torch.Tensor]) -> list[range]:
    """Give the whole pages that they lie in, with neighbours joined."""
    joined: list[range] = []
    for span in sorted(filter(None, map(span_of, tensors)), key=lambda span: span.start):
        start, stop = (
            span.start - span.start % mmap.PAGESIZE,
            span.stop + -span.stop % mmap.PAGESIZE,
        )
        if joined and start <= joined[-1].stop:
            last = joined.pop()
            start, stop = last.start, max(stop, last.stop)
        joined.append(range(start, stop))
    return joined


def advise(pages: Iterable[range], advice: int) -> None:
    """A kernel that lacks this advice refuses it, and pages then come and go on demand."""
    for span in pages:
        _LIBC.madvise(ctypes.c_void_p(span.start), ctypes.c_size_t(len(span)), advice)


def mapped_files() -> list[range]:
    """Give the addresses whose pages can be dropped, since a file has the same bytes."""
    maps = psutil.Process().memory_maps(grouped=False)
    clean = (m.addr.split("-") for m in maps if m.path.startswith("/") and not m.anonymous)
    return [range(int(start, 16), int(stop, 16)) for start, stop in clean]


def host_memory() -> tuple[int, int]:
    """Give the bytes that are available, and the total. A container may have a lower limit."""
    machine = psutil.virtual_memory()
    try:
        limit, used = (int((_CGROUP / f"memory.{n}").read_text()) for n in ("max", "current"))
        stat = dict(map(str.split, (_CGROUP / "memory.stat").read_text().splitlines()))
    except (OSError, ValueError):
        return machine.available, machine.total
    cached = int(stat["active_file"]) + int(stat["inactive_file"])
    return min(machine.available, limit - used + cached), min(machine.total, limit)
