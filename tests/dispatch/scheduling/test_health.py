import pytest

from dispatch import PoolDispatcher
from dispatch import messages as m
from dispatch.messages import Cause, JobId, Stage, WorkerId
from dispatch.scheduling.health import PING_SECONDS
from tests.dispatch.world import scheduler_for

FIRST, SECOND = (WorkerId(Stage.DENOISER, index) for index in range(2))


class Ward:
    """Denoisers with one slot each, which answer probes only when the test has them do so."""

    def __init__(self, *workers, stall_timeout=None):
        self.scheduler = scheduler_for(
            [Stage.DENOISER], PoolDispatcher(1, 1, 1), stall_timeout=stall_timeout
        )
        self.now = 0.0
        for worker in workers:
            self.tell(m.WorkerReady(worker))

    def tell(self, event, kind=object):
        return [d for d in self.scheduler.handle(event, self.now) if isinstance(d, kind)]

    def tick(self, *answers, seconds=PING_SECONDS):
        """Gives the retirements."""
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


def test_all_workers_are_probed_at_once_and_a_silent_one_hides_nothing():
    ward = Ward(FIRST, SECOND)
    assert ward.tell(m.Tick()) == [m.Ping(FIRST), m.Ping(SECOND)]
    ward.tell(m.Heartbeat(SECOND))

    assert ward.tell(m.Tick()) == [m.Suspect(FIRST), m.Ping(SECOND)]


def test_one_missed_probe_stops_new_work_and_three_retire_the_worker():
    ward = Ward(FIRST)
    ward.tick()

    assert ward.tick() == [] and ward.scheduler.state(FIRST) == "suspect"
    assert ward.submit("a") == [] and not ward.scheduler.serving()
    assert ward.tick() == []
    assert [retire.loss.cause for retire in ward.tick()] == [Cause.SILENT]


def test_an_answer_clears_the_suspicion_and_the_count():
    ward = Ward(FIRST)
    for _ in range(5):
        assert [ward.tick() for _ in range(3)] == [[]] * 3
        ward.tell(m.Heartbeat(FIRST))
        assert ward.scheduler.state(FIRST) == "ready"


def test_a_result_counts_as_a_sign_of_life():
    ward = Ward(FIRST)
    for number in range(20):
        [hand_out] = ward.submit(str(number))
        assert ward.tick(m.Finished(hand_out.attempt)) == []


def test_time_in_which_the_coordinator_itself_stood_still_counts_against_nobody():
    ward = Ward(FIRST, stall_timeout=10)
    ward.tick(m.Heartbeat(FIRST, 1, busy=True))
    for _ in range(5):
        assert ward.tick(seconds=100) == []

    assert ward.scheduler.state(FIRST) == "ready"
    assert ward.tick(m.Heartbeat(FIRST, 1, busy=True)) == []


def test_a_worker_that_never_starts_is_given_up_but_one_that_loads_is_not():
    silent, loading = Ward(), Ward(stall_timeout=1)
    for ward in (silent, loading):
        ward.tell(m.WorkerStarted(FIRST))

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
    ward, stuck = (
        Ward(FIRST, stall_timeout=stall_timeout),
        m.Heartbeat(FIRST, 1, True, slowest_step),
    )
    ward.submit("a", pixels=pixels)
    ward.tick(stuck)

    assert ward.seconds_until_retired(lambda: [stuck]) == seconds


def test_a_size_that_the_pool_has_finished_gets_no_extra_time():
    ward, stuck = Ward(FIRST), m.Heartbeat(FIRST, 1, True)
    [hand_out] = ward.submit("a", pixels=2048 * 2048)
    ward.tell(m.Finished(hand_out.attempt))
    ward.submit("b", pixels=2048 * 2048)
    ward.tick(stuck)

    assert ward.seconds_until_retired(lambda: [stuck]) == 30


def test_an_hour_long_step_is_no_stall_while_its_blocks_go_by():
    ward = Ward(FIRST, stall_timeout=10)
    ward.submit("video")

    assert (
        ward.seconds_until_retired(lambda: [m.Heartbeat(FIRST, ward.now // 9, True)], 3600) is None
    )


def test_the_backoff_doubles_from_1_to_30_s_and_starts_over_once_a_worker_proves_itself():
    ward = Ward()

    def delay(*life):
        for event in (m.WorkerStarted(FIRST), *life):
            ward.tell(event)
        return ward.tell(m.WorkerLost(FIRST), m.Retire)[0].delay

    assert [delay() for _ in range(7)] == [1, 2, 4, 8, 16, 30, 30]
    assert delay(m.WorkerReady(FIRST), m.Submitted(JobId("", "a")), m.Finished(2)) == 1
    assert delay() == 2
    ward.tell(m.WorkerReady(FIRST))
    ward.now += 60
    assert ward.tell(m.WorkerLost(FIRST), m.Retire)[0].delay == 1
