"""Previews, and workers that hold adapters."""

from dispatch import PoolDispatcher, Stage
from dispatch import messages as m
from dispatch.scheduling.previews import previews_due
from tests.dispatch.world import scheduler_for

DENOISERS = [m.WorkerId(Stage.DENOISER, index) for index in range(3)]
DECODER = m.WorkerId(Stage.DECODER, 0)


class Scene:
    def __init__(self):
        self.scheduler = scheduler_for(list(Stage)[1:], PoolDispatcher(1, 3, 1, "max_free_slots"))
        for worker in (*DENOISERS, DECODER):
            self.tell(m.WorkerReady(worker, slots=2))

    def tell(self, event, kind=m.HandOut):
        return [d for d in self.scheduler.handle(event, 0) if isinstance(d, kind)]

    def submit(self, name, **fields):
        [hand_out] = self.tell(m.Submitted(m.JobId("", name), **fields))
        return hand_out

    def step(self, hand_out, step):
        return self.tell(m.Stepped(hand_out.attempt, 1, step, 12), m.Preview)


def test_a_worker_that_holds_the_adapters_is_preferred_until_it_is_full():
    scene = Scene()
    scene.tell(m.Heartbeat(DENOISERS[2], adapters=frozenset({"style"})))

    workers = [scene.submit(name, adapters="style").worker for name in "abcd"]

    assert workers[:2] == [DENOISERS[2]] * 2
    assert workers[2] == workers[3] != DENOISERS[2]


def test_a_worker_that_has_let_them_go_is_no_longer_preferred():
    scene = Scene()
    first = scene.submit("a", adapters="style")

    scene.tell(m.Heartbeat(first.worker))

    assert scene.submit("b", adapters="style").worker != first.worker


def test_previews_fall_due_evenly_and_never_at_the_end():
    assert [previews_due(step, 8, 3) for step in range(9)] == [0, 0, 1, 1, 2, 2, 3, 3, 0]
    assert not any(previews_due(step, 8, 0) for step in range(9))


def test_a_preview_waits_for_an_idle_decoder_and_keeps_no_work_from_it():
    scene = Scene()
    shown, other = scene.submit("shown", previews=3), scene.submit("other")
    assert not scene.step(shown, 2) and not scene.step(other, 6)

    [first] = scene.step(shown, 3)
    assert not scene.step(shown, 6) and not scene.step(shown, 9)
    [decoding] = scene.tell(m.Finished(other.attempt))
    assert not scene.tell(m.Previewed(DECODER), m.Preview)
    [second] = scene.tell(m.Finished(decoding.attempt), m.Preview)

    assert first.hand_out == second.hand_out == shown and decoding.worker == DECODER
    assert not scene.tell(m.Previewed(DECODER), m.Preview)


def test_a_cancelled_job_is_not_drawn():
    scene = Scene()
    shown = scene.submit("shown", previews=3)
    scene.step(shown, 3)
    scene.step(shown, 6)

    scene.tell(m.Cancelled(shown.job))

    assert not scene.step(shown, 9) and not scene.tell(m.Previewed(DECODER), m.Preview)


def test_a_later_phase_goes_before_the_jobs_that_came_after_its_first():
    scene = Scene()
    running = [scene.submit(str(number)) for number in range(6)]
    scene.scheduler.handle(m.Submitted(m.JobId("", "newer")), 5)
    scene.scheduler.handle(m.Submitted(m.JobId("", "phase"), since=1), 9)

    decisions = scene.scheduler.handle(m.Finished(running[0].attempt), 10)

    started = [d.job.name for d in decisions if isinstance(d, m.HandOut) and d.worker in DENOISERS]
    assert started == ["phase"]
