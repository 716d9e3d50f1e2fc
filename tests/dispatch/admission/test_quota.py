import random

import pytest

from dispatch.admission.quota import DAY, Quota, Tally
from tests.dispatch.seeds import seeds

NOON = 20_000 * DAY + DAY / 2


@pytest.mark.parametrize(
    ("quota", "tally", "outputs", "wait"),
    [
        (Quota(), Tally(10**9, 1e9), 16, None),
        (Quota(10), Tally(4, outputs_to_come=4), 2, None),
        (Quota(10), Tally(4, outputs_to_come=4), 3, DAY / 2),
        (Quota(0), Tally(), 1, DAY / 2),
        (Quota(None, 5), Tally(seconds=3, seconds_to_come=1.9), 1, None),
        (Quota(None, 5), Tally(seconds=3, seconds_to_come=2), 1, 60),
        (Quota(None, 5), Tally(seconds=5), 1, DAY / 2),
        (Quota(None, 0), Tally(), 1, DAY / 2),
        (Quota(None, None, 2), Tally(arrivals=[NOON - 50]), 1, None),
        (Quota(None, None, 2), Tally(arrivals=[NOON - 50, NOON - 20, NOON - 5]), 1, 40),
        (Quota(1, None, 1), Tally(1, arrivals=[NOON]), 1, DAY / 2),
    ],
)
def test_a_job_beyond_a_limit_is_told_how_long_that_lasts(quota, tally, outputs, wait):
    refusal = quota.refusal(tally, outputs, NOON)

    assert (refusal and refusal.retry_after) == wait


@pytest.mark.parametrize("seed", seeds(10, 100))
def test_no_minute_has_too_many_and_whoever_waits_as_told_is_let_in(seed):
    chance, now, accepted, has_waited = random.Random(seed), NOON, [], False
    quota = Quota(max_requests_per_minute=chance.randint(1, 9))

    for _ in range(300):
        refusal = quota.refusal(Tally(arrivals=[at for at in accepted if at > now - 60]), 1, now)
        assert not (refusal and has_waited)
        accepted += [] if refusal else [now]
        has_waited = refusal and chance.random() < 0.3
        now += refusal.retry_after if has_waited else chance.expovariate(0.5)

    later = accepted[quota.max_requests_per_minute :]
    assert later and all(b - a >= 60 for a, b in zip(accepted, later, strict=False))
