import random

import pytest

from dispatch import messages as m
from dispatch.messages import Ending, Stage, WorkerId
from dispatch.scheduling.queues import Order
from tests.dispatch.seeds import seeds
from tests.dispatch.world import World

DENOISER_0 = WorkerId(Stage.DENOISER, 0)


@pytest.mark.parametrize("seed", seeds(50, thorough=150))
def test_no_slot_is_overbooked_no_worker_idles_and_every_job_ends_once(seed):
    rng = random.Random(seed)
    world = World(
        sizes=(rng.randint(0, 2), rng.randint(1, 4), rng.randint(0, 2)),
        slots=rng.randint(1, 4),
        budget=rng.choice([None, 4, 16]),
        policy=rng.choice(["round_robin", "max_free_slots", "least_work"]),
        order=rng.choice(list(Order)),
    )
    for number in range(400):
        world.now += rng.expovariate(1)
        luck = rng.random()
        if luck < 0.1:
            world.submit(
                str(number),
                tenant=rng.choice("abc"),
                samples=rng.choice([1, 1, 4]),
                priority=rng.choice([0, 0, 1, 5]),
                steps=rng.randint(1, 8),
                tokens=rng.choice([1, 2, 8, 30]),
            )
        elif luck < 0.12 and world.jobs:
            world.tell(m.Cancelled(rng.choice(list(world.jobs))))
        elif luck < 0.13:
            world.kill(rng.choice(world.workers))
        elif luck < 0.18 and (dead := [w for w in world.workers if w not in world.alive]):
            world.revive(rng.choice(dead))
        elif luck < 0.22 and (stale := sorted(world.attempts - world.held.keys())):
            late = rng.choice([m.Finished, m.Paused, m.Failed])(rng.choice(stale))
            assert not any(isinstance(d, m.Accept | m.End) for d in world.tell(late))
        elif world.held:
            world.work(rng.choice(list(world.held)), fail=luck > 0.995)

    for worker in world.workers:
        if worker not in world.alive:
            world.revive(worker)
    world.settle()

    assert world.endings.keys() == world.jobs.keys()
    assert not any(world.scheduler.active(worker) for worker in world.workers)


@pytest.mark.parametrize(
    ("victim", "flood", "order"),
    [
        ({"priority": 0}, {"priority": 2}, Order.OLDEST),
        ({"tokens": 100}, {"tokens": 1}, Order.OLDEST),
        ({"steps": 12}, {"steps": 3}, Order.SHORTEST),
        ({"tenant": "quiet"}, {"tenant": "loud"}, Order.OLDEST),
    ],
    ids=["low priority", "large", "long", "another tenant"],
)
def test_nobody_starves_under_a_flood_that_never_lets_up(victim, flood, order):
    world = World(slots=2, budget=4, order=order)
    for second in range(400):
        world.submit(f"flood-{second}", **flood)
        if second == 20:
            job = world.submit("victim", **victim)
        world.tick()
        if second > 20 and job in world.endings:
            break

    assert world.endings[job] is Ending.SUCCEEDED
    assert len(world.endings) < len(world.jobs) - 2, "the flood was still there"


@pytest.mark.parametrize("policy", ["round_robin", "max_free_slots"])
def test_a_jobs_samples_share_one_encoding_and_spread_over_the_denoisers(policy):
    world = World(sizes=(2, 4, 1), policy=policy)
    world.submit("four", samples=4)
    assert [hand_out.samples for hand_out in world.held.values()] == [(0, 1, 2, 3)]

    world.tick()

    assert sorted(hand_out.worker.index for hand_out in world.on(Stage.DENOISER)) == [0, 1, 2, 3]


def test_encoders_run_only_a_bounded_distance_ahead():
    world = World(slots=2)
    for number in range(20):
        world.submit(str(number), steps=100)
    for _ in range(30):
        world.tick()

    assert len(world.on(Stage.DENOISER)) == 2
    assert len(world.waiting_for(Stage.DENOISER)) == 2


def test_a_stuck_decoder_holds_the_denoisers_back():
    world = World(slots=2)
    world.kill(WorkerId(Stage.DECODER, 0))
    for number in range(20):
        world.submit(str(number))
    world.settle()

    assert 2 <= len(world.waiting_for(Stage.DECODER)) <= 4


def test_where_batching_does_not_pay_the_next_sample_comes_only_for_the_last_step():
    world = World(slots=8, budget=10)
    for name in "ab":
        world.submit(name, steps=5, tokens=10)

    counts = []
    for _ in range(6):
        world.tick()
        counts.append(len(world.on(Stage.DENOISER)))

    assert counts == [1, 1, 1, 1, 2, 1]


