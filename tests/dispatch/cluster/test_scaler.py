"""The scaler's rules, seen through the simulator: FLUX-like models whose images take 5 s."""

import random
from collections import Counter, defaultdict
from dataclasses import replace

import pytest

from dispatch.cluster.scaler import SCALE_SECONDS
from dispatch.cluster.sizing import Rules, Size
from dispatch.messages import Stage
from dispatch.planning.profiles import Profile
from dispatch.planning.simulator import Setup, Simulator
from dispatch.planning.traffic import Arrival, poisson
from dispatch.planning.workers import Overheads
from tests.dispatch.seeds import seeds

ENCODER, DENOISER, DECODER = Stage
START, IDLE = 30, 300
PROFILE = Profile("made up", 0.1, {1: 0.5}, 0.1, 10, weights={ENCODER: 1, DENOISER: 10, DECODER: 1})
RANGE = Size(0, 8)


class Watched(Simulator):
    """Notes when each worker had a device, and checks the memory of every GPU."""

    def __init__(self, models="", gpus=8, room=14, size=RANGE, profile=PROFILE, **rules):
        self.lives, self._since = defaultdict(list), {}
        sizes, denoisers = dict.fromkeys(Stage, size), dict.fromkeys(models, size)
        setup = Setup(profile, sizes, gpus, denoisers=denoisers, rules=Rules(**rules))
        super().__init__(replace(setup, budget=room, overheads=Overheads(0, 0, 0, 0)))

    def _scale(self, start_seconds):
        super()._scale(start_seconds)
        placement = self._placement
        for worker in placement.devices:
            self._since.setdefault(worker, self._clock.now)
        loaded = Counter()
        for worker in self._workers:
            loaded[placement.devices[worker]] += placement.needs[worker.pool].weight_bytes
        assert max(loaded.values(), default=0) <= self._setup.budget

    def _end_process(self, worker):
        if worker in self._since:
            self.lives[worker.stage].append((self._since.pop(worker), self._clock.now))
        super()._end_process(worker)

    def present(self, stage=None):
        return sorted(w.pool_name for w in self._placement.devices if stage in (None, w.stage))


def test_a_request_wakes_each_pool_a_stage_ahead_and_all_sleep_again():
    server = Watched()

    [seconds] = server.run([Arrival(100)], until=1000).latencies

    assert seconds == pytest.approx(2 * START + 0.2, abs=0.1)
    [encoder], [denoiser], [decoder] = (server.lives[stage] for stage in Stage)
    assert (encoder[0], denoiser[0], decoder[0]) == pytest.approx((100, 100, 130.1))
    assert decoder[1] == pytest.approx(100 + seconds + IDLE, abs=SCALE_SECONDS)
    assert not server.present()


def test_without_prewarm_the_three_starts_come_one_after_another():
    assert Watched(prewarm=False).run([Arrival(0)]).latencies[0] == pytest.approx(3 * START + 5.2)


def test_a_worker_that_work_in_flight_will_need_outlasts_any_timeout():
    slow = replace(PROFILE, encode=500, step={1: 100})
    server = Watched(profile=slow, idle_timeout=5)

    [seconds] = server.run([Arrival(0)], until=2000).latencies

    assert seconds == pytest.approx(START + 1500.1)
    assert [len(server.lives[stage]) for stage in Stage] == [1, 1, 1]


@pytest.mark.parametrize(("images", "denoisers"), [(3, 1), (20, 4), (200, 8)])
def test_a_pool_grows_only_by_workers_that_would_be_up_in_time_to_help(images, denoisers):
    server = Watched()

    server.run([Arrival(0)] * images, until=2000)

    assert [len(server.lives[stage]) for stage in Stage] == [1, denoisers, 1]


def test_a_pool_shrinks_after_a_burst_although_light_work_reaches_every_worker():
    server = Watched()

    server.run([*[Arrival(0)] * 200, *(Arrival(time) for time in range(20, 1500, 20))])

    assert len(server.lives[DENOISER]) == 7 and len(server.present(DENOISER)) == 1


@pytest.mark.parametrize("seed", seeds(2, thorough=5))
def test_a_steady_load_does_not_make_a_pool_flap(seed):
    server = Watched()

    outcome = server.run(poisson(0.5, 900, seed=seed))

    assert all(end - began >= START + IDLE for began, end in server.lives[DENOISER])
    assert outcome.starts <= 12 and outcome.percentile(90) < 2 * START


@pytest.mark.parametrize(("reserve", "kept"), [(0, []), (1, ["b"]), (2, ["b", "b"])])
def test_the_reserve_is_the_busiest_models_leading_denoisers_and_no_other_worker(reserve, kept):
    arrivals = [*[Arrival(0, "b")] * 40, *[Arrival(200, "a")] * 20]
    soon, late = Watched("ab", reserve=reserve), Watched("ab", reserve=reserve)

    soon.run(arrivals, until=1500)
    late.run(arrivals, until=4000)

    assert (soon.present(), soon.present(DENOISER), late.present()) == (kept, kept, [])


def test_the_least_recently_used_model_gives_way():
    server = Watched("abcd", gpus=3, idle_timeout=10**6)

    server.run([Arrival(100 * place, model) for place, model in enumerate("abcad")])

    assert server.present(DENOISER) == ["a", "c", "d"]


def test_a_worker_that_is_needed_two_stages_on_does_not_give_way_while_an_idle_one_can():
    heavy = replace(PROFILE, encode=100, weights=dict.fromkeys(Stage, 10))
    server = Watched("abc", gpus=4, profile=heavy, idle_timeout=10**6)

    server.run([Arrival(0, "a"), Arrival(300, "b"), Arrival(600, "c")])

    assert server.present(DENOISER) == ["b", "c"] and DECODER not in server.lives


def test_devices_move_from_the_idlest_pool_to_the_bottleneck():
    server = Watched("ab", gpus=4, idle_timeout=10**6)
    trickle = [Arrival(time, "a") for time in range(400, 600, 20)]

    server.run(sorted([*[Arrival(0, "a")] * 100, *trickle, *[Arrival(400, "b")] * 100]))

    assert server.present(DENOISER) == ["a", "b", "b", "b"]


def test_a_rare_model_gets_its_turn_on_the_one_gpu_that_a_busy_model_never_leaves():
    server = Watched("ab", gpus=1)

    outcome = server.run([*[Arrival(0, "a")] * 300, Arrival(70, "b")])

    assert outcome.latencies[-1] < 4 * START and len(server.lives[DENOISER]) == 2


def test_a_fixed_pool_never_gives_way():
    server = Watched(gpus=1, size=Size(1, 1))

    server.run([Arrival(0)], until=2000)

    assert not server.lives and len(server.present()) == 3


@pytest.mark.parametrize("seed", seeds(15, thorough=60))
def test_every_job_ends_within_the_memory_whatever_the_models_and_devices(seed):
    rng = random.Random(seed)
    models, size = "abcde"[: rng.randint(1, 5)], Size(0, rng.randint(1, 4))
    rules = {"idle_timeout": rng.choice([1, 60]), "reserve": rng.randint(0, 2)}
    rules["prewarm"] = rng.random() < 0.7
    server = Watched(models, rng.randint(1, 4), rng.choice([12, 25]), size, **rules)
    times = sorted(rng.uniform(0, rng.choice([10, 600])) for _ in range(25))

    outcome = server.run([Arrival(t, rng.choice(models), rng.choice([1, 4])) for t in times])

    assert max(outcome.latencies) < 1500
