import pytest

from dispatch import PoolDispatcher
from dispatch import messages as m
from dispatch.messages import Cause, JobId, Stage, WorkerId
from dispatch.scheduling.health import PING_SECONDS
from tests.dispatch.world import scheduler_for

FIRST, SECOND = (WorkerId(Stage.DENOISER, index) for index in range(2))


class Pool:
    """Denoisers with one slot each, which answer pings only when the test has them do so."""

    def __init__(self, *workers, **settings):
        self.scheduler = scheduler_for([Stage.DENOISER], PoolDispatcher(1, 1, 1), **settings)
        self.now = 0.0
        for worker in workers:
            self.tell(m.WorkerReady(worker))

    def tell(self, event, kind=object):
        return [d for d in self.scheduler.handle(event, self.now) if isinstance(d, kind)]

    def tick(self, *answers, seconds=PING_SECONDS):
        """Let the time pass, deliver a tick and the answers, and return the retirements."""
        self.now += seconds
        return [d for event in (m.Tick(), *answers) for d in self.tell(event, m.Retire)]

    def submit(self, name, **fields):
        return self.tell(m.Submitted(JobId("", name), **fields), m.HandOut)

    def seconds_until_retired(self, answer=lambda: (), at_most=3000):
        began = self.now
        while not self.tick(*answer()):
            if self.now - began > at_most:
                return None
        return self.now - began


def test_all_workers_are_pinged_at_once_and_a_silent_one_hides_nothing():
    pool = Pool(FIRST, SECOND)
    assert pool.tell(m.Tick()) == [m.Ping(FIRST), m.Ping(SECOND)]
    pool.tell(m.Heartbeat(SECOND))

    assert pool.tell(m.Tick()) == [m.Suspect(FIRST), m.Ping(SECOND)]


def test_one_missed_ping_stops_new_work_and_three_retire_the_worker():
    pool = Pool(FIRST)
    pool.tick()

    assert pool.tick() == [] and pool.scheduler.state(FIRST) == "suspect"
    assert pool.submit("a") == [] and not pool.scheduler.serving()
    assert pool.tick() == []
    assert [retire.loss.cause for retire in pool.tick()] == [Cause.SILENT]


def test_an_answer_clears_the_suspicion_and_the_count():
    pool = Pool(FIRST)
    for _ in range(5):
        assert [pool.tick() for _ in range(3)] == [[]] * 3
        pool.tell(m.Heartbeat(FIRST))
        assert pool.scheduler.state(FIRST) == "ready"


def test_a_result_counts_as_a_sign_of_life():
    pool = Pool(FIRST)
    for number in range(20):
        [hand_out] = pool.submit(str(number))
        assert pool.tick(m.Finished(hand_out.attempt)) == []


def test_time_in_which_the_coordinator_itself_stood_still_counts_against_nobody():
    pool = Pool(FIRST, stall_timeout=10)
    pool.tick(m.Heartbeat(FIRST, 1, busy=True))
    for _ in range(5):
        assert pool.tick(seconds=100) == []

    assert pool.scheduler.state(FIRST) == "ready"
    assert pool.tick(m.Heartbeat(FIRST, 1, busy=True)) == []


def test_a_worker_that_never_starts_is_given_up_but_one_that_loads_is_not():
    silent, loading = Pool(), Pool(stall_timeout=1)
    for pool in (silent, loading):
        pool.tell(m.WorkerStarted(FIRST))

    assert silent.seconds_until_retired() == 303
    assert loading.seconds_until_retired(lambda: [m.Heartbeat(FIRST)]) is None
    assert loading.seconds_until_retired() == 303


@pytest.mark.parametrize(
    ("stall_timeout", "slowest_step", "pixels", "seconds"),
    [
        (6, 100, 1280 * 720 * 81, 6),
        (None, 0.1, 512 * 512, 30),
        (None, 12, 512 * 512, 120),
        (None, 0.1, 1024 * 1024, 120),
        (None, 0.1, 1280 * 720 * 81, 600),
    ],
    ids=["as told", "quick steps", "slow steps", "a new size", "a first video"],
)
def test_a_worker_that_answers_but_stands_still_is_retired(
    stall_timeout, slowest_step, pixels, seconds
):
    pool = Pool(FIRST, stall_timeout=stall_timeout)
    stuck = m.Heartbeat(FIRST, 1, True, slowest_step)
    pool.submit("a", pixels=pixels)
    pool.tick(stuck)

    assert pool.seconds_until_retired(lambda: [stuck]) == seconds


def test_a_size_that_the_pool_has_finished_gets_no_extra_time():
    pool, stuck = Pool(FIRST), m.Heartbeat(FIRST, 1, True)
    [hand_out] = pool.submit("a", pixels=2048 * 2048)
    pool.tell(m.Finished(hand_out.attempt))
    pool.submit("b", pixels=2048 * 2048)
    pool.tick(stuck)

    assert pool.seconds_until_retired(lambda: [stuck]) == 30


def test_an_hour_long_step_is_no_stall_while_its_blocks_go_by():
    pool = Pool(FIRST, stall_timeout=10)
    pool.submit("video")

    assert (
        pool.seconds_until_retired(lambda: [m.Heartbeat(FIRST, pool.now // 9, True)], 3600) is None
    )


def test_the_backoff_doubles_from_1_to_30_s_and_starts_over_once_a_worker_proves_itself():
    pool = Pool()

    def delay(*life):
        for event in (m.WorkerStarted(FIRST), *life):
            pool.tell(event)
        return pool.tell(m.WorkerLost(FIRST), m.Retire)[0].delay

    assert [delay() for _ in range(7)] == [1, 2, 4, 8, 16, 30, 30]
    assert delay(m.WorkerReady(FIRST), m.Submitted(JobId("", "a")), m.Finished(2)) == 1
    assert delay() == 2
    pool.tell(m.WorkerReady(FIRST))
    pool.now += 60
    assert pool.tell(m.WorkerLost(FIRST), m.Retire)[0].delay == 1


def test_a_shorter_ping_interval_retires_a_silent_worker_sooner():
    pool = Pool(FIRST, ping_seconds=0.5)

    *earlier, [retire] = [pool.tick(seconds=0.5) for _ in range(4)]

    assert not any(earlier)
    assert retire.loss.detail == "nothing was heard from it for 1.5 s"


def test_a_tick_is_late_by_the_ping_interval_that_was_given():
    pool = Pool(FIRST, ping_seconds=0.5)

    assert not any(pool.tick(seconds=1) for _ in range(10))


def test_a_starting_worker_has_the_same_time_whatever_the_ping_interval():
    pool = Pool(ping_seconds=0.5)
    pool.tell(m.WorkerStarted(FIRST))

    assert not any(pool.tick(seconds=0.5) for _ in range(600))
    assert pool.tick(seconds=0.5)


@pytest.mark.parametrize(("ping_seconds", "delay"), [(0.3, 0.1), (3, 1), (30, 1)])
def test_the_backoff_shrinks_with_the_ping_interval_but_never_grows(ping_seconds, delay):
    [retire] = Pool(FIRST, ping_seconds=ping_seconds).tell(m.WorkerLost(FIRST), m.Retire)

    assert retire.delay == pytest.approx(delay)
