"""Every private name of Ray that Triptych relies on. Each has a test in `test_private.py`."""

from contextlib import AbstractContextManager
from unittest import mock

from ray._private import ray_constants, worker
from ray._private.node import Node
from ray._private.state import available_resources_per_node

__all__ = ["available_resources_per_node"]


def stay_on_loopback() -> None:
    """Ray has a variable for this, but reads it only on import."""
    ray_constants.ENABLE_RAY_CLUSTER = False


def without_monitor_and_dashboard() -> AbstractContextManager[object]:
    """A private Ray has no use for these two processes, and `init` has no argument for them."""
    return mock.patch.multiple(Node, start_monitor=mock.DEFAULT, start_api_server=mock.DEFAULT)


def raylet_pid() -> int:
    assert worker.global_worker.node
    return int(worker.global_worker.node.all_processes["raylet"][0].process.pid)
