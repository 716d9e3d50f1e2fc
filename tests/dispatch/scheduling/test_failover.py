import pytest

from dispatch import messages as m
from dispatch.messages import Ending, Stage, WorkerId
from dispatch.scheduling.work_items import MAX_RESTARTS
from tests.dispatch.world import World

FIRST, SECOND = (WorkerId(Stage.DENOISER, index) for index in range(2))


def jobs_on(world, worker):
    return [hand_out.job.name for hand_out in world.held.values() if hand_out.worker == worker]


def restart(world, worker):
    world.kill(worker)
    world.revive(worker)


def test_a_dead_workers_samples_go_before_newer_work_of_any_tenant():
    world = World(sizes=(0, 1, 0), slots=3)
    for name, tenant in zip("abcxyz", "111234", strict=True):
        world.submit(name, tenant, steps=50)

    restart(world, FIRST)

    assert jobs_on(world, FIRST) == ["a", "b", "c"]


def test_a_sample_present_at_two_deaths_runs_alone_and_only_the_killer_fails():
    world = World(sizes=(0, 1, 0), slots=4)
    jobs = [world.submit(name, steps=5) for name in ("before", "killer", "after")]
    batches = []
    while world.held:
        if "killer" in jobs_on(world, FIRST):
            batches.append(len(world.held))
            restart(world, FIRST)
        else:
            assert len(world.held) == 1
            world.tick()

    assert batches == [3, 3, 1, 1, 1]
    assert [world.endings[job] for job in jobs] == [
        "succeeded",
        "kept_killing_workers",
        "succeeded",
    ]


def test_an_isolated_sample_does_not_wait_for_a_long_batch_to_end():
    world = World(sizes=(0, 1, 0), slots=2)
    world.submit("long", steps=1000)
    greedy = world.submit("greedy")
    attempt = max(world.held)
    del world.held[attempt]

    world.tell(m.OutOfMemory(attempt))
    world.tick()

    assert jobs_on(world, FIRST) == ["greedy"]
    world.tell(m.OutOfMemory(world.held.popitem()[0]))
    assert world.endings == {greedy: Ending.FAILED} and jobs_on(world, FIRST) == ["long"]


@pytest.mark.parametrize(("shared", "tries"), [(False, 1), (True, 2)])
def test_a_lone_sample_that_finds_no_memory_on_a_shared_gpu_gets_one_more_try(shared, tries):
    world = World(sizes=(0, 1, 0))
    job = world.submit("large")

    for _ in range(tries):
        assert not world.endings
        world.tell(m.OutOfMemory(world.held.popitem()[0], shared))

    assert world.endings == {job: Ending.FAILED}


def test_a_long_sample_that_gets_further_between_deaths_is_only_unlucky():
    world = World(sizes=(0, 1, 0))
    job = world.submit("video", steps=100)
    for _ in range(10):
        world.tick()
        [attempt] = world.held
        world.tell(m.Saved(attempt, world.steps_done[job, 0], 1000))
        restart(world, FIRST)
    world.settle()

    assert world.endings[job] is Ending.SUCCEEDED


@pytest.mark.parametrize(
    ("batch", "size", "interval"), [(1, 0, 0.4), (8, 0, 3.2), (1, 77_000_000, 15.8)]
)
def test_larger_cursors_and_batches_are_saved_more_seldom(batch, size, interval):
    world, times = World(sizes=(0, 1, 0), slots=batch), []
    for number in range(batch):
        world.submit(str(number), steps=10**6)
    attempt = min(world.held)
    for step in range(1, 4000):
        world.now = step / 100
        if m.Save(world.held[attempt]) in world.tell(m.Stepped(attempt, 1, step, 10**6)):
            times.append(world.now)
            world.tell(m.Saved(attempt, step, size))

    assert times[-1] - times[-2] == pytest.approx(interval, abs=0.011)


@pytest.mark.parametrize(("cause", "told"), [(m.Cause.OUT_OF_MEMORY, 1), (m.Cause.DIED, 0)])
def test_the_next_decoder_is_told_if_the_last_was_killed_for_lack_of_memory(cause, told):
    world = World(sizes=(0, 1, 2))
    world.submit("huge", steps=1)
    world.tick()
    [first] = world.on(Stage.DECODER)

    world.kill(first.worker, cause)

    assert [hand_out.memory_kills for hand_out in world.on(Stage.DECODER)] == [told]


def test_lost_tensors_restart_a_sample_and_blame_no_worker_but_not_for_ever():
    world = World()
    job = world.submit("a")
    for restarts in range(MAX_RESTARTS + 1):
        assert job not in world.endings
        world.tick()
        attempt, hand_out = world.held.popitem()
        assert hand_out.worker == FIRST
        world.reached[job, 0] = 0
        decisions = world.tell(m.TensorsLost(attempt))
        if restarts < MAX_RESTARTS:
            assert [type(decision) for decision in decisions] == [m.Supersede, m.HandOut]
            assert decisions[0].from_seed and decisions[1].worker.stage is Stage.ENCODER

    assert world.endings[job] is Ending.KEPT_LOSING_TENSORS


def test_a_drained_worker_hands_its_samples_over_at_the_next_step_and_is_then_retired():
    world = World(sizes=(0, 2, 0), slots=2)
    jobs = [world.submit(name, steps=20) for name in "ab"]
    world.alive.discard(FIRST)

    world.tell(m.Drain(FIRST))

    assert world.scheduler.state(FIRST) == "draining"
    world.tick()
    assert sorted(jobs_on(world, SECOND)) == ["a", "b"] and world.retired == [FIRST]
    world.settle()
    assert [world.steps_done[job, 0] for job in jobs] == [20, 20]


def test_a_worker_twice_as_fast_takes_twice_the_work():
    world, done = World(sizes=(0, 2, 0), slots=1), {FIRST: set(), SECOND: set()}
    for number in range(90):
        world.submit(str(number), steps=4)
    while world.held:
        for worker in (FIRST, FIRST, SECOND):
            done[worker].update(jobs_on(world, worker))
            for attempt in [a for a, hand_out in world.held.items() if hand_out.worker == worker]:
                world.work(attempt)

    assert [len(jobs) for jobs in done.values()] == [60, 30]
