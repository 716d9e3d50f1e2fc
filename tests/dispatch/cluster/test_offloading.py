import random
from dataclasses import replace

import pytest

from dispatch.cluster.offloading import MemoryClaim, share_out
from dispatch.cluster.placement import DeviceId, Needs, Node, Placement
from dispatch.messages import PoolId, Stage, WorkerId

ENCODER, DENOISER, DECODER = Stage


def cards(count, size, needs=()):
    placement = Placement(dict(needs))
    placement.set_nodes({"a": Node("a", "a", 8, 100, count, {"GPU": count})})
    placement.memory["a", True] = size
    return placement


def claim(weights, least, working=1, count=1):
    return MemoryClaim(count, Needs(True, {}, weights, working), Needs(True, {}, least, working))


def test_the_denoiser_takes_all_that_the_others_can_do_without():
    claims = {ENCODER: claim(10, 2), DENOISER: claim(24, 2), DECODER: claim(1, 1)}

    assert share_out(cards(1, 40), claims) == {}
    assert share_out(cards(1, 34), claims) == {ENCODER: pytest.approx(6, abs=0.01)}
    assert share_out(cards(1, 20), claims) == pytest.approx({DENOISER: 14, ENCODER: 2}, abs=0.01)
    assert share_out(cards(2, 20), claims) == {DENOISER: pytest.approx(19, abs=0.01)}
    assert share_out(cards(1, 7), claims) is None


def test_denoisers_that_stream_never_share_a_gpu():
    assert share_out(cards(2, 20), {DENOISER: claim(24, 2, count=2)})
    assert share_out(cards(2, 20), {DENOISER: claim(24, 2, count=3)}) is None


@pytest.mark.parametrize("seed", range(30))
def test_what_is_shared_out_is_placed_and_is_no_less_than_the_least(seed):
    chance = random.Random(seed)
    claims = {s: claim(w := chance.uniform(1, 60), w / 10, chance.uniform(0, 2)) for s in Stage}
    placement = cards(chance.randint(1, 3), chance.uniform(24, 60))

    limits = share_out(placement, claims)

    needs = {stage: each.resident for stage, each in claims.items()}
    needs |= {s: replace(claims[s].streaming, weight_bytes=limit) for s, limit in limits.items()}
    pools = {PoolId(stage): each for stage, each in needs.items()}
    assert placement.would_place(pools, dict.fromkeys(pools, 1))
    assert all(limit >= claims[stage].streaming.weight_bytes for stage, limit in limits.items())


def test_a_denoiser_with_several_gpus_shares_none_of_them():
    placement = cards(5, 80, {PoolId(DENOISER): Needs(True, span=2), PoolId(ENCODER): Needs(True)})

    denoisers = [placement.take(WorkerId(DENOISER, index), 0) for index in range(3)]
    encoders = [placement.take(WorkerId(ENCODER, index), 0) for index in range(2)]

    assert denoisers == [DeviceId("a", 0, 2), DeviceId("a", 1, 2), None]
    assert encoders == [DeviceId("a", 2)] * 2
    assert "no node has 2 GPUs" in placement.explain_no_device(WorkerId(DENOISER, 2))
    assert placement.demand([WorkerId(DENOISER, 2)]) == [{"GPU": n} for n in (2, 2, 1, 2)]
