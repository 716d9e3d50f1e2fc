"""Setting up a process that runs a model."""

import ctypes
import gc
import os
import signal
import threading
from pathlib import Path

from stages.runtime.notices import divert_warnings

GPU = "gpu"
"""As a device's name, it stands for any accelerator that torch can use."""

BUILDING_MODULES = threading.RLock()
"""Hold this lock to build modules, because loaders patch `torch.nn.Module` for all threads."""

PR_SET_PDEATHSIG = 1
M_TRIM_THRESHOLD, M_TOP_PAD, M_MMAP_THRESHOLD = -1, -2, -3


def set_library_defaults() -> None:
    """Set variables that torch and transformers read on import. The user's own values stay."""
    # On a GPU, transformers would download kernels in place of its layers. That fails offline,
    # and runs code that nobody asked for.
    os.environ.setdefault("USE_HUB_KERNELS", "0")
    # Torch's threads would spin for milliseconds while they wait for a thread that has lost its
    # core to another program.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "5000")
    # Memory that is cached in fixed segments can seldom be freed for other processes on the GPU.
    if "PYTORCH_ALLOC_CONF" not in os.environ:
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")


def has_gpu() -> bool:
    """Say whether this process can see an NVIDIA GPU, without importing torch."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not hidden and any(Path("/dev").glob("nvidia[0-9]*"))


def die_with_parent() -> None:
    """Have Linux kill this process when its parent ends. That works even if it is frozen."""
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


def collect_seldom() -> None:
    """Collect garbage less often, since that takes a third of the time of importing diffusers."""
    gc.set_threshold(100_000, 20, 100)


def keep_freed_memory() -> None:
    """Make `malloc` keep freed memory.

    Otherwise each step returns its activations to the system, and gets them back page by page.
    """
    for setting, megabytes in ((M_MMAP_THRESHOLD, 32), (M_TRIM_THRESHOLD, 128), (M_TOP_PAD, 64)):
        ctypes.CDLL(None).mallopt(setting, megabytes * 2**20)


def quieten_libraries() -> None:
    """Silence the libraries: their warnings quote prompts, and their progress bars hide ours."""
    import diffusers
    import transformers

    for library in (diffusers, transformers):
        library.utils.logging.disable_default_handler()
        library.utils.logging.disable_progress_bar()
    divert_warnings()
