"""The one way to start or join Ray, making no connection that nobody asked for.

The server, the tests and the benchmarks all come through here.
"""

import atexit
import functools
import logging
import math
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
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path

import psutil
import ray

from engine.errors import StartError
from engine.executors.ray import private
from engine.executors.ray.reaper import reaped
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
    # Ray would run workers at 15, where any other busy program leaves them 3% of a core.
    "RAY_worker_niceness": "0",
    # Above this size, a batch of calls would take a detour through the object store.
    "RAY_max_direct_call_object_size": str(2**20),
    # On a busy machine these would end starts that are getting on.
    "RAY_worker_register_timeout_seconds": "600",
    "RAY_agent_register_timeout_ms": "300000",
    "RAY_raylet_start_wait_time_s": "300",
}

log = logging.getLogger(__name__)

_lock = threading.Lock()
_users = 0
_leftovers = ExitStack()
# Ray's processes die with the thread that started them, so that one lives as long as we do.
_ray_thread = ThreadPoolExecutor(1, "ray")


def private_ray(num_gpus: int | None = None) -> AbstractContextManager[None]:
    """Keep a Ray running on loopback, behind a token."""
    return _connected(lambda: _start(num_gpus))


def joined_ray(address: str) -> AbstractContextManager[None]:
    """Stay connected to a cluster, of which this machine must be a node."""
    return _connected(lambda: _join(address))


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
    """This may be nested. A Ray that the program itself connected to is never shut down."""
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
                with _leftovers:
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
    private.stay_on_loopback()
    try:
        with private.without_monitor_and_dashboard():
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
    # Once the raylet is dead, its agents spend a minute on telling the head, which is dead too.
    agents = psutil.Process(private.raylet_pid()).children()
    _leftovers.enter_context(reaped(agent.pid for agent in agents))
    _check_shared_memory()


def _check_shared_memory() -> None:
    wanted, there = ray.cluster_resources().get("object_store_memory", 0), _shared_memory()
    if there < wanted:
        log.warning(
            "/dev/shm has %d MB, so Ray's object store of %d MB is a file on disk, which is "
            "slower; in Docker, pass --shm-size=%dg",
            *(there / 2**20, wanted / 2**20, math.ceil(1.1 * wanted / 2**30)),
        )


def _shared_memory() -> int:
    return shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else 0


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
    """There is one for the life of the process, because Ray reads its token only once."""
    home = Path(tempfile.mkdtemp(prefix="triptych-ray-")).resolve()
    atexit.register(shutil.rmtree, home, ignore_errors=True)
    # Without this file, a head asks cloud metadata addresses which cloud it is on.
    (home / "ray_bootstrap_config.yaml").write_text("cluster_name: local\n")
    (home / "token").write_text(secrets.token_hex(32))
    return home
