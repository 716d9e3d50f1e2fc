"""Having some processes killed once this one has ended, however it ends."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterable, Iterator

_PROGRAM = """
import contextlib, signal, sys
sys.stdin.read()
for descriptor in sys.argv[1:]:
    with contextlib.suppress(OSError):
        signal.pidfd_send_signal(int(descriptor), signal.SIGKILL)
"""


@contextlib.contextmanager
def reaped(pids: Iterable[int]) -> Iterator[None]:
    """Descriptors name the processes, so another process that reuses an id is never killed."""
    descriptors = []
    for pid in pids:
        with contextlib.suppress(OSError):
            descriptors.append(os.pidfd_open(pid))
    command = [sys.executable, "-I", "-S", "-c", _PROGRAM, *map(str, descriptors)]
    # In a session of its own, where a terminal's Ctrl-C does not reach it.
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, pass_fds=descriptors, start_new_session=True
    ):
        for descriptor in descriptors:
            os.close(descriptor)
        yield
