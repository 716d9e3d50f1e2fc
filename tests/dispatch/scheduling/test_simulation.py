from collections import Counter

import pytest

from dispatch.messages import Cause, Ending
from tests.dispatch.simulation import Simulation


@pytest.mark.parametrize(
    "seeds", [range(200), pytest.param(range(200, 2000), marks=pytest.mark.thorough)], ids=str
)
def test_every_promise_holds_through_many_schedules_of_faults(seeds):
    seen = Counter()
    for seed in seeds:
        try:
            seen += Simulation(seed).run()
        except Exception as error:
            error.add_note(f"replay it with: python -m tests.dispatch.simulation {seed}")
            raise

    causes = [Cause.DIED, Cause.SILENT, Cause.STALLED, Cause.DRAINED]
    endings = set(Ending) - {Ending.KEPT_LOSING_TENSORS}
    for kind in (*causes, *endings, "Suspect", "Keep", "Supersede", "Pause", "Abort", "TeamFailed"):
        assert seen[kind] > len(seeds) / 20, f"the schedules hardly ever came to {kind}"


def test_a_seed_replays_exactly():
    traces = [], []
    for trace in traces:
        Simulation(7, lambda *parts, trace=trace: trace.append(parts)).run()

    assert len(traces[0]) > 100 and traces[0] == traces[1]
