"""When a webhook is tried again, with a real receiver and a clock that only counts."""

import asyncio
import itertools
import time
from types import SimpleNamespace

import pytest

from dispatch.messages import JobId
from engine.job_service import webhooks
from engine.jobs import Status
from engine.store import Entry, Row
from tests.serving import webhook_receiver

DAY = 24 * 3600


@pytest.fixture
def waits(monkeypatch, tmp_path):
    """Gives the seconds before each post to a receiver that answers with these statuses."""

    def waits(statuses, headers=(), age=0):
        asked, sleep = [], asyncio.sleep
        clock = SimpleNamespace(**vars(asyncio) | {"sleep": lambda s: asked.append(s) or sleep(0)})
        monkeypatch.setattr(webhooks, "asyncio", clock)
        with webhook_receiver(statuses, headers=dict(headers)) as (url, _):
            entry = Entry(JobId("", "a"), "demo", {"webhook_url": url}, True, "", 0)
            row = Row(1, entry, entry.as_job(Status.CANCELLED), time.time() - age)
            asyncio.run(webhooks.Webhooks(["127.0.0.1"], None, tmp_path).deliver(row))
        return asked

    return waits


def test_a_receiver_that_is_gone_is_not_asked_again(waits):
    assert len(waits([500, 410, 200])) == 2


def test_retry_after_is_honoured(waits):
    assert waits([429, 200], {"Retry-After": "90"}) == [0, 90]


def test_it_is_tried_for_three_days_from_the_jobs_end_also_across_a_restart(waits):
    assert 3 * DAY < sum(waits(itertools.repeat(500))) < 3.5 * DAY
    assert len(waits(itertools.repeat(500), age=2.5 * DAY)) == 2
