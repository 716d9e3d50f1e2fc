import pytest

from dispatch.cluster.prefetch import HeldJob, prefetch
from dispatch.cluster.sizing import Size
from dispatch.scheduling.capacity import CapacityIndex
from dispatch.scheduling.slots import Slots

FIXED, ELASTIC = Size(2, 2), Size(0, 4)
LONG, ENDING = HeldJob(1, 5, 50, 60.0), HeldJob(1, 49, 50, 60.0)


@pytest.mark.parametrize(
    ("tokens", "size", "held", "expected"),
    [
        ([[], []], FIXED, [], (2, 0)),
        ([[4096], [4096]], FIXED, [LONG, LONG], (0, 0)),
        ([[4096], [4096]], FIXED, [LONG, ENDING], (0, 1)),
        ([[4096], [4096]], FIXED, [LONG, ENDING, HeldJob(1)], (0, 0)),
        ([[1024], [4096]], FIXED, [LONG, LONG], (3, 0)),
        ([[], []], FIXED, [HeldJob(4)], (0, 0)),
        ([], FIXED, [], (0, 0)),
        ([], ELASTIC, [], (0, 4)),
        ([[4096]], ELASTIC, [LONG, HeldJob(1)], (0, 2)),
    ],
)
def test_an_engine_takes_what_fits_now_and_what_soon_will(tokens, size, held, expected):
    denoisers = CapacityIndex()
    for index, taken in enumerate(tokens):
        denoisers.add(index, Slots(8, 4096, taken=dict(enumerate(taken))))

    assert prefetch(denoisers, size, held) == expected
