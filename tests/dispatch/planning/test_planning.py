from dataclasses import replace

import pytest

from dispatch.messages import Stage
from dispatch.planning.profiles import Profile
from dispatch.planning.published import PUBLISHED
from dispatch.planning.search import Goal, capacity, fewest_gpus, fixed, plan
from dispatch.planning.simulator import Setup, Simulator
from dispatch.planning.traffic import PRODUCTION_MODELS, Arrival, poisson, production_day
from dispatch.planning.workers import Overheads

FREE = Overheads(0, 0, 0, 0)
PLAIN = Profile("made up", encode=0.5, step={1: 0.1}, decode=0.25, steps=10)


def setup(counts, profile=PLAIN, gpus=8, overheads=FREE):
    return Setup(profile, fixed(dict(zip(Stage, counts, strict=True))), gpus, overheads=overheads)


@pytest.mark.parametrize(
    ("counts", "gpus", "most"),
    [((1, 1, 1), 3, 1), ((1, 4, 1), 6, 2), ((0, 2, 0), 2, 2 / 1.75), ((1, 1, 1), 1, 1 / 1.75)],
)
def test_throughput_is_that_of_the_slowest_stage_or_of_the_shared_device(counts, gpus, most):
    assert capacity(setup(counts, gpus=gpus))[0] == pytest.approx(most, rel=0.02)


def test_waiting_at_one_worker_is_what_queueing_theory_gives():
    """For M/D/1 at half load, the mean wait is half a service time."""
    one = setup((0, 1, 0), replace(PLAIN, encode=0, decode=0))

    latencies = Simulator(one).run(poisson(0.5, 4000)).latencies

    assert sum(latencies) / len(latencies) == pytest.approx(1.5, rel=0.05)


def test_a_sample_joins_a_running_batch_at_its_next_step():
    batching = replace(PLAIN, encode=0, decode=0, step={1: 0.1, 3: 0.14})

    outcome = Simulator(setup((1, 1, 0), batching)).run([Arrival(0), Arrival(0.45)])

    assert outcome.ends == pytest.approx([0.5 + 5 * 0.12, 0.5 + 5 * 0.12 + 0.5])


def test_a_lone_worker_on_a_cpu_has_every_core():
    cpu = setup((0, 2, 0), replace(PLAIN, cores=2, speedup=1.75), gpus=0)

    assert Simulator(cpu).run([Arrival(0)]).latencies == pytest.approx([1])
    assert Simulator(cpu).run([Arrival(0)] * 2).latencies == pytest.approx([1.75] * 2)


def test_the_coordinator_is_a_limit_of_its_own():
    most, outcome = capacity(setup((0, 8, 0), overheads=replace(FREE, job=0.5)))

    assert most == pytest.approx(2, rel=0.05) and outcome.coordinator > 0.85


@pytest.mark.thorough
def test_fusing_wins_where_the_pipeline_fits_and_splitting_where_it_does_not():
    flux, goal = replace(PUBLISHED["flux.1-dev-h100"], steps=4), Goal(rate=3, p95=2)

    roomy, tight = (plan(flux, 4, memory, goal) for memory in (80e9, 30e9))

    assert roomy.best is roomy.fused
    assert tight.best is tight.split and "need 33.8 GB" in tight.fused
    assert tight.best.setup.sizes[Stage.DENOISER].most == 3 and tight.best.meets(goal)
    assert fewest_gpus(flux, 4, 80e9, goal) == 3


def test_a_production_day_has_the_published_shares():
    names = [str(number) for number in range(len(PRODUCTION_MODELS))]
    day = production_day(40_000, names)

    def share(condition):
        return sum(map(condition, day)) / len(day)

    assert len(names) == 86
    tops = [share(lambda a, top=top: int(a.model) < top) for top in (1, 3, 10)]
    assert tops == pytest.approx([0.31, 0.55, 0.87], abs=0.01)
    assert 24 * share(lambda a: a.time // 3600 == 14) == pytest.approx(9.2, rel=0.02)
    assert share(lambda a: a.samples == 8) == pytest.approx(0.148, abs=0.01)


def test_a_coordinator_with_time_to_spare_keeps_many_gpus_busy():
    setup = Setup(PUBLISHED["flux.1-dev-h100"], fixed({Stage.DENOISER: 56}), 56)

    _, outcome = capacity(setup)

    assert outcome.coordinator < 0.8 and outcome.utilisation > 0.95