@pytest.mark.parametrize(("tokens", "batch"), [(3, 3), (10, 1)])
def test_without_encoders_a_batch_grows_as_its_samples_sizes_become_known(tokens, batch):
    world = World(sizes=(0, 1, 0), slots=8, budget=10)
    for number in range(8):
        world.submit(str(number), steps=50, tokens=tokens)
    for _ in range(10):
        world.tick()

    assert len(world.on(Stage.DENOISER)) == batch


def test_a_late_result_from_a_lost_worker_is_dropped():
    world = World(sizes=(1, 2, 1))
    job = world.submit("a")
    world.tick()
    [first] = world.on(Stage.DENOISER)
    world.kill(first.worker)

    assert world.tell(m.Finished(first.attempt)) == []
    world.settle()
    assert world.endings[job] is Ending.SUCCEEDED


def test_a_sample_that_keeps_killing_workers_fails():
    world = World(sizes=(0, 1, 0))
    job = world.submit("poison")
    for _ in range(3):
        assert job not in world.endings
        world.kill(DENOISER_0)
        world.revive(DENOISER_0)

    assert world.endings[job] is Ending.KEPT_KILLING_WORKERS


@pytest.mark.parametrize("ticks", range(5))
def test_a_cancel_works_in_every_state_and_spares_the_neighbours(ticks):
    world = World(slots=2)
    first, doomed, last = (world.submit(name) for name in "abc")
    for _ in range(ticks):
        world.tick()

    world.tell(m.Cancelled(doomed))
    world.tick()

    assert all(hand_out.job != doomed for hand_out in world.held.values())
    world.settle()
    assert world.endings == {first: "succeeded", doomed: "cancelled", last: "succeeded"}


def test_the_answer_for_a_cancelled_job_cannot_touch_a_new_one_of_the_same_name():
    world = World(sizes=(0, 1, 0), slots=2)
    job = m.JobId("", "again")
    [old] = world.scheduler.handle(m.Submitted(job), 0)
    world.scheduler.handle(m.Cancelled(job), 0)
    [new] = world.scheduler.handle(m.Submitted(job), 0)

    assert world.scheduler.handle(m.Failed(old.attempt), 0) == []
    assert m.End(job, Ending.SUCCEEDED) in world.scheduler.handle(m.Finished(new.attempt), 0)


@pytest.mark.parametrize("backlog_seconds", [0, 3000])
def test_a_higher_priority_displaces_just_as_many_samples_as_it_needs(backlog_seconds):
    world = World(sizes=(1, 2, 1), slots=2)
    for number in range(12):
        world.submit(str(number), steps=200)
    for _ in range(10):
        world.tick(backlog_seconds / 10)

    urgent = world.submit("urgent", samples=3, priority=1, steps=4)
    world.tick()
    world.tick()

    assert [hand_out.job for hand_out in world.on(Stage.DENOISER)].count(urgent) == 3
    world.settle()
    assert next(iter(world.endings)) == urgent
    assert world.pauses == 3
    assert set(world.steps_done.values()) == {4, 200}, "no step was taken twice"


def test_the_lowest_priority_is_the_one_displaced():
    world = World(sizes=(0, 2, 0), slots=1)
    low = world.submit("low", priority=-1, steps=50)
    world.submit("normal", steps=50)
    world.submit("urgent", priority=1)

    assert [world.held[attempt].job for attempt in world.told] == [low]


def test_a_worker_that_cannot_resume_is_never_asked_to_pause():
    world = World(sizes=(0, 1, 0), slots=1, can_pause=False)
    world.submit("long", steps=50)
    world.submit("urgent", priority=9)
    world.settle()

    assert world.pauses == 0


def test_one_tenants_200_jobs_do_not_block_anothers_one():
    world = World(slots=1)
    for number in range(200):
        world.submit(str(number), tenant="loud")
    world.tick(3000)
    quiet = world.submit("only", tenant="quiet")
    world.settle()

    assert world.started.index(quiet) <= 3


@pytest.mark.parametrize(("order", "expected"), [(Order.OLDEST, "abc"), (Order.SHORTEST, "cab")])
def test_the_order_among_equals(order, expected):
    world = World(sizes=(0, 1, 0), slots=1, order=order)
    world.submit("running")
    for name, steps in [("a", 10), ("b", 30), ("c", 2)]:
        world.now += 1
        world.submit(name, steps=steps)
    world.settle()

    assert "".join(job.name for job in world.started[1:]) == expected
