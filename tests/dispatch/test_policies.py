import ast
import sys
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import dispatch
from dispatch import MaxFreeSlotsFirst, PoolDispatcher, RoundRobin, create_dispatch_policy

NAMES = ["round_robin", "max_free_slots", "least_work"]


def test_round_robin_takes_turns_and_passes_over_full_instances():
    policy = RoundRobin(3)
    assert [policy.select() for _ in range(4)] == [0, 1, 2, 0]
    assert [policy.select_with_capacity([1, 0, 5]) for _ in range(3)] == [2, 0, 2]


def test_max_free_slots_takes_the_emptiest():
    policy = MaxFreeSlotsFirst(3, max_slots_per_instance=4)
    assert policy.select([3, 1, 2]) == 1
    assert policy.select([9, 7, 5]) == 2
    assert policy.select_with_capacity([3, 1, 2]) == 0


def test_max_free_slots_keeps_its_own_count_when_given_none():
    policy = MaxFreeSlotsFirst(3)
    assert [policy.select() for _ in range(3)] == [0, 1, 2]
    policy.record_completion(1)
    assert policy.select() == 1


@pytest.mark.parametrize("name", NAMES)
def test_ties_are_shared_evenly_among_the_tied(name):
    policy = create_dispatch_policy(name, 5, max_slots_per_instance=2)
    picks = Counter(policy.select_with_capacity([2, 0, 0, 2, 2]) for _ in range(30))
    assert picks == {0: 10, 3: 10, 4: 10}


@pytest.mark.parametrize("name", NAMES)
def test_a_full_pool_has_no_capacity_but_select_still_answers(name):
    policy = create_dispatch_policy(name, 2)
    assert policy.select_with_capacity([0, 0]) is None
    assert policy.select([1, 1]) in (0, 1)


@pytest.mark.parametrize("name", NAMES)
def test_threads_share_a_policy_without_losing_a_turn(name):
    policy = create_dispatch_policy(name, 4)
    with ThreadPoolExecutor(8) as threads:
        picks = Counter(threads.map(lambda _: policy.select(), range(4000)))
    assert picks == dict.fromkeys(range(4), 1000)


@pytest.mark.parametrize("name", NAMES)
def test_a_resized_policy_uses_exactly_its_new_instances(name):
    policy = create_dispatch_policy(name, 4)
    for size in (4, 2, 5):
        policy.resize(size)
        assert policy.num_instances == size
        assert {policy.select_with_capacity([1] * 5) for _ in range(10)} == set(range(size))


def test_bad_sizes_and_names_are_value_errors():
    with pytest.raises(ValueError, match="at least 1"):
        RoundRobin(0)
    with pytest.raises(ValueError, match="at least 1"):
        PoolDispatcher(1, 0, 1)
    with pytest.raises(ValueError, match="round_robin, max_free_slots"):
        create_dispatch_policy("fastest", 2)


def test_each_stage_has_a_policy_of_its_own():
    dispatcher = PoolDispatcher(2, 3, 2, denoiser_policy="max-free-slots", max_slots_per_instance=4)

    assert isinstance(dispatcher.denoiser_policy, MaxFreeSlotsFirst)
    assert [dispatcher.select_encoder(), dispatcher.select_decoder()] == [0, 0]
    assert dispatcher.select_encoder_with_capacity([1, 1]) == 1
    assert dispatcher.select_decoder_with_capacity([1, 0]) == 0
    assert dispatcher.select_denoiser([2, 2, 0]) == 2
    assert dispatcher.select_denoiser_with_capacity([1, 3, 2]) == 1


def test_dispatch_imports_only_the_standard_library_and_no_clock():
    importers = defaultdict(set)
    for file in Path(dispatch.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                for alias in node.names:
                    importers[alias.name.partition(".")[0]].add(file.name)
            elif isinstance(node, ast.ImportFrom):
                importers[node.module.partition(".")[0]].add(file.name)

    assert importers.keys() - sys.stdlib_module_names == {"dispatch"}
    assert not importers.keys() & {"time", "datetime", "asyncio", "os", "socket"}
    assert importers["random"] == {"traffic.py"}, "only simulated requests are drawn at random"
