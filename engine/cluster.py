"""The one way to start or join Ray, making no connection that nobody asked for.

The server, the tests and the benchmarks all come through here.
"""

import atexit
import functools
import logging
import os
import secrets
import shutil
import signal
import site
import socket
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from unittest import mock

import ray
from ray._private import ray_constants
from ray._private.node import Node

from engine.errors import StartError
from stages.errors import one_line

_ALWAYS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # A call that fails puts its error in both results, of which only the header is read.
    "RAY_IGNORE_UNHANDLED_ERRORS": "1",
}
_QUIET = {
    # Bookkeeping for a dashboard that is off, and spare workers, would take time from the models.
    "RAY_task_events_report_interval_ms": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    # These are 100 ms by default. Workers are seldom placed, so little waits on the reports.
    "RAY_raylet_report_resources_period_milliseconds": "1000",
    "RAY_raylet_check_gc_period_milliseconds": "1000",
    "RAY_local_fs_monitor_interval_ms": "1000",
}

_lock = threading.Lock()
_users = 0
# Ray's processes die with the thread that started them, so that one lives as long as we do.
_ray_thread = ThreadPoolExecutor(1, "ray")


def private_ray(num_gpus: int | None = None) -> AbstractContextManager[None]:
    """Keep a Ray running on loopback, behind a token."""
    return _connected(lambda: _start(num_gpus))


def joined_ray(address: str) -> AbstractContextManager[None]:
    """Stay connected to a cluster, of which this machine must be a node."""
    return _connected(lambda: _join(address))


def cluster_has_gpus() -> bool:
    return bool(ray.cluster_resources().get("GPU"))


def node_environment() -> dict[str, str]:
    """The variables for Ray's own processes, when it is we who start them."""
    return {
        **{name: os.environ.get(name, value) for name, value in _QUIET.items()},
        **_ALWAYS,
        "HOME": str(_private_home()),
        # Where `pip install --user` put Ray itself is otherwise derived from HOME.
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN_PATH": str(_private_home() / "token"),
    }


@contextmanager
def _connected(connect: Callable[[], None]) -> Iterator[None]:
    """Uses nest, and a Ray that the program itself connected to is left to it."""
    global _users
    with _lock:
        ours = _users > 0 or not ray.is_initialized()
        if ours and not _users:
            _connect_uninterrupted(connect)
        _users += ours
    try:
        yield
    finally:
        with _lock:
            _users -= ours
            if ours and not _users:
                ray.shutdown(wait_for_processes=True)


def _connect_uninterrupted(connect: Callable[[], None]) -> None:
    started = _ray_thread.submit(connect)
    try:
        started.result()
    except BaseException:
        # After Ctrl-C the start goes on, and what it starts must be stopped.
        _ray_thread.submit(ray.shutdown, wait_for_processes=True).result()
        raise
    if threading.current_thread() is threading.main_thread():
        # Ray's C++ code has put a handler in front, which reports SIGTERM as a crash.
        signal.signal(signal.SIGTERM, signal.getsignal(signal.SIGTERM))


def _start(num_gpus: int | None) -> None:
    home = os.path.expanduser("~")
    os.environ.update(node_environment(), RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
    # That variable keeps Ray on loopback, but this process read it on import.
    ray_constants.ENABLE_RAY_CLUSTER = False
    try:
        # A private Ray has no use for these two processes, and `init` has no argument for them.
        with mock.patch.object(Node, "start_monitor"), mock.patch.object(Node, "start_api_server"):
            ray.init(
                address="local",
                num_gpus=num_gpus,
                include_dashboard=False,
                logging_level=logging.ERROR,
                runtime_env={"env_vars": {"HOME": home}},
            )
    except Exception as error:  # Ray raises the bare class
        raise StartError(f"Ray did not start: {one_line(error)}") from error
    finally:
        os.environ["HOME"] = home


def _join(address: str) -> None:
    os.environ.update(_ALWAYS)
    try:
        if address != "auto":
            # Ray itself would go on trying for minutes.
            host, _, port = address.rpartition(":")
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        ray.init(address=address, logging_level=logging.ERROR)
    except (OSError, OverflowError, RuntimeError, ValueError) as error:
        reason = one_line(error.__cause__ or error)
        raise StartError(
            f"--ray-address: cannot join {address}, of which this machine must be a node: {reason}"
        ) from None


@functools.cache
def _private_home() -> Path:
    """One for the life of the process, because Ray reads its token only once."""
    home = Path(tempfile.mkdtemp(prefix="triptych-ray-")).resolve()
    atexit.register(shutil.rmtree, home, ignore_errors=True)
    # Without this file, a head asks cloud metadata addresses which cloud it is on.
    (home / "ray_bootstrap_config.yaml").write_text("cluster_name: local\n")
    (home / "token").write_text(secrets.token_hex(32))
    return home
