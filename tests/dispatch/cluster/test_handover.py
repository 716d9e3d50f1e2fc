"""A model takes another's devices in turn. Each GPU holds one denoiser."""

import pytest

from dispatch.cluster.placement import Needs, Node, Placement
from dispatch.cluster.scaler import Handover, ScaleDown, Scaler
from dispatch.cluster.sizing import Rules, Size
from dispatch.messages import PoolId, Stage
from dispatch.scheduling.loads import Load

OLD, NEW = PoolId(Stage.DENOISER, "old"), PoolId(Stage.DENOISER, "new")


class Rollout:
    def __init__(self, gpus, workers):
        self.placement = Placement(dict.fromkeys((OLD, NEW), Needs(True, weight_bytes=10)), 15)
        self.placement.set_nodes({"n": Node("n", "n", 8, 99, gpus)})
        self.scaler, self.now = Scaler(self.placement, Rules()), 0
        self.scaler.resize(OLD, Size(workers, workers))
        self.step()
        self.scaler.resize(NEW, Size(workers, workers))
        self.scaler.handovers = [Handover([OLD], [NEW])]

    def step(self, ready=True):
        """Give how many workers of each model then have a device."""
        self.now += 100
        for decision in self.scaler.decide({OLD: Load(), NEW: Load()}, self.now):
            if isinstance(decision, ScaleDown):
                self.scaler.note_gone(decision.worker)
        for worker in self.placement.devices if ready else ():
            self.scaler.note_ready(worker, 1, self.now)
        return tuple(sum(w.pool == pool for w in self.placement.devices) for pool in (OLD, NEW))


@pytest.mark.parametrize(
    ("gpus", "expected"),
    [
        (12, [(6, 6)] * 4),
        (8, [(6, 2), (5, 3), (4, 4), (3, 5)]),
        (6, [(5, 1), (4, 2), (3, 3), (3, 3)]),
    ],
)
def test_old_workers_go_one_by_one_as_far_as_needed_and_half_of_them_stay(gpus, expected):
    rollout = Rollout(gpus, workers=6)

    assert [rollout.step() for _ in expected] == expected
    assert not rollout.scaler.needs_rest(*rollout.scaler.handovers)


def test_a_new_model_that_never_gets_ready_costs_one_worker_and_only_until_it_is_removed():
    rollout = Rollout(gpus=4, workers=4)

    assert [rollout.step(ready=False) for _ in range(3)] == [(3, 1)] * 3

    rollout.scaler.handovers = []
    for decision in rollout.scaler.remove(NEW):
        rollout.scaler.note_gone(decision.worker)
    assert rollout.step() == (4, 0)


def test_the_last_old_worker_goes_only_once_its_model_is_at_rest():
    rollout = Rollout(gpus=1, workers=1)

    assert rollout.step() == (1, 0) and rollout.scaler.needs_rest(*rollout.scaler.handovers)

    rollout.scaler.handovers = [Handover([OLD], [NEW], at_rest=True)]
    assert [rollout.step(), rollout.step()] == [(0, 1)] * 2
