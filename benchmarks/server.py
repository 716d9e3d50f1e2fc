"""A real server in a process of its own, for benchmarks and tests."""

import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import psutil


@dataclass(frozen=True)
class Server:
    url: str
    process: subprocess.Popen[str]
    banner: str

    @contextmanager
    def frozen(self) -> Iterator[None]:
        """Stop all its processes for a while. Even idle, Ray's timers slow down a baseline."""
        root = psutil.Process(self.process.pid)
        with ExitStack() as thaw:
            for process in (root, *root.children(recursive=True)):
                process.suspend()
                thaw.callback(process.resume)
            yield


@contextmanager
def running_server(*flags: object, prefix: Sequence[str] = (), **popen: Any) -> Iterator[Server]:
    """Run `launch.serve` on a free port, and give it once its banner says that it is ready."""
    command = [*prefix, sys.executable, "-m", "launch.serve", "--port", "0", *map(str, flags)]
    state = tempfile.TemporaryDirectory()
    environment = {"XDG_STATE_HOME": state.name, **popen.pop("env", {})}
    popen |= {"stdout": subprocess.PIPE, "text": True, "env": {**os.environ, **environment}}
    with state, subprocess.Popen(command, **popen) as process:
        try:
            assert process.stdout
            banner = ""
            for line in process.stdout:
                banner += line
                if url := re.search(r"reference is at (http://\S+)/docs", line):
                    break
            else:
                raise RuntimeError(f"the server exited with status {process.wait()}")
            yield Server(url[1], process, banner)
        finally:
            process.send_signal(signal.SIGTERM)
            try:
                process.wait(90)
            finally:
                process.kill()
