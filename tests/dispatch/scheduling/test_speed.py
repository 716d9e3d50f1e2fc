"""The decisions that are there for speed: where work goes, and who gets the cores."""

import random

import pytest

from dispatch import LeastWork, PoolDispatcher, Stage
from dispatch import messages as m
from dispatch.cluster.cores import Cores, share_cores
from dispatch.policies import LoadEstimate
from dispatch.scheduling.capacity import CHOICES, CapacityIndex
from dispatch.scheduling.queues import Order
from dispatch.scheduling.scheduler import Scheduler
from dispatch.scheduling.slots import ALONE, Slots
from tests.dispatch.world import World


def denoiser_of(world, job):
    return next(h.worker.index for h in world.on(Stage.DENOISER) if h.job == job)


@pytest.mark.parametrize(
    ("estimates", "chosen"),
    [
        ([LoadEstimate(10, 0, 30, 1), LoadEstimate(10, 0, 20, 1)], 1),
        ([LoadEstimate(10, 30, 0, 1), LoadEstimate(10, 0, 20, 1)], 0),
        ([LoadEstimate(10, 0, 0, 1), LoadEstimate(10, 0, 20, 4)], 1),
        ([LoadEstimate(10, 0, 5, 4), LoadEstimate(10, 0, 0, None)], 1),
    ],
    ids=["less is left", "it can join", "it is faster", "it is not measured yet"],
)
def test_least_work_takes_the_worker_that_would_be_through_first(estimates, chosen):
    assert LeastWork(2).select_with_capacity([1, 1], estimates.__getitem__) == chosen


def test_least_work_counts_steps_where_max_free_slots_counts_samples():
    world = World((0, 2, 0), slots=4, policy="least_work")
    world.submit("long", steps=50)
    first, second = world.submit("a", steps=4), world.submit("b", steps=4)
    third = world.submit("c", steps=4)

    assert {denoiser_of(world, job) for job in (first, second, third)} == {1}


def test_least_work_learns_which_worker_is_slow():
    world = World((0, 2, 0), slots=4, policy="least_work")
    world.submit("one", steps=4)
    world.submit("two", steps=4)
    slow, fast = world.on(Stage.DENOISER)
    for attempt in [fast.attempt] * 4 + [slow.attempt] * 4:
        world.now += 1 if attempt == fast.attempt else 10
        world.work(attempt)

    jobs = [world.submit(name, steps=4) for name in "abc"]

    assert {denoiser_of(world, job) for job in jobs} == {fast.worker.index}


def test_a_short_job_is_encoded_past_a_full_queue_and_comes_first_in_the_pass_order():
    world = World(slots=1, order=Order.SHORTEST)
    world.submit("long", samples=3, steps=50)
    world.tick()
    [long] = world.on(Stage.DENOISER)
    world.submit("longer", steps=500)
    assert not world.on(Stage.ENCODER)

    short = world.submit("short", steps=4)

    assert [hand_out.job for hand_out in world.on(Stage.ENCODER)] == [short]
    while (first := world.on(Stage.DENOISER)[0]).job != short:
        world.tick()
    assert first.pass_order < long.pass_order and world.steps_done[long.job, 1] == 0


@pytest.mark.parametrize(
    ("order", "steps", "priority", "waited", "displaces"),
    [
        (Order.SHORTEST, 4, 0, 0, True),
        (Order.SHORTEST, 40, 0, 0, False),
        (Order.SHORTEST, 4, -1, 0, False),
        (Order.SHORTEST, 4, 0, 600, False),
        (Order.OLDEST, 4, 0, 0, False),
    ],
)
def test_a_far_shorter_job_displaces_one_that_has_not_waited_long(
    order, steps, priority, waited, displaces
):
    world = World((0, 1, 0), slots=1, order=order)
    world.submit("first", steps=1)
    world.submit("long", steps=64)
    world.now += waited
    while world.on(Stage.DENOISER)[0].job.name != "long":
        world.tick()

    world.submit("new", steps=steps, priority=priority)

    assert world.pauses == displaces


