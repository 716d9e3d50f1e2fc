"""The plan, carried out on Ray's logical GPUs."""

import pytest
import ray
from ray.util.placement_group import remove_placement_group

from dispatch.messages import Stage
from dispatch.placement import place
from engine.cluster import private_ray
from engine.pool import Pool, reserve_gpus


@pytest.fixture(scope="module", autouse=True)
def eight_gpus():
    with private_ray(num_gpus=8):
        yield


@pytest.mark.parametrize("gpus", [8, 6, 4, 2, 1, 0])
def test_workers_share_a_gpu_exactly_where_the_plan_says(gpus):
    plan = place(dict(zip(Stage, (1, 4, 1), strict=True)), gpus)
    group = reserve_gpus(plan)
    pool = Pool(plan, group)
    try:
        asked = [m.actor.__ray_call__.remote(lambda _: ray.get_gpu_ids()) for m in pool.members]
        given = [tuple(ids) for ids in ray.get(asked, timeout=120)]
    finally:
        pool.close()
        if group:
            remove_placement_group(group)

    assert {len(ids) for ids in given} == {min(gpus, 1)}
    planned = [placement.gpu for placement in plan]
    assert [given.index(ids) for ids in given] == [planned.index(gpu) for gpu in planned]
