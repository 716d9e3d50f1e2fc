import math
import random

import pytest

from dispatch.admission.admission import Admission, Expiry, Refusal, Tenant
from dispatch.messages import JobId, Submitted
from dispatch.scheduling.queues import FairQueue, QueueKey

ANYONE = Tenant()


@pytest.fixture
def admission():
    admission = Admission(max_queue=3, max_wait=100)
    admission.accepting = True
    admission.set_serving(True, 0)
    return admission


def offer(admission, name, now=0, tenant=ANYONE, lease=None, priority=0, model=""):
    job = Submitted(JobId(tenant.name, name), priority=priority, model=model)
    refusal = admission.refusal(job, tenant, now)
    if refusal is None:
        admission.admit(job, lease, now)
    return refusal or job.job


def test_a_full_queue_refuses_until_a_job_starts(admission):
    first, *_ = [offer(admission, name) for name in "abc"]
    assert offer(admission, "d") is Refusal.FULL

    admission.start(first, 1)

    assert offer(admission, "d") == ("", "d")


def test_retry_after_follows_the_measured_rate_and_ignores_idle_time(admission):
    assert admission.retry_after == 1
    for now in (0, 5000):
        for index, job in enumerate([offer(admission, f"{now}{i}", now) for i in range(3)], 1):
            admission.start(job, now + 7 * index)

    assert admission.retry_after == 7


def test_a_closed_server_refuses(admission):
    admission.accepting = False
    assert offer(admission, "a") is Refusal.CLOSED


def test_an_id_is_in_use_for_its_own_tenant_until_it_is_released(admission):
    job = offer(admission, "a")
    admission.start(job, 0)
    assert offer(admission, "a") is Refusal.DUPLICATE
    assert offer(admission, "a", tenant=Tenant("other")) == ("other", "a")

    admission.release(job)

    assert offer(admission, "a") == job


def test_a_tenant_is_held_to_its_limits_and_nobody_else_is(admission):
    tenant = Tenant("t", max_priority=1, max_queued=1, models=frozenset({"demo"}))

    assert offer(admission, "a", tenant=tenant, priority=2) is Refusal.PRIORITY
    assert tenant.may_use("demo") and not tenant.may_use("flux") and ANYONE.may_use("flux")
    assert offer(admission, "a", tenant=tenant, priority=1) == ("t", "a")
    assert offer(admission, "b", tenant=tenant) is Refusal.QUOTA
    assert offer(admission, "b", priority=9, model="flux") == ("", "b")


def test_an_early_cancel_is_remembered_for_30_seconds(admission):
    admission.cancel_early(JobId("", "a"), 10)

    assert offer(admission, "a", now=39.9, tenant=Tenant("other")) == ("other", "a")
    assert offer(admission, "a", now=39.9) is Refusal.CANCELLED
    assert offer(admission, "a", now=40) == ("", "a")


def test_only_the_last_1024_early_cancels_are_remembered(admission):
    for number in range(1025):
        admission.cancel_early(JobId("", str(number)), 0)

    assert offer(admission, "1") is Refusal.CANCELLED
    assert offer(admission, "0") == ("", "0")


def test_a_job_expires_after_max_wait_unless_it_has_started(admission):
    started, waiting = offer(admission, "a", now=5), offer(admission, "b", now=5)
    admission.start(started, 6)

    assert admission.next_expiry == 105
    assert admission.expire(104.9) == []
    assert admission.expire(105) == [(waiting, Expiry.QUEUE)]
    assert (admission.waiting, admission.next_expiry) == (0, math.inf)


def test_downtime_does_not_count_as_waiting(admission):
    job = offer(admission, "a")
    admission.set_serving(False, 60)
    assert admission.expire(5000) == []

    admission.set_serving(True, 5000)

    assert admission.next_expiry == 5040
    assert admission.expire(5040) == [(job, Expiry.QUEUE)]


def test_a_lease_must_be_renewed_only_while_its_job_waits(admission):
    renewed, forgotten, started = (offer(admission, name, lease=10) for name in "abc")
    admission.renew(renewed, 8)
    admission.start(started, 8)

    assert admission.expire(17) == [(forgotten, Expiry.LEASE)]
    assert admission.expire(99) == [(renewed, Expiry.LEASE)]


@pytest.mark.parametrize("seed", range(20))
def test_a_position_is_the_place_in_which_an_item_is_really_served(seed):
    rng = random.Random(seed)
    queue = FairQueue()
    places = [QueueKey(rng.randint(0, 2), rng.choice("abcd"), (rng.random(),)) for _ in range(40)]
    for place in places:
        queue.add(place, place)
    positions = {place: queue.position(place) for place in places}
    foreseen = list(queue.upcoming())

    served = []
    while queue:
        served.append(next(queue.upcoming()))
        queue.remove(served[-1], served=True)

    assert served == foreseen
    assert [positions[place] for place in served] == list(range(1, 41))


def test_a_job_does_not_expire_while_its_own_model_sleeps(admission):
    awake, asleep = offer(admission, "a"), offer(admission, "b", model="rare")

    assert admission.expire(500) == [(awake, Expiry.QUEUE)]

    admission.set_serving(True, 500, "rare")

    assert admission.next_expiry == 600
    assert admission.expire(600) == [(asleep, Expiry.QUEUE)]


def test_a_busy_model_that_fills_the_queue_leaves_another_its_share(admission):
    admission.set_serving(True, 0, "rare")

    assert [offer(admission, name) for name in "abcd"][-1] is Refusal.FULL
    assert [offer(admission, name, model="rare") for name in "ef"] == [("", "e"), Refusal.FULL]


def positions(admission, *jobs):
    """Admit jobs, each given as its tenant and priority, and return their positions."""
    ids = [JobId(tenant, str(now)) for now, (tenant, _) in enumerate(jobs)]
    for now, (_, priority) in enumerate(jobs):
        admission.admit(Submitted(ids[now], priority=priority), None, now)
    return [admission.position(job) for job in ids]


def test_tenants_do_not_take_turns_in_a_brokers_queue():
    jobs = ("a", 0), ("a", 0), ("b", 0)

    assert positions(Admission(9, 100), *jobs) == [1, 3, 2]
    assert positions(Admission(9, 100, broker_level=lambda level: level), *jobs) == [1, 2, 3]


def test_priorities_that_share_a_brokers_level_are_served_in_order_of_arrival():
    admission = Admission(9, 100, broker_level=lambda priority: min(priority, 1))

    assert positions(admission, ("", 0), ("", 1), ("", 5)) == [3, 1, 2]
