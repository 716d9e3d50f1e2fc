"""Setting up a process that runs a model."""

import ctypes
import gc
import signal
import warnings

PR_SET_PDEATHSIG = 1
M_TRIM_THRESHOLD, M_TOP_PAD, M_MMAP_THRESHOLD = -1, -2, -3


def die_with_parent() -> None:
    """The kernel sees to it, so it also works on a process that is frozen."""
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


def collect_seldom() -> None:
    """Importing diffusers makes so many objects that collections take a third of its time."""
    gc.set_threshold(100_000, 20, 100)


def keep_freed_memory() -> None:
    """Else every step's activations go back to the kernel, and come again page by page."""
    for setting, megabytes in ((M_MMAP_THRESHOLD, 32), (M_TRIM_THRESHOLD, 128), (M_TOP_PAD, 64)):
        ctypes.CDLL(None).mallopt(setting, megabytes * 2**20)


def quieten_libraries() -> None:
    """Their warnings quote prompts, and their progress bars would overwrite ours."""
    import diffusers
    import transformers

    for library in (diffusers, transformers):
        library.utils.logging.set_verbosity_error()
        library.utils.logging.disable_progress_bar()
    warnings.filterwarnings("ignore", module="diffusers|peft")
