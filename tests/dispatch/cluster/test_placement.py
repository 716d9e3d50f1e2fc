import itertools
import random
from collections import Counter

import pytest

from dispatch.cluster.cores import share_cores
from dispatch.cluster.placement import Needs, Node, Seat, Seating
from dispatch.messages import PoolId, Stage, WorkerId

ENCODER, DENOISER, DECODER = Stage


def node(name, gpus=0, cores=8, room=100, **resources):
    return Node(name, name, cores, room, gpus, resources)


def seated(sizes, *nodes, gpu=False, **needs):
    seating = Seating({PoolId(stage): needs.get(stage, Needs(gpu)) for stage in Stage})
    seating.nodes = {node.id: node for node in nodes}
    for stage in (DENOISER, ENCODER, DECODER):
        for index in range(sizes[list(Stage).index(stage)]):
            seating.take(WorkerId(stage, index), 0)
    return seating


def where(seating, stage, field="node"):
    return [getattr(seat, field) for worker, seat in seating.seats.items() if worker.stage is stage]


def settle(seating, now=0):
    """Move workers as the engine does, and give the number of moves."""
    for moves in range(100):
        if not (move := seating.better_seat(now)):
            return moves
        (stage, _), seat = move
        seating.seats[WorkerId(stage, max(w.index for w in seating.seats) + 1)] = seat
        del seating.seats[seating.most_crowded([w for w in seating.seats if w.stage is stage])]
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
    seating = seated((1, 4, 1), node("a", gpus), gpu=bool(gpus))

    assert [where(seating, stage, "gpu") for stage in Stage] == [[encoder], denoisers, [decoder]]


def test_no_gpu_is_left_out_while_another_is_shared():
    for *sizes, gpus in itertools.product(range(4), range(1, 8), range(4), range(1, 10)):
        seating = seated(sizes, node("a", gpus), gpu=True)
        assert {seat.gpu for seat in seating.seats.values()} == set(range(min(gpus, sum(sizes))))


def test_replicas_spread_over_the_nodes_and_a_head_without_cores_gets_none():
    seating = seated((2, 4, 2), node("head", 8, cores=0), node("a", 8), node("b", 8), gpu=True)

    assert [sorted(where(seating, stage)) for stage in Stage] == [[*"ab"], [*"aabb"], [*"ab"]]


def test_stages_keep_to_their_kind_of_node_and_a_worker_too_many_waits():
    nodes = node("cheap", 1, cores=0, l4=1), node("dear", 8, h100=2), node("plain")
    needs = {ENCODER: Needs(True, {"l4": 0.001}), DENOISER: Needs(True, {"h100": 1})}

    seating = seated((2, 3, 1), *nodes, **needs)

    assert [where(seating, stage) for stage in Stage] == [["cheap"] * 2, ["dear"] * 2, ["plain"]]
    reason = seating.explain_no_seat(WorkerId(DENOISER, 2))
    assert reason.startswith("no node has a GPU and h100=1 for denoiser-2")


def test_a_node_takes_no_more_processes_than_its_memory_allows():
    assert len(seated((1, 50, 1), node("a", room=5)).seats) == 5


def test_a_node_that_joins_is_used():
    seating = seated((1, 2, 1), node("a"))
    assert settle(seating) == 0

    seating.nodes["b"] = node("b")

    assert settle(seating) == 2
    assert sorted(where(seating, DENOISER)) == ["a", "b"]


def test_a_shunned_node_is_the_last_resort_and_is_tried_ever_more_seldom():
    seating, worker = seated((0, 1, 0), node("a"), node("b")), WorkerId(DENOISER, 1)
    for now, seconds in [(0, 15), (100, 30), (200, 60)]:
        seating.shun("b", PoolId(DENOISER), now)
        assert seating.take(worker, now).node == "a"
        assert seating.better_seat(now + seconds - 1) is None
        assert seating.better_seat(now + seconds) == (PoolId(DENOISER), Seat("b", None))
    assert seating.has_untried_seat(worker)

    seating.shun("a", PoolId(DENOISER), 250)

    assert not seating.has_untried_seat(worker)
    assert seating.take(worker, 250).node == "b"


