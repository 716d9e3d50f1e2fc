"""Each folder here was written by the release that it is named after, and must never change."""

from pathlib import Path

import pytest

RELEASES = ["a2fda21"]


@pytest.fixture(params=RELEASES)
def release(request):
    return Path(__file__).parent / request.param
