"""Starting Python processes as forks of one that has already done their imports.

Ray starts a worker by running a command. That command is a *stand-in*: this file, run as a script
that imports almost nothing. It gives the fork server its arguments, its environment and its
standard streams, and the server forks a process that takes them over. The stand-in then passes
signals on to that process, exits as it does, and takes it along if it is killed. If the server is
gone, the stand-in becomes an ordinary Python instead.
"""

import ctypes
import fcntl
import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

STAND_IN = [sys.executable, "-I", "-S", __file__]
"""It takes the place of `python` in a command whose environment has `ADDRESS`."""
ADDRESS = "FORK_SERVER_OF_TRIPTYCH"
PR_SET_PDEATHSIG = 1

Preload = Callable[[], Callable[[], None]]
"""It does the imports, and raises if a fork would not work. Each fork calls what it returns."""


@contextmanager
def fork_server(preload: Preload) -> Iterator[str]:
    """Give the server's address at once. Stand-ins wait there until `preload` has returned."""
    # Whoever can connect can run code, so the socket is in a folder that only this user can enter.
    with tempfile.TemporaryDirectory(prefix="triptych-") as folder:
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
            listener.bind(address := os.path.join(folder, "fork"))
            listener.listen(socket.SOMAXCONN)
            arguments = str(listener.fileno()), preload.__module__, preload.__name__
            # A fork has only the thread that made it, so no library may start any on import.
            variables = {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"}
            server = subprocess.Popen(
                [sys.executable, "-P", __file__, *arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[listener.fileno()],
                env={**os.environ, **variables},
                process_group=0,  # A terminal's Ctrl-C does not reach it there.
            )
        with server:
            try:
                yield address
            finally:
                server.kill()


def works_in_a_fork(attempt: Callable[[], object]) -> bool:
    """Make the attempt in a fork, so that it leaves this process as it is."""
    if not (pid := os.fork()):
        try:
            attempt()
            os._exit(0)
        finally:
            os._exit(1)
    return not os.waitpid(pid, 0)[1]


def _stand_in(arguments: list[str]) -> None:
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as line:
        try:
            line.connect(os.environ[ADDRESS])
            order = json.dumps([arguments, dict(os.environ), os.getcwd()])
            socket.send_fds(line, [order.encode()], [0, 1, 2])
            pid = int(line.recv(16))
        except (OSError, ValueError):
            os.execv(sys.executable, [sys.executable, *arguments])
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda number, _: os.kill(pid, number))
        status = int(line.recv(16) or -signal.SIGKILL)
    os._exit(status if status >= 0 else 128 - status)


def _serve(listener: socket.socket, module: str, preload: str) -> None:
    gc.disable()
    after_fork = getattr(importlib.import_module(module), preload)()
    # A collection would write to every object, and so copy the memory that the forks share.
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    # Its input closes when the process that started it ends, however that does.
    while 0 not in select.select([listener.fileno(), 0], [], [])[0]:
        line, _ = listener.accept()
        # The first fork is a parent to the second, which so outlives the server.
        if not os.fork():
            listener.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            order, streams, *_ = socket.recv_fds(line, 2**20, 3)
            arguments, variables, folder = json.loads(order)
            if not (pid := os.fork()):
                return _take_over(line, streams, arguments, variables, folder, after_fork)
            for stream in streams:
                os.close(stream)
            with suppress(OSError):
                line.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
            os._exit(0)
        line.close()


def _take_over(
    line: socket.socket,
    streams: list[int],
    arguments: list[str],
    variables: dict[str, str],
    folder: str,
    after_fork: Callable[[], None],
) -> None:
    # The kernel kills this process when the stand-in's end closes, even if it is frozen.
    fcntl.fcntl(line, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(line, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(line, fcntl.F_SETFL, os.O_ASYNC)
    line.send(b"%d" % os.getpid())
    line.detach()
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.setpgid(0, 0)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables)
    sys.path[:0] = [*filter(None, variables.get("PYTHONPATH", "").split(os.pathsep))]
    after_fork()
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv = arguments
        runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    if sys.argv[1].isdigit():
        _serve(socket.socket(fileno=int(sys.argv[1])), *sys.argv[2:])
    else:
        # A worker of Ray, which is a script, must not outlive the raylet.
        if sys.argv[1] != "-m":
            ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        _stand_in(sys.argv[1:])
