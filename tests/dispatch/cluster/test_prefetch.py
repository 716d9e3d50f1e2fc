import pytest

from dispatch.cluster.prefetch import Holding, appetite
from dispatch.cluster.sizing import Size
from dispatch.scheduling.capacity import Roster
from dispatch.scheduling.slots import Slots

FIXED, ELASTIC = Size(2, 2), Size(0, 4)
LONG, ENDING = Holding(1, 5, 50, 60.0), Holding(1, 49, 50, 60.0)


@pytest.mark.parametrize(
    ("tokens", "size", "held", "expected"),
    [
        ([[], []], FIXED, [], (2, 0)),
        ([[4096], [4096]], FIXED, [LONG, LONG], (0, 0)),
        ([[4096], [4096]], FIXED, [LONG, ENDING], (0, 1)),
        ([[4096], [4096]], FIXED, [LONG, ENDING, Holding(1)], (0, 0)),
        ([[1024], [4096]], FIXED, [LONG, LONG], (3, 0)),
        ([[], []], FIXED, [Holding(4)], (0, 0)),
        ([], FIXED, [], (0, 0)),
        ([], ELASTIC, [], (0, 4)),
        ([[4096]], ELASTIC, [LONG, Holding(1)], (0, 2)),
    ],
)
def test_an_engine_takes_what_fits_now_and_what_soon_will(tokens, size, held, expected):
    denoisers = Roster()
    for index, taken in enumerate(tokens):
        denoisers.add(index, Slots(8, 4096, taken=dict(enumerate(taken))))

    assert appetite(denoisers, size, held) == expected
