import itertools
import random
from collections import Counter

import pytest

from dispatch.cluster.cores import share_cores
from dispatch.cluster.placement import DeviceId, Needs, Node, Placement
from dispatch.messages import Cause, PoolId, Stage, WorkerId, WorkerLost

ENCODER, DENOISER, DECODER = Stage


def node(name, gpus=0, cores=8, room=100, **resources):
    return Node(name, name, cores, room, gpus, resources)


def placed(sizes, *nodes, gpu=False, **needs):
    placement = Placement({PoolId(stage): needs.get(stage, Needs(gpu)) for stage in Stage})
    placement.nodes = {node.id: node for node in nodes}
    for stage in (DENOISER, ENCODER, DECODER):
        for index in range(sizes[list(Stage).index(stage)]):
            placement.take(WorkerId(stage, index), 0)
    return placement


def where(placement, stage, field="node"):
    return [
        getattr(device, field)
        for worker, device in placement.devices.items()
        if worker.stage is stage
    ]


def settle(placement, now=0):
    """Move workers as the engine does, and give the number of moves."""
    for moves in range(100):
        if not (move := placement.better_device(now)):
            return moves
        (stage, _), device = move
        placement.devices[WorkerId(stage, max(w.index for w in placement.devices) + 1)] = device
        del placement.devices[
            placement.most_crowded([w for w in placement.devices if w.stage is stage])
        ]
    raise AssertionError("the workers never stop moving")


@pytest.mark.parametrize(
    ("gpus", "encoder", "denoisers", "decoder"),
    [
        (8, 4, [0, 1, 2, 3], 5),
        (6, 4, [0, 1, 2, 3], 5),
        (5, 4, [0, 1, 2, 3], 4),
        (4, 0, [0, 1, 2, 3], 1),
        (2, 0, [0, 1, 0, 1], 1),
        (1, 0, [0, 0, 0, 0], 0),
        (0, None, [None] * 4, None),
    ],
)
def test_denoisers_get_their_own_gpus_first(gpus, encoder, denoisers, decoder):
    placement = placed((1, 4, 1), node("a", gpus), gpu=bool(gpus))

    assert [where(placement, stage, "gpu") for stage in Stage] == [[encoder], denoisers, [decoder]]


def test_no_gpu_is_left_out_while_another_is_shared():
    for *sizes, gpus in itertools.product(range(4), range(1, 8), range(4), range(1, 10)):
        placement = placed(sizes, node("a", gpus), gpu=True)
        assert {device.gpu for device in placement.devices.values()} == set(
            range(min(gpus, sum(sizes)))
        )


def test_replicas_spread_over_the_nodes_and_a_head_without_cores_gets_none():
    placement = placed((2, 4, 2), node("head", 8, cores=0), node("a", 8), node("b", 8), gpu=True)

    assert [sorted(where(placement, stage)) for stage in Stage] == [[*"ab"], [*"aabb"], [*"ab"]]


def test_stages_keep_to_their_kind_of_node_and_a_worker_too_many_waits():
    nodes = node("cheap", 1, cores=0, l4=1), node("dear", 8, h100=2), node("plain")
    needs = {ENCODER: Needs(True, {"l4": 0.001}), DENOISER: Needs(True, {"h100": 1})}

    placement = placed((2, 3, 1), *nodes, **needs)

    assert [where(placement, stage) for stage in Stage] == [["cheap"] * 2, ["dear"] * 2, ["plain"]]
    reason = placement.explain_no_device(WorkerId(DENOISER, 2))
    assert reason.startswith("no node has a GPU and h100=1 for denoiser-2")


def test_a_node_takes_no_more_processes_than_its_memory_allows():
    assert len(placed((1, 50, 1), node("a", room=5)).devices) == 5


def test_a_node_that_joins_is_used():
    placement = placed((1, 2, 1), node("a"))
    assert settle(placement) == 0

    placement.nodes["b"] = node("b")

    assert settle(placement) == 2
    assert sorted(where(placement, DENOISER)) == ["a", "b"]


def test_a_node_under_back_off_is_the_last_resort_and_is_tried_ever_more_seldom():
    placement, worker = placed((0, 1, 0), node("a"), node("b")), WorkerId(DENOISER, 1)
    for now, seconds in [(0, 15), (100, 30), (200, 60)]:
        placement.back_off("b", PoolId(DENOISER), now)
        assert placement.take(worker, now).node == "a"
        assert placement.better_device(now + seconds - 1) is None
        assert placement.better_device(now + seconds) == (PoolId(DENOISER), DeviceId("b", None))
    assert placement.has_untried_device(worker)

    placement.back_off("a", PoolId(DENOISER), 250)

    assert not placement.has_untried_device(worker)
    assert placement.take(worker, 250).node == "b"


def test_a_replacement_returns_to_its_own_gpu():
    placement = placed((0, 4, 0), node("a", 8), gpu=True)
    del placement.devices[WorkerId(DENOISER, 0)]

    assert placement.take(WorkerId(DENOISER, 2), 0) == DeviceId("a", 2)