def test_a_replacement_returns_to_its_own_gpu():
    seating = seated((0, 4, 0), node("a", 8), gpu=True)
    del seating.seats[WorkerId(DENOISER, 0)]

    assert seating.take(WorkerId(DENOISER, 2), 0) == Seat("a", 2)


@pytest.mark.parametrize("seed", range(50))
def test_moving_ends_with_the_denoisers_evenly_spread_over_the_gpus(seed):
    rng = random.Random(seed)
    nodes = [node(name, rng.randint(1, 4), rng.choice([2, 64])) for name in "abc"]
    sizes = rng.randint(0, 3), rng.randint(1, 9), rng.randint(0, 3)
    seating = seated(sizes, nodes[0], gpu=True)
    seating.nodes = {node.id: node for node in nodes}

    settle(seating)

    loads = Counter(seat for worker, seat in seating.seats.items() if worker.stage is DENOISER)
    assert max(loads.values()) == -(-sizes[1] // sum(node.gpus for node in nodes))
    assert len(seating.seats) == sum(sizes)


def flux_on(gpus, budget=None):
    weights = zip(Stage, (9.8e9, 23.8e9, 0.17e9), strict=True)
    seating = Seating({PoolId(stage): Needs(True, {}, size) for stage, size in weights}, budget)
    seating.nodes, seating.memory = {"a": node("a", gpus)}, {("a", True): 25e9}
    return seating, [seating.take(WorkerId(stage, 0), 0) for stage in (DENOISER, DECODER, ENCODER)]


def test_weights_that_cannot_fit_are_named_with_their_sizes():
    assert [seat.gpu for seat in flux_on(2)[1]] == [0, 1, 1]

    seating, seats = flux_on(1)

    assert seats[-1] is None
    message = seating.explain_no_seat(WorkerId(ENCODER, 0))
    assert (
        "denoiser-0, decoder-0, encoder-0 need 33.8 GB, but their GPU has room for 25 GB" in message
    )


def test_a_budget_below_the_memory_is_the_limit_and_is_named():
    seating, seats = flux_on(2, budget=20e9)

    assert seats[0] is None
    assert "but --memory-budget is 20 GB" in seating.explain_no_seat(WorkerId(DENOISER, 0))


def test_room_to_work_and_other_programs_memory_are_counted():
    seating, pool = Seating({}), PoolId(DENOISER)
    seating.needs[pool] = Needs(True, {}, 10e9, 3e9)
    seating.nodes, seating.memory = {"a": node("a", 1)}, {("a", True): 40e9}
    seats = [seating.take(WorkerId(DENOISER, index), 0) for index in range(4)]
    assert seats == [Seat("a", 0)] * 3 + [None]

    seating.note_free(seats[0], 30e9, contexts=3, now=0)

    assert seating.is_overfull(seats[0]) and not seating.forget_foreign(1000)
    seating.seats.clear()
    assert not seating.would_seat(seating.needs, {pool: 3}) and not seating.forget_foreign(30)
    assert seating.forget_foreign(1000) and seating.would_seat(seating.needs, {pool: 3})


def test_the_autoscaler_is_asked_for_each_gpu_once_and_only_while_a_worker_waits():
    seating, _ = flux_on(2)

    assert seating.demand([]) == []
    assert seating.demand([WorkerId(DENOISER, 1)]) == [{"GPU": 1}] * 3


def test_cores_are_divided_among_the_busy_workers():
    encoder, first, second = WorkerId(ENCODER, 0), WorkerId(DENOISER, 0), WorkerId(DENOISER, 1)

    assert share_cores(8, [first]) == {first: 8}
    assert share_cores(8, [encoder, first, second]) == {first: 3, second: 3, encoder: 2}
    assert share_cores(2, [encoder, first, second]) == {first: 1, second: 1, encoder: 1}
    assert str(second) == "denoiser-1"
