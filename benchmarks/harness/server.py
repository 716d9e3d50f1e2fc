"""A real server in a process of its own, for benchmarks and tests."""

import os
import re
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import psutil


@dataclass(frozen=True)
class Server:
    url: str
    process: subprocess.Popen[str]
    banner: str

    @property
    def processes(self) -> list[psutil.Process]:
        return family_of(self.process)

    @contextmanager
    def frozen(self) -> Iterator[None]:
        """Stop all its processes for a while. Even idle, Ray's timers slow down a baseline."""
        with ExitStack() as thaw:
            for process in self.processes:
                with suppress(psutil.NoSuchProcess):
                    process.suspend()
                    thaw.callback(_resume, process)
            yield


def family_of(process: subprocess.Popen[Any]) -> list[psutil.Process]:
    """The process itself comes first."""
    root = psutil.Process(process.pid)
    return [root, *root.children(recursive=True)]


def processor_seconds(processes: Iterable[psutil.Process]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes if process.is_running())


def _resume(process: psutil.Process) -> None:
    with suppress(psutil.NoSuchProcess):
        process.resume()


@contextmanager
def running_server(
    *flags: object,
    prefix: Sequence[str] = (),
    python: Sequence[str] = (sys.executable,),
    command: str = "serve",
    **popen: Any,
) -> Iterator[Server]:
    """Run a server on a free port, and give it once its banner says that it is ready."""
    line = [*prefix, *python, "-m", f"launch.{command}", "--port", "0", *map(str, flags)]
    last = r"from the (broker)" if "--no-http" in flags else r"reference is at (http://\S+)/docs"
    with tempfile.TemporaryDirectory() as state:
        environment = {"XDG_STATE_HOME": state, **popen.pop("env", {})}
        with running(line, environment, stdout=subprocess.PIPE, **popen) as process:
            yield announced(process, last)


@contextmanager
def running(
    command: Sequence[str], environment: Mapping[str, str], **popen: Any
) -> Iterator[subprocess.Popen[str]]:
    with subprocess.Popen(
        command, text=True, env={**os.environ, **environment}, **popen
    ) as process:
        try:
            yield process
        finally:
            process.send_signal(signal.SIGTERM)
            try:
                process.wait(90)
            finally:
                process.kill()


def announced(process: subprocess.Popen[str], url_pattern: str) -> Server:
    assert process.stdout
    banner = ""
    for line in process.stdout:
        banner += line
        if url := re.search(url_pattern, line):
            return Server(url[1], process, banner)
    raise RuntimeError(f"the server exited with status {process.wait()}")


def free_port() -> int:
    """It is below the ports that the kernel hands out, so no other program gets it by chance."""
    while True:
        port = 20000 + secrets.randbelow(12000)
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
