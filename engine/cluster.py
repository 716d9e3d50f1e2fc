"""The one way to start Ray: private, on loopback, with a token, and making no connection out.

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
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import ray
from ray._private import ray_constants

_QUIET = {
    # Bookkeeping for a dashboard that is off, and spare workers, would take time from the models.
    "RAY_task_events_report_interval_ms": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    # These are 100 ms by default. Workers are placed once, so nothing waits on the reports.
    "RAY_raylet_report_resources_period_milliseconds": "1000",
    "RAY_raylet_check_gc_period_milliseconds": "1000",
    "RAY_local_fs_monitor_interval_ms": "1000",
    # A call that fails puts its error in both results, of which only the header is read.
    "RAY_IGNORE_UNHANDLED_ERRORS": "1",
}

_lock = threading.Lock()
_users = 0
# Ray's processes die with the thread that started them, so that one lives as long as we do.
_ray_thread = ThreadPoolExecutor(1, "ray")


@contextmanager
def private_ray(num_gpus: int | None = None) -> Iterator[None]:
    """Keep a local Ray running. Uses nest, and a Ray that the program started is left to it."""
    global _users
    with _lock:
        ours = _users > 0 or not ray.is_initialized()
        if ours and not _users:
            _start_uninterrupted(num_gpus)
        _users += ours
    try:
        yield
    finally:
        with _lock:
            _users -= ours
            if ours and not _users:
                ray.shutdown(wait_for_processes=True)


def _start_uninterrupted(num_gpus: int | None) -> None:
    started = _ray_thread.submit(_start, num_gpus)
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
    os.environ.update(
        RAY_USAGE_STATS_ENABLED="0",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        RAY_AUTH_MODE="token",
        RAY_AUTH_TOKEN_PATH=str(_private_home() / "token"),
        # Where `pip install --user` put Ray itself is otherwise derived from HOME.
        PYTHONUSERBASE=site.getuserbase(),
    )
    for name, value in _QUIET.items():
        os.environ.setdefault(name, value)
    # RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER keeps Ray on loopback, but this process read it on import.
    ray_constants.ENABLE_RAY_CLUSTER = False
    os.environ["HOME"] = str(_private_home())
    try:
        ray.init(
            address="local",
            num_gpus=num_gpus,
            include_dashboard=False,
            logging_level=logging.ERROR,
            runtime_env={"env_vars": {"HOME": home}},
        )
    finally:
        os.environ["HOME"] = home


@functools.cache
def _private_home() -> Path:
    """One for the life of the process, because Ray reads its token only once."""
    home = Path(tempfile.mkdtemp(prefix="triptych-ray-")).resolve()
    atexit.register(shutil.rmtree, home, ignore_errors=True)
    # Without this file, a head asks cloud metadata addresses which cloud it is on.
    (home / "ray_bootstrap_config.yaml").write_text("cluster_name: local\n")
    (home / "token").write_text(secrets.token_hex(32))
    return home
