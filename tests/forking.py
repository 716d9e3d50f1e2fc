"""Servers, commands and Ray workers that are forked from a process which has done its imports.

Those imports would otherwise be most of the tests' time. A stand-in is started in place of Python.
It passes signals on to the forked process, exits as that does, and takes it along when it is
killed. The forked process is not the stand-in's descendant, and has torch loaded, so tests of what
becomes of processes do without this.
"""

import atexit
import ctypes
import fcntl
import functools
import gc
import importlib
import json
import os
import pkgutil
import runpy
import select
import signal
import socket
import subprocess
import sys

ADDRESS = "TESTS_FORK_ADDRESS"
PR_SET_PDEATHSIG = 1
PYTHON = [sys.executable, "-I", "-S", __file__]
"""It stands for `python` in a command that has `environment()`."""

_ENVIRONMENT = {**os.environ, "OMP_NUM_THREADS": "1"}
"""It is taken before any test has changed a variable that a library reads on import."""


@functools.cache
def environment():
    """The variables that `PYTHON` needs, and that make a server's Ray workers start this way."""
    address = f"triptych-tests-{os.urandom(8).hex()}"
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(f"\0{address}")
        listener.listen(64)
        parent = subprocess.Popen(
            [sys.executable, "-P", __file__, str(listener.fileno())],
            stdin=subprocess.PIPE,
            pass_fds=[listener.fileno()],
            env=_ENVIRONMENT,
        )
    atexit.register(parent.stdin.close)
    return {ADDRESS: address, "RAY_RUNTIME_ENV_HOOK": "tests.forking.hook"}


def hook(runtime_env):
    return {**runtime_env, "py_executable": " ".join(PYTHON)}


def _stand_in(arguments):
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as line:
        line.connect(f"\0{os.environ[ADDRESS]}")
        order = json.dumps([arguments, dict(os.environ), os.getcwd()])
        socket.send_fds(line, [order.encode()], [0, 1, 2])
        pid = int(line.recv(16))
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda number, _: os.kill(pid, number))
        status = int(line.recv(16))
    os._exit(status if status >= 0 else 128 - status)


def _import_everything():
    """All but Ray, which reads its variables on import."""
    import diffusers
    import peft  # noqa: F401
    import transformers

    import engine
    import stages

    for package in (engine, stages):
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            if ".ray." not in module.name and not module.name.endswith(("build", "conversion")):
                importlib.import_module(module.name)
    for name in dir(diffusers):
        if name.endswith("Scheduler") or name.startswith(("StableDiffusion", "Flux", "Wan")):
            getattr(diffusers, name)
    for name in ("AutoTokenizer", "AutoImageProcessor", "CLIPTextModel", "T5EncoderModel"):
        getattr(transformers, name)


def _serve(listener):
    gc.disable()
    _import_everything()
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    # Its input closes when the tests end, however they do.
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        line, _ = listener.accept()
        if not os.fork():
            listener.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            order, streams, *_ = socket.recv_fds(line, 2**20, 3)
            if not (pid := os.fork()):
                return _become(line, streams, *json.loads(order))
            _report_exit(line, streams, pid)
        line.close()


def _report_exit(line, streams, pid):
    try:
        for stream in streams:
            os.close(stream)
        line.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    finally:
        os._exit(0)


def _become(line, streams, arguments, variables, folder):
    # The kernel kills it when the stand-in's end closes, even if it is frozen.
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
    sys.path.append(os.path.dirname(os.path.dirname(__file__)))
    if "SIMULATED_GB" in variables:
        importlib.import_module("tests.simulated.device")
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        return runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    sys.argv = arguments
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    if sys.argv[1].isdigit():
        _serve(socket.socket(fileno=int(sys.argv[1])))
    else:
        # Ray's workers die with the raylet. A test's thread may end before its server does.
        if sys.argv[1] != "-m":
            ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        _stand_in(sys.argv[1:])
