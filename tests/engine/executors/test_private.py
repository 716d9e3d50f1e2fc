"""Ray still has the private names that the executor uses, and they mean the same."""

import psutil
import pytest
import ray
from ray._private import services

from engine.executors.ray import private
from engine.executors.ray.cluster import private_ray


@pytest.fixture(scope="module", autouse=True)
def started():
    with private_ray():
        yield


def test_the_node_stays_on_loopback():
    assert services.get_node_ip_address() == ray.nodes()[0]["NodeManagerAddress"] == "127.0.0.1"


def test_neither_a_monitor_nor_a_dashboard_is_started():
    commands = [" ".join(child.cmdline()) for child in psutil.Process().children()]

    assert any("gcs_server" in command for command in commands)
    assert not [c for c in commands if "/monitor.py" in c or "/dashboard.py" in c]


def test_the_raylet_is_found():
    assert psutil.Process(private.raylet_pid()).name() == "raylet"


def test_free_resources_are_given_by_node():
    [node] = ray.nodes()

    assert private.available_resources_per_node()[node["NodeID"]]["CPU"] == node["Resources"]["CPU"]
