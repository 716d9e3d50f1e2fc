import pytest

from tests.families import arguments
from tests.serving import ENDLESS_STEPS, until


@pytest.fixture
def hold(client):
    """Takes denoiser slots with jobs that never end. Every job is cancelled after the test."""

    def hold(count):
        fields = arguments("flux", num_inference_steps=ENDLESS_STEPS)
        jobs = [client.submit(**fields) for _ in range(count)]
        for job in jobs:
            client.reached(job, "running")
        return jobs

    yield hold
    for status in ("queued", "running"):
        for job in client.json("/jobs", status=status, limit=1000)["data"]:
            client.cancel(job["id"])
    until(lambda: not any(worker["active"] for worker in client.workers()))
