"""Devices, taken on Ray's logical GPUs."""

import asyncio

import pytest
import ray
from ray.util.placement_group import placement_group, remove_placement_group

from dispatch.cluster.placement import DeviceId
from engine.executors.ray.cluster import private_ray
from engine.executors.ray.executor import RayExecutor
from tests.serving import until


@pytest.fixture(scope="module", autouse=True)
def four_gpus():
    with private_ray(num_gpus=4):
        yield


@pytest.fixture
def executor():
    executor = RayExecutor()
    with executor.connected():
        yield executor
        asyncio.run(executor.reserve([], []))


def gpus(executor):
    [node] = asyncio.run(executor.nodes()).values()
    return node.gpus


def spawn(executor, *gpus):
    node = ray.get_runtime_context().get_node_id()
    return [asyncio.run(executor.spawn(DeviceId(node, gpu))) for gpu in gpus]


def given(workers):
    asked = [w.actor.__ray_call__.remote(lambda _: ray.get_gpu_ids()) for w in workers]
    return [tuple(ids) for ids in ray.get(asked, timeout=120)]


@pytest.mark.thorough
def test_workers_share_a_gpu_exactly_where_their_devices_do(executor):
    devices = [0, 1, 2, 1, 2, None]

    ids = given(spawn(executor, *devices))

    assert [len(one) for one in ids] == [1, 1, 1, 1, 1, 0]
    assert [ids.index(one) for one in ids] == [devices.index(device) for device in devices]


def test_another_programs_gpus_are_not_counted_and_ours_are_given_back(executor):
    theirs = placement_group([{"GPU": 1}])
    ray.get(theirs.ready(), timeout=120)
    given(workers := spawn(executor, 0))

    until(lambda: ray.available_resources().get("GPU") == 2)
    assert gpus(executor) == 3

    asyncio.run(executor.end(workers))
    asyncio.run(executor.reserve([], []))
    remove_placement_group(theirs)
    until(lambda: ray.available_resources().get("GPU") == 4)


def test_the_autoscaler_is_asked_for_a_mark_as_the_fraction_that_it_is(monkeypatch):
    """Rounded up to 1, nine workers would ask for nine nodes that have one such mark each."""
    asked, bundles = [], [{"GPU": 1, "accelerator_type:H100": 0.001}] * 9
    monkeypatch.setattr(
        "engine.executors.ray.executor.request_resources", lambda bundles: asked.extend(bundles)
    )

    with (cluster := RayExecutor("auto")).connected():
        asyncio.run(cluster.reserve([], bundles))

    assert asked == bundles