@pytest.mark.parametrize("seed", range(50))
def test_moving_ends_with_the_denoisers_evenly_spread_over_the_gpus(seed):
    rng = random.Random(seed)
    nodes = [node(name, rng.randint(1, 4), rng.choice([2, 64])) for name in "abc"]
    sizes = rng.randint(0, 3), rng.randint(1, 9), rng.randint(0, 3)
    placement = placed(sizes, nodes[0], gpu=True)
    placement.nodes = {node.id: node for node in nodes}

    settle(placement)

    loads = Counter(
        device for worker, device in placement.devices.items() if worker.stage is DENOISER
    )
    assert max(loads.values()) == -(-sizes[1] // sum(node.gpus for node in nodes))
    assert len(placement.devices) == sum(sizes)


def flux_on(gpus, budget=None):
    weights = zip(Stage, (9.8e9, 23.8e9, 0.17e9), strict=True)
    placement = Placement({PoolId(stage): Needs(True, {}, size) for stage, size in weights}, budget)
    placement.nodes, placement.memory = {"a": node("a", gpus)}, {("a", True): 25e9}
    return placement, [
        placement.take(WorkerId(stage, 0), 0) for stage in (DENOISER, DECODER, ENCODER)
    ]


def test_weights_that_cannot_fit_are_named_with_their_sizes():
    assert [device.gpu for device in flux_on(2)[1]] == [0, 1, 1]

    placement, devices = flux_on(1)

    assert devices[-1] is None
    message = placement.explain_no_device(WorkerId(ENCODER, 0))
    assert (
        "denoiser-0, decoder-0, encoder-0 need 33.8 GB, but their GPU has room for 25 GB" in message
    )


def test_a_budget_below_the_memory_is_the_limit_and_is_named():
    placement, devices = flux_on(2, budget=20e9)

    assert devices[0] is None
    assert "but --memory-budget is 20 GB" in placement.explain_no_device(WorkerId(DENOISER, 0))


def test_room_to_work_and_other_programs_memory_are_counted():
    placement, pool = Placement({}), PoolId(DENOISER)
    placement.needs[pool] = Needs(True, {}, 10e9, 3e9)
    placement.nodes, placement.memory = {"a": node("a", 1)}, {("a", True): 40e9}
    devices = [placement.take(WorkerId(DENOISER, index), 0) for index in range(4)]
    assert devices == [DeviceId("a", 0)] * 3 + [None]

    placement.note_free(devices[0], 30e9, contexts=3, now=0)

    assert placement.is_overfull(devices[0]) and not placement.forget_foreign(1000)
    placement.devices.clear()
    assert not placement.would_place(placement.needs, {pool: 3})
    assert not placement.forget_foreign(30)
    assert placement.forget_foreign(1000) and placement.would_place(placement.needs, {pool: 3})


def test_the_autoscaler_is_asked_for_each_gpu_once_and_only_while_a_worker_waits():
    placement, _ = flux_on(2)

    assert placement.demand([]) == []
    assert placement.demand([WorkerId(DENOISER, 1)]) == [{"GPU": 1}] * 3


def test_cores_are_divided_among_the_busy_workers():
    encoder, first, second = WorkerId(ENCODER, 0), WorkerId(DENOISER, 0), WorkerId(DENOISER, 1)

    assert share_cores(8, [first]) == {first: 8}
    assert share_cores(8, [encoder, first, second]) == {first: 3, second: 3, encoder: 2}
    assert share_cores(2, [encoder, first, second]) == {first: 1, second: 1, encoder: 1}
    assert str(second) == "denoiser-1"


def test_a_node_where_a_worker_could_not_start_is_avoided_until_one_starts_there():
    placement, worker = placed((0, 1, 0), node("a"), node("b")), WorkerId(DENOISER, 0)

    placement.note_loss(WorkerLost(worker, Cause.FAILED_TO_START, "no driver"), ready=[], now=0)

    assert placement.node_errors == {"a": "denoiser-0 could not start: no driver"}
    assert placement.take(worker, 1).node == "b"

    placement.note_ready(worker, DeviceId("a", None))

    assert not placement.node_errors
    assert placement.take(WorkerId(DENOISER, 1), 1).node == "a"


@pytest.mark.parametrize(
    ("cause", "neighbour_is_ready", "next_node"),
    [(Cause.SILENT, False, "b"), (Cause.SILENT, True, "a"), (Cause.DIED, False, "a")],
)
def test_a_node_is_avoided_by_every_pool_if_its_last_ready_worker_falls_silent(
    cause, neighbour_is_ready, next_node
):
    placement = placed((1, 1, 0), node("a", cores=64))
    placement.nodes["b"] = node("b")
    placement.devices[WorkerId(DENOISER, 1)] = DeviceId("b", None)
    lost, neighbour = WorkerId(DENOISER, 0), WorkerId(ENCODER, 0)
    ready = [lost, WorkerId(DENOISER, 1), *([neighbour] if neighbour_is_ready else [])]

    placement.note_loss(WorkerLost(lost, cause), ready, now=0)

    assert placement.take(WorkerId(DECODER, 0), 1).node == next_node
    assert not placement.node_errors


def test_a_gpu_is_on_offer_only_on_a_node_that_would_take_the_worker():
    head = Node("head", "head", 0, 100, 1, {"GPU": 1, "l4": 1})
    placement = placed((0, 0, 0), head, node("plain", cheap=1))

    assert placement.offers_gpu(["l4"])
    assert not placement.offers_gpu([]) and not placement.offers_gpu(["cheap"])

    placement.nodes["gpu"] = node("gpu", 1, GPU=1)

    assert placement.offers_gpu([])
