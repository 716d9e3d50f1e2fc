"""The batch size is learned from made-up times, which have noise and drift."""

import math
import random

import pytest

from stages.batching.batch_size import RETRY_PASSES, BatchSizer

TOKENS = 1000


def saturate(sizer, seconds_of, passes, seed=0):
    """Gives the number of samples in each pass, with a queue that never empties."""
    chance, counts = random.Random(seed), []
    for number in range(passes):
        fitting = min(max(sizer.known.tokens // TOKENS, 1), 8)
        count, timed = sizer.plan("kind", fitting, lambda: TOKENS)
        drift = 1 + 0.3 * math.sin(number / 200 + seed)
        if timed:
            sizer.note("kind", TOKENS, count, seconds_of(count) * drift * chance.gauss(1, 0.02))
        counts.append(count)
    return counts


@pytest.mark.parametrize("seed", range(40))
def test_whatever_the_noise_the_size_gives_nearly_the_best_throughput(seed):
    chance = random.Random(seed)
    fixed, each = 10 ** chance.uniform(-3, -1), 10 ** chance.uniform(-3, -0.5)

    count = saturate(BatchSizer(8), lambda n: fixed + n * each, 200, seed)[-1]

    assert (fixed / count + each) / (fixed / 8 + each) < 1.09


def test_a_batch_that_only_makes_passes_slower_is_given_up():
    assert set(saturate(BatchSizer(8), lambda n: 0.01 * n**1.1, 200)[100:]) == {1}


def test_a_large_sample_with_slow_passes_is_never_tried_in_a_batch():
    assert set(saturate(BatchSizer(8), lambda n: 2.0, 3 * RETRY_PASSES)) == {1}


def test_nothing_is_timed_once_the_size_is_known():
    saturate(sizer := BatchSizer(8), lambda n: 0.02 + n * 0.001, 20)

    assert [sizer.plan("kind", n, lambda: TOKENS) for n in (8, 3)] == [(8, False), (3, False)]


def test_a_ceiling_is_lifted_when_batches_have_come_to_pay():
    saturate(sizer := BatchSizer(8), lambda n: 0.01 * n**1.1, 200)

    counts = saturate(sizer, lambda n: 0.01, RETRY_PASSES)

    assert (counts[0], counts[-1]) == (1, 8)


@pytest.mark.parametrize(
    ("tokens", "streams", "samples"), [(1000, False, 1), (1000, True, 2), (128, False, 2)]
)
def test_a_slow_pass_gets_a_second_sample_only_if_weights_may_take_its_time(
    tokens, streams, samples
):
    sizer = BatchSizer(8)

    sizer.note("kind", tokens, 1, 3.0, streams)

    assert sizer.known.tokens == tokens * samples