@pytest.mark.parametrize("seed", range(20))
def test_the_capacity_index_offers_every_kind_of_room_that_a_look_at_all_workers_would_find(seed):
    chance, capacity = random.Random(seed), CapacityIndex()
    sizes = [None, 0, 10, 40, 200, ALONE]
    for attempt in range(300):
        index = chance.randrange(30)
        if index not in capacity.slots:
            capacity.add(index, Slots(chance.choice([1, 4]), chance.choice([None, 100])))
        elif chance.random() < 0.1:
            capacity.remove(index)
        else:
            with capacity.changing(index) as slots:
                slots.suspect = chance.random() < 0.1
                if slots.taken and chance.random() < 0.5:
                    slots.taken.popitem()
                else:
                    slots.taken[attempt] = chance.choice(sizes)

        size = chance.choice([None, 10, 200, ALONE])
        everyone = {
            i: free for i, slots in capacity.slots.items() if (free := slots.free(size)) > 0
        }
        offered = capacity.free_slots(size)
        assert offered.items() <= everyone.items()
        assert set(offered.values()) == set(everyone.values())
        assert len(offered) >= min(len(everyone), CHOICES)
        assert capacity.open == sum(slots.open for slots in capacity.slots.values())
        assert capacity.total == sum(slots.total for slots in capacity.slots.values())


def test_a_hand_out_looks_at_no_more_workers_among_600_than_among_6(monkeypatch):
    def looks(workers):
        world, seen = World((0, workers, 0)), []
        with monkeypatch.context() as patch:
            patch.setattr(Slots, "open", property(lambda slots: not seen.append(slots)))
            world.submit("job")
            world.settle()
        return len(seen)

    assert 0 < looks(600) == looks(6)


@pytest.mark.parametrize("seed", range(10))
def test_threads_always_end_up_as_if_the_cores_were_shared_out_anew(seed):
    chance, cores, threads, busy = random.Random(seed), Cores(), {}, []
    workers = [m.WorkerId(stage, index) for stage in Stage for index in range(3)]
    for _ in range(200):
        worker = chance.choice(workers)
        if worker in busy:
            busy.remove(worker)
            threads |= cores.vacate(worker)
        else:
            busy.append(worker)
            threads |= cores.occupy(worker, "node", 5)

        assert {worker: threads[worker] for worker in busy} == share_cores(5, busy)


def test_workers_wait_in_turn_for_a_core_and_never_while_one_is_free():
    cores = Cores()
    a, b, c, d = workers = [m.WorkerId(Stage.DENOISER, index) for index in range(4)]
    for worker in workers:
        cores.occupy(worker, "node", 2)

    def waiting():
        return [worker for worker in workers if cores.is_waiting(worker)]

    assert waiting() == [c, d]
    cores.vacate(a)
    assert waiting() == [d]
    cores.stop_waiting(d)
    cores.occupy(a, "node", 2)
    cores.vacate(b)
    assert waiting() == [a]
    cores.vacate(c)
    assert not waiting()


def test_a_fused_denoiser_takes_a_full_batch_of_a_size_that_it_has_seen():
    scheduler, worker = Scheduler(), m.WorkerId(Stage.DENOISER, 0)
    scheduler.add_model("", [worker.pool], PoolDispatcher(1, 1, 1))
    scheduler.handle(m.WorkerReady(worker, 8, 400), 0)

    def handed_out(event):
        return [d for d in scheduler.handle(event, 0) if isinstance(d, m.HandOut)]

    [first] = handed_out(m.Submitted(m.JobId("", "first"), pixels=4096))
    handed_out(m.Finished(first.attempt, tokens=100))

    assert len(handed_out(m.Submitted(m.JobId("", "next"), samples=6, pixels=4096))) == 4
