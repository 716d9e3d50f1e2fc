"""Ray workers that are forked from a process which has imported torch and diffusers already.

Those imports would otherwise be most of the tests' time. Ray starts a stand-in, which lives as long
as the forked worker and takes it along when it dies. Such a worker is not the server's descendant,
so tests of what becomes of processes do without this.
"""

import atexit
import ctypes
import fcntl
import functools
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

ADDRESS = "TESTS_FORK_ADDRESS"
PR_SET_PDEATHSIG = 1


@functools.cache
def environment():
    """The variables that make a server's workers start this way."""
    address = f"triptych-tests-{os.urandom(8).hex()}"
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(f"\0{address}")
        listener.listen(64)
        command = [sys.executable, "-P", __file__, str(listener.fileno())]
        parent = subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[listener.fileno()])
    atexit.register(parent.stdin.close)
    return {ADDRESS: address, "RAY_RUNTIME_ENV_HOOK": "tests.forking.hook"}


def hook(runtime_env):
    return {**runtime_env, "py_executable": f"{sys.executable} -I -S {__file__}"}


def _stand_in(arguments):
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as line:
        line.connect(f"\0{os.environ[ADDRESS]}")
        order = json.dumps([arguments, dict(os.environ), os.getcwd()])
        socket.send_fds(line, [order.encode()], [0, 1, 2])
        line.recv(1)


def _serve(listener):
    gc.disable()
    import diffusers
    import peft  # noqa: F401
    import transformers

    diffusers.DiffusionPipeline, diffusers.AutoencoderKL, diffusers.FluxPipeline  # noqa: B018
    transformers.AutoTokenizer, transformers.AutoImageProcessor  # noqa: B018
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    # Its input closes when the tests end, however they do.
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        line, _ = listener.accept()
        if not os.fork():
            listener.close()
            return _become_worker(line)
        line.close()


def _become_worker(line):
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    order, streams, *_ = socket.recv_fds(line, 2**20, 3)
    # The kernel kills it when the stand-in's end closes, even if it is frozen.
    fcntl.fcntl(line, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(line, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(line, fcntl.F_SETFL, os.O_ASYNC)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
    sys.argv, variables, folder = json.loads(order)
    os.setpgid(0, 0)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables)
    sys.path[:0] = filter(None, variables.get("PYTHONPATH", "").split(os.pathsep))
    if "SIMULATED_GB" in variables:
        sys.path.append(os.path.dirname(os.path.dirname(__file__)))
        importlib.import_module("tests.simulated.device")
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    if sys.argv[1].isdigit():
        _serve(socket.socket(fileno=int(sys.argv[1])))
    else:
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        _stand_in(sys.argv[1:])
