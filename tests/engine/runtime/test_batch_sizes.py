"""A learned batch size is kept for the next start, and losing it does no harm."""

import json

import pytest

from benchmarks.harness.faults import until
from tests.serving import FUSED, QUICK_PINGS, serving


@pytest.mark.thorough
def test_the_next_start_begins_with_the_size_that_was_kept(tmp_path, monkeypatch):
    monkeypatch.delenv("TRIPTYCH_BATCH_TOKENS")
    flags, file = ["--state-dir", tmp_path, *FUSED, *QUICK_PINGS], tmp_path / "batch-sizes.json"
    file.write_text("{damaged")
    with serving(*flags) as client:
        assert client.workers()[0]["batch_tokens"] > 1
        until(lambda: "allowed" in file.read_text())
    [key] = json.loads(file.read_text())
    file.write_text(json.dumps({key: {"allowed": 10**6, "paying": 0, "ceiling": 777}}))

    with serving(*flags) as client:
        assert client.workers()[0]["batch_tokens"] == 777
    with serving(*flags, "--dtype", "bfloat16") as client:
        assert client.workers()[0]["batch_tokens"] != 777
