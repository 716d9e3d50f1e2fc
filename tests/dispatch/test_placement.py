import itertools
from collections import defaultdict

import pytest

from dispatch.messages import Stage, WorkerId
from dispatch.placement import explain_misfit, place, share_cores


def sizes(*counts):
    return dict(zip(Stage, counts, strict=True))


@pytest.mark.parametrize(
    ("gpus", "encoder", "denoisers", "decoder"),
    [
        (8, 4, [0, 1, 2, 3], 5),
        (6, 4, [0, 1, 2, 3], 5),
        (5, 4, [0, 1, 2, 3], 4),
        (4, 3, [0, 1, 2, 3], 2),
        (2, 1, [0, 1, 0, 1], 0),
        (1, 0, [0, 0, 0, 0], 0),
        (0, None, [None] * 4, None),
    ],
)
def test_denoisers_get_their_own_gpus_first(gpus, encoder, denoisers, decoder):
    assert [p.gpu for p in place(sizes(1, 4, 1), gpus)] == [encoder, *denoisers, decoder]


def test_no_gpu_is_overbooked_or_left_out_while_another_is_shared():
    for *counts, gpus in itertools.product(range(4), range(1, 8), range(4), range(1, 10)):
        shares = defaultdict(list)
        for placement in place(sizes(*counts), gpus):
            shares[placement.gpu].append(placement.share)
        assert sorted(shares) == list(range(min(gpus, sum(counts))))
        assert all(0.98 < sum(tenants) <= 1 + 1e-9 for tenants in shares.values())


def test_a_stage_without_workers_is_fused_into_the_denoisers():
    denoiser, decoder = place(sizes(0, 1, 1), 0)
    assert denoiser.stages == {Stage.ENCODER, Stage.DENOISER}
    assert decoder.stages == {Stage.DECODER}


def test_weights_that_cannot_fit_are_named_with_their_sizes():
    flux = sizes(9.8e9, 23.8e9, 0.17e9)

    assert explain_misfit(place(sizes(1, 1, 1), 2), flux, {0: 25e9, 1: 25e9}) is None
    message = explain_misfit(place(sizes(1, 1, 1), 1), flux, {0: 25e9})
    assert "encoder-0, denoiser-0, decoder-0 need 33.8 GB, but GPU 0 has 25.0 GB" in message


def test_cores_are_divided_among_the_busy_workers():
    encoder, first, second = (p.worker for p in place(sizes(1, 2, 0), 0))

    assert share_cores(8, [first]) == {first: 8}
    assert share_cores(8, [encoder, first, second]) == {first: 3, second: 3, encoder: 2}
    assert share_cores(2, [encoder, first, second]) == {first: 1, second: 1, encoder: 1}
    assert str(WorkerId(Stage.DENOISER, 1)) == "denoiser-1"
