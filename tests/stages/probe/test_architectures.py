"""Every miniature architecture against stock, and against what the docs say of it."""

import pytest

from stages.probe.stock import Stock
from tests.architectures import ARCHITECTURES, table

pytestmark = pytest.mark.usefixtures("quick_collections")

QUICK = {"sd", "sdxl", "sd3", "flux", "flux2", "flux_kontext", "qwen_image", "z_image", "ddpm"}
QUICK |= {"wan", "wan_i2v", "wan_vace", "ltx2_with_sound", "stable_audio_open", "ace"}


@pytest.fixture
def stock_calls(monkeypatch):
    calls, make = [], Stock.make

    def watched(*call):
        calls.append((*call, make(*call)))
        return calls[-1][-1]

    monkeypatch.setattr(Stock, "make", watched)
    return calls


@pytest.mark.parametrize(
    "name",
    [n if n in QUICK else pytest.param(n, marks=pytest.mark.thorough) for n in ARCHITECTURES],
)
def test_an_architecture_matches_stock_and_is_served_as_documented(name, checkpoint, stock_calls):
    report = table.report_on(name, checkpoint(name))

    assert max(report.errors.values()) <= 1
    assert table.row(name, report) in table.documented_rows()
    # Matching would say little if another sample's prompt or noise gave the same picture.
    stock, request, seed, made = stock_calls[0]
    others = [stock.make(request, seed + 1)]
    if "prompt" in request:
        others.append(stock.make(request | {"prompt": "a photo of a cat"}, seed))
    assert min(other.difference(made) for other in others) > 3


def test_the_table_has_every_architecture_and_25_different_denoisers():
    cells = [row.strip("| ").split(" | ") for row in table.documented_rows()]

    assert sorted(row[0] for row in cells) == sorted(a.title for a in ARCHITECTURES.values())
    assert len({row[1] for row in cells}) >= 25
    assert sum("Ulysses" in row[-1] for row in cells) >= 16 and "no" not in [r[-1] for r in cells]
