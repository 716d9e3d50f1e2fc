"""When waiting for a device is hopeless. Each GPU has 20 GB, so it holds one 12 GB denoiser."""

import pytest

from dispatch.cluster.feasibility import cannot_start, stranded, why_never_serves, why_not_resize
from dispatch.cluster.placement import Needs, Node, Placement
from dispatch.cluster.scaler import Scaler
from dispatch.cluster.sizing import Rules, Size
from dispatch.messages import Cause, PoolId, Stage, WorkerId, WorkerLost
from dispatch.scheduling.loads import Load

OLD, NEW = PoolId(Stage.DENOISER, "old"), PoolId(Stage.DENOISER, "new")


def scaler_with(gpus, sizes, weights=12e9):
    """Return a scaler that has placed what it could, in the order of `sizes`."""
    placement = Placement({pool: Needs(True, {}, weights) for pool in sizes})
    placement.set_nodes({"a": Node("a", "a", cores=8, room=100, gpus=gpus)})
    placement.memory["a", True] = 20e9
    scaler = Scaler(placement, Rules())
    for pool, size in sizes.items():
        scaler.resize(pool, size)
    scaler.decide({pool: Load(samples=1, coming=True) for pool in sizes}, now=0)
    return scaler


def why_not(scaler, can_grow):
    return why_never_serves(scaler, [NEW], can_grow, advise=lambda: "try float16")


def test_a_model_is_not_stranded_while_another_could_give_way():
    scaler = scaler_with(1, {OLD: Size(0, 1), NEW: Size(1, 1)})

    assert scaler.unplaced and not stranded(scaler, [NEW])
    assert why_not(scaler, can_grow=False) is None


def test_a_model_is_stranded_behind_a_pool_of_fixed_size():
    scaler = scaler_with(1, {OLD: Size(1, 1), NEW: Size(1, 1)})

    assert stranded(scaler, [NEW]) == [WorkerId(Stage.DENOISER, 1, "new")]
    assert "denoiser-0, denoiser-1 need 24 GB" in why_not(scaler, can_grow=False)


@pytest.mark.parametrize("can_grow", [False, True])
def test_a_model_too_large_for_the_gpus_gets_advice_even_if_nodes_may_join(can_grow):
    reason = why_not(scaler_with(1, {NEW: Size(1, 1)}, weights=30e9), can_grow)

    assert reason.endswith("need 30 GB, but their GPU has room for 20 GB; try float16")


def test_a_model_waits_for_a_gpu_only_where_nodes_may_join():
    scaler = scaler_with(0, {NEW: Size(1, 1)})

    assert why_not(scaler, can_grow=True) is None
    assert why_not(scaler, can_grow=False).startswith("no node has a GPU for denoiser-0")


def test_a_part_of_the_minimum_is_enough_only_where_nodes_may_join():
    scaler = scaler_with(1, {NEW: Size(2, 2)})

    assert why_not(scaler, can_grow=True) is None
    assert "need 24 GB" in why_not(scaler, can_grow=False)


@pytest.mark.parametrize(("other", "fits"), [(Size(0, 1), True), (Size(1, 1), False)])
def test_a_resize_may_count_on_the_devices_of_workers_that_can_give_way(other, fits):
    scaler = scaler_with(2, {OLD: other, NEW: Size(1, 1)})
    before = dict(scaler.placement.devices)

    refusal = why_not_resize(scaler, [NEW], {NEW: Size(2, 2)}, now=0)

    assert refusal is None if fits else refusal[0] == NEW and "need 24 GB" in refusal[1]
    assert scaler.placement.devices == before


@pytest.mark.parametrize(
    ("cause", "starts", "hopeless"),
    [(Cause.FAILED_TO_START, 1, True), (Cause.DIED, 2, False), (Cause.DIED, 3, True)],
)
def test_a_worker_is_given_up_after_an_error_or_three_deaths_once_every_node_was_tried(
    cause, starts, hopeless
):
    placement = scaler_with(1, {NEW: Size(1, 1)}).placement
    loss = WorkerLost(WorkerId(Stage.DENOISER, 0, "new"), cause)
    placement.note_loss(loss, ready=[], now=0)

    assert cannot_start(placement, loss, starts) == hopeless

    placement.nodes["b"] = Node("b", "b", cores=8, room=100, gpus=1)

    assert not cannot_start(placement, loss, starts)
