"""Models that share an encoder and a decoder, and have denoisers of their own."""

from dispatch import PoolDispatcher
from dispatch import messages as m
from dispatch.messages import PoolId, Stage, WorkerId
from dispatch.scheduling.scheduler import Scheduler

ENCODER, DECODER = WorkerId(Stage.ENCODER, 0), WorkerId(Stage.DECODER, 0)
DENOISERS = {name: WorkerId(Stage.DENOISER, index, name) for index, name in enumerate("ab")}


class TwoModels:
    def __init__(self, *ready, slots=1):
        self.scheduler, self.now, self.held = Scheduler(), 0, []
        for name, denoiser in DENOISERS.items():
            route = [ENCODER.pool, denoiser.pool, DECODER.pool]
            self.scheduler.add_model(name, route, PoolDispatcher(1, 1, 1))
        for worker in (ENCODER, DECODER, *(DENOISERS[name] for name in ready)):
            self.tell(m.WorkerReady(worker, slots if worker.stage is Stage.DENOISER else 1))

    def tell(self, event):
        decisions = self.scheduler.handle(event, self.now)
        self.held += [decision for decision in decisions if isinstance(decision, m.HandOut)]
        return decisions

    def submit(self, *names, **fields):
        for name in names:
            self.tell(m.Submitted(m.JobId("", name), model=name[0], **fields))

    def finish(self, stage):
        hand_out = next(hand_out for hand_out in self.held if hand_out.worker.stage is stage)
        self.held.remove(hand_out)
        self.now += 1
        self.tell(m.Finished(hand_out.attempt, tokens=1))
        return hand_out

    def load(self, stage, name=""):
        return self.scheduler.loads()[PoolId(stage, name)]


def test_each_sample_goes_to_its_own_models_denoiser():
    models = TwoModels("a", "b")
    models.submit("b1", "a1")
    for _ in range(2):
        models.finish(Stage.ENCODER)

    assert {h.job.name: h.worker for h in models.held} == {
        "a1": DENOISERS["a"],
        "b1": DENOISERS["b"],
    }


def test_a_backlog_for_a_sleeping_model_holds_up_no_other_at_the_shared_encoder():
    models = TwoModels("b")
    models.submit("a1", "a2", "a3", "b1")

    assert [models.finish(Stage.ENCODER).job.name for _ in range(2)] == ["a1", "b1"]
    assert (models.scheduler.serving("a"), models.scheduler.serving("b")) == (False, True)
    assert m.Serving(True, "a") in models.tell(m.WorkerReady(DENOISERS["a"]))


def test_models_take_turns_at_a_shared_pool():
    models = TwoModels("a", "b", slots=8)
    models.submit("a1", "a2", "a3", "a4", "b1", "b2")

    assert [models.finish(Stage.ENCODER).job.name[0] for _ in range(6)] == [*"aababa"]


def test_another_models_higher_priority_goes_first_but_not_for_ever():
    models = TwoModels("a", "b", slots=200)
    models.submit(*(f"a{number}" for number in range(100)), priority=1)
    models.submit("b1")

    order = [models.finish(Stage.ENCODER).job.name for _ in range(101)]

    assert 55 < order.index("b1") < 65


def test_a_backlog_counts_for_the_stage_that_holds_it_back_and_for_no_other():
    models = TwoModels("a")
    models.submit(*(f"a{number}" for number in range(10)), samples=2, work=20)
    models.finish(Stage.ENCODER)

    denoisers = models.load(Stage.DENOISER, "a")
    assert (denoisers.samples, denoisers.work) == (20, 200)
    assert models.load(Stage.ENCODER).samples == models.load(Stage.DECODER).samples == 0
    assert models.load(Stage.DECODER).near and not models.load(Stage.DENOISER, "b").coming


def test_a_model_can_be_removed_while_an_aborted_sample_is_still_on_its_worker():
    models = TwoModels("a", "b")
    models.submit("a1")
    models.finish(Stage.ENCODER)
    models.tell(m.Cancelled(m.JobId("", "a1")))

    models.scheduler.remove_model("a")
    models.tell(m.Drain(DENOISERS["a"]))

    [retired] = models.tell(m.Failed(models.held[0].attempt))
    assert retired.loss.worker == DENOISERS["a"]
    assert DENOISERS["a"].pool not in models.scheduler.loads()
