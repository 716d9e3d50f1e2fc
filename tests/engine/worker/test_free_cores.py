import os
import time

import pytest

from benchmarks.stress import busy_loops
from engine.worker.free_cores import FreeCores, Reading
from tests.serving import until


class Machine:
    def __init__(self):
        self.now = Reading(0, 0)
        self.cores = FreeCores(lambda: self.now)

    def run(self, seconds, free, working=True):
        for _ in range(round(seconds * 100)):
            self.cores.note_work(self.now.wall) if working else self.cores.note_rest()
            self.now = Reading(self.now.wall + 0.01, self.now.free + 0.01 * free)
        return self.cores.count


def test_the_count_follows_a_neighbour_that_comes_and_goes():
    machine = Machine()

    assert machine.run(0.1, 8) is None
    assert [machine.run(0.5, free) for free in (7.8, 5.1, 0.2, 8)] == [8, 5, 1, 8]


def test_what_the_other_stages_use_between_short_spells_of_work_does_not_count():
    machine = Machine()
    for _ in range(10):
        machine.run(0.03, 8)
        machine.run(1, 0, working=False)

    assert machine.cores.count == 8


@pytest.mark.skipif(len(os.sched_getaffinity(0)) > 8, reason="it keeps every core busy")
def test_real_neighbours_are_seen():
    def count():
        cores.note_work(time.monotonic())
        return cores.count

    cores = FreeCores()
    with busy_loops(len(os.sched_getaffinity(0))):
        assert until(count) == 1
