import openai
import pytest

from tests.families import arguments
from tests.serving import ENDLESS_STEPS, until


@pytest.fixture(scope="module")
def api(client):
    """The `openai` package, pointed at the module's server."""
    with openai.OpenAI(
        base_url=f"{client.server.url}/v1",
        api_key=client.headers.get("authorization", "none").removeprefix("Bearer "),
        max_retries=0,
        http_client=openai.DefaultHttpxClient(trust_env=False),
    ) as api:
        yield api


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


@pytest.fixture
def arm(checkpoint):
    """Arms a fault of `tests.faulty_pipeline`, and gives the file whose removal disarms it."""
    faults = checkpoint("faulty") / "faults"

    def arm(component, fault, number=1):
        (faults / "new").write_text(f"{fault} {number}")
        return (faults / "new").rename(faults / component)

    yield arm
    for file in faults.iterdir():
        file.unlink()


@pytest.fixture
def assert_stock(client, checkpoint):
    """For a job of the faulty pipeline, which is Stable Diffusion at heart."""

    def assert_stock(job, request):
        assert job["status"] == "succeeded", job["error"]
        for output in job["outputs"]:
            client.assert_stock(output, checkpoint("sd"), request)

    return assert_stock
