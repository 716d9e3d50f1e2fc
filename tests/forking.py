"""One fork server for the tests' servers, commands and Ray workers.

Their imports would otherwise be most of the tests' time. A forked process is not its stand-in's
descendant, and has torch loaded, so tests of what becomes of processes do without this.
"""

import atexit
import functools
import importlib
import os
import pkgutil
import shlex
from contextlib import ExitStack
from unittest import mock

from engine.executors.ray.fork_server import ADDRESS, STAND_IN, fork_server

PYTHON = STAND_IN

_ENVIRONMENT = dict(os.environ)
"""It is taken before any test has changed a variable that a library reads on import."""


@functools.cache
def environment():
    """The variables that `PYTHON` needs, and that make a server's Ray workers start this way."""
    atexit.register((stack := ExitStack()).close)
    with mock.patch.dict(os.environ, _ENVIRONMENT, clear=True):
        address = stack.enter_context(fork_server(import_everything))
    return {ADDRESS: address, "RAY_RUNTIME_ENV_HOOK": "tests.forking.hook"}


def hook(runtime_env):
    """This reaches the workers of a cluster too."""
    return {**runtime_env, "py_executable": shlex.join(PYTHON)}


def import_everything():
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
    return _add_simulated_device


def _add_simulated_device():
    if "SIMULATED_GB" in os.environ:
        importlib.import_module("tests.simulated.device")
