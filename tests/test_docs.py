import re
from pathlib import Path

TESTS = Path(__file__).parent


def test_every_promise_names_a_test_that_exists():
    page = (TESTS.parent / "docs" / "reliability.md").read_text()
    cells = re.findall(r"\| (?:`(\S+\.py)`: )?`(test_\w+)` \|", page)

    assert len(cells) == page.count("`test_") > 20
    for file, name in cells:
        assert f"def {name}(" in (TESTS / (file or "engine/test_failover.py")).read_text()
