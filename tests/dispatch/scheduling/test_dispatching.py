"""The scheduler leaves the choice of every worker to the model's `PoolDispatcher`."""

from dispatch import PoolDispatcher
from dispatch import messages as m
from dispatch.messages import PoolId, Stage, WorkerId
from dispatch.scheduling.scheduler import Scheduler
from tests.dispatch.world import scheduler_for


class LastWorker(PoolDispatcher):
    """Picks the free worker with the highest index, which no policy would do first."""

    def __init__(self):
        super().__init__(1, 1, 1)
        self.picks = []

    def route(self, stage, free, estimate):
        self.picks.append(WorkerId(stage, max(free)))
        return max(free)


def hand_outs(scheduler, event):
    return [d for d in scheduler.handle(event, 0) if isinstance(d, m.HandOut)]


def test_every_hand_out_goes_to_the_worker_that_the_dispatcher_picked():
    dispatcher = LastWorker()
    scheduler = scheduler_for(Stage, dispatcher)
    for worker in (WorkerId(stage, index) for stage in Stage for index in range(3)):
        scheduler.handle(m.WorkerReady(worker), 0)

    handed = hand_outs(scheduler, m.Submitted(m.JobId("", "a"), samples=2))
    for hand_out in handed:
        handed += hand_outs(scheduler, m.Finished(hand_out.attempt))

    assert [hand_out.worker for hand_out in handed] == dispatcher.picks
    assert [worker.index for worker in dispatcher.picks] == [2, 2, 1, 2, 1]


def test_a_policy_grows_with_its_pool():
    dispatcher = PoolDispatcher(1, 1, 1)

    assert dispatcher.route(Stage.DENOISER, {}, None) is None
    assert dispatcher.route(Stage.DENOISER, {4: 1}, None) == 4
    assert dispatcher.denoiser_policy.num_instances == 5


def test_two_models_share_the_policy_of_the_pool_that_they_share_and_no_other():
    scheduler = Scheduler()
    first, second = PoolDispatcher(1, 1, 1, "round_robin"), PoolDispatcher(1, 1, 1, "least_work")
    for model, dispatcher in [("a", first), ("b", second)]:
        pools = [PoolId(Stage.ENCODER), PoolId(Stage.DENOISER, model)]
        scheduler.add_model(model, pools, dispatcher)
    for index in range(3):
        scheduler.handle(m.WorkerReady(WorkerId(Stage.ENCODER, index), slots=4), 0)

    jobs = [m.Submitted(m.JobId("", model), model=model) for model in "ab"]
    encoders = [h.worker.index for job in jobs for h in hand_outs(scheduler, job)]

    assert encoders == [0, 1]
    assert second.encoder_policy is first.encoder_policy
    assert second.denoiser_policy is not first.denoiser_policy
