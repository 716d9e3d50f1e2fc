"""Two front ends with one store, and engines of two slots each."""

import base64
import io
import json
import os
import secrets
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psutil
import pytest
from PIL import Image

from benchmarks.harness.server import free_port
from engine.broker.transport.session import PART_BYTES
from tests.adapting import called, loaded
from tests.engine.broker.stranger import stranger
from tests.families import arguments, assert_image_is_stock
from tests.pictures import distance, encoded
from tests.serving import (
    ENDLESS_STEPS,
    FUSED,
    a_server,
    assert_error,
    events,
    serving,
    until,
    webhook_receiver,
)

REQUEST = arguments("flux", num_inference_steps=4)
ENDLESS = arguments("flux", num_inference_steps=ENDLESS_STEPS)
KEY = "users-own-key"


class Fleet(ExitStack):
    def __init__(self, rabbit, database, model, folder):
        super().__init__()
        self.name, self.outputs, self.log = secrets.token_hex(4), folder / "outputs", folder / "log"
        self._log = self.enter_context(self.log.open("a"))
        self._rabbit, self._database, self._model = rabbit, database, model
        self._ports = [free_port() for _ in range(3)]

    def front_end(self, number, **options):
        flags = ["--broker", f"{self._rabbit.url}?heartbeat=5", "--queue-name", self.name]
        flags += ["--database-url", self._database, "--output-url", self.outputs]
        flags += ["--webhook-host", "127.0.0.1", "--webhook-secret", "whsec_" + "c2VjcmV0" * 4]
        flags += ["--port", self._ports[number], "--api-key", KEY, "--admin-api-key", KEY]
        return self.enter_context(
            serving(*flags, command="frontend", key=KEY, stderr=self._log, **options)
        )

    def engine(self):
        url = f"{self._rabbit.tls_url}?cafile={self._rabbit.certificate}"
        flags = ["--broker", url, "--queue-name", self.name, "--no-http", "--grace", 0]
        flags += ["--model", f"flux={self._model}", *FUSED, "--max-batch-size", 2]
        flags += ["--max-steps", ENDLESS_STEPS]
        return self.enter_context(a_server(*flags, stderr=self._log))


@pytest.fixture(scope="module")
def started(rabbit, postgres, checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("fleet")
    with Fleet(rabbit, postgres.new_database(), checkpoint("flux"), folder) as fleet:
        fleet.a, fleet.b = fleet.front_end(0), fleet.front_end(1)
        assert_error(fleet.a.get("/health"), 503, "unavailable")
        fleet.first = fleet.engine()
        # The queue exists for certain only once a job has gone through it.
        until(lambda: fleet.a.get("/health").is_success)
        fleet.a.generate(**REQUEST)
        yield fleet


@pytest.fixture
def fleet(started, rabbit):
    """Each test finds one idle engine and an empty queue, whatever the last one has done."""
    if started.first.process.poll() is not None:
        started.first = started.engine()
    for client in (started.a, started.b):
        until(lambda client=client: engines(client) == 1 and client.get("/health").is_success)
    with stranger(rabbit, started.name) as outsider:
        until(lambda: not outsider.depth("jobs.flux"))
    until(lambda: not started.a.json("/status")["engines"][0]["jobs"])
    return started


@pytest.fixture
def second(fleet):
    """Starts further engines, which are stopped after the test."""
    added = []
    yield lambda: added.append(fleet.engine()) or added[-1]
    for engine in added:
        engine.process.terminate()
        engine.process.wait(60)


def engines(client):
    return len(client.json("/status")["engines"])


@pytest.fixture
def hold(fleet):
    def hold(count):
        jobs = [fleet.a.submit(**ENDLESS) for _ in range(count)]
        return [fleet.a.reached(job, "running")["id"] for job in jobs]

    yield hold
    for status in ("queued", "running"):
        for job in fleet.a.json("/jobs", status=status, limit=1000)["data"]:
            fleet.a.cancel(job["id"])
    until(lambda: not any(engine["jobs"] for engine in fleet.a.json("/status")["engines"]))


@pytest.fixture
def outsider(rabbit, fleet):
    with stranger(rabbit, fleet.name) as client:
        yield client


@pytest.fixture
def assert_stock(fleet, checkpoint):
    def assert_stock(job, request=REQUEST):
        assert job["status"] == "succeeded", job["error"]
        fleet.b.assert_stock(job["outputs"][0], checkpoint("flux"), request)

    return assert_stock


def completed(client):
    return sum(worker["completed"] for worker in client.workers())


@pytest.mark.slow
def test_a_front_end_has_neither_torch_nor_ray(fleet):
    client = fleet.front_end(2, forked=False)
    until(lambda: client.get("/health").is_success)
    client.generate(**REQUEST)
    libraries = " ".join(m.path for m in psutil.Process(client.server.process.pid).memory_maps())
    client.server.process.terminate()
    client.server.process.wait(60)

    assert "pydantic_core" in libraries
    assert "libtorch" not in libraries and "_raylet" not in libraries


def test_the_fleet_is_shown_and_a_model_that_nobody_announced_is_a_404(fleet):
    status = fleet.b.json("/status")

    [engine], [model], [worker] = status["engines"], status["models"], status["workers"]
    assert (engine["serving"], model["engines"]) == (["flux"], [engine["id"]])
    assert (model["pipeline"], worker["engine"]) == ("FluxPipeline", engine["id"])
    assert [model["id"] for model in fleet.b.json("/v1/models")["data"]] == ["flux"]
    answer = fleet.b.post("/jobs", json={**REQUEST, "model": "sd"})
    assert_error(answer, 404, "model_not_found", "model")


def test_a_front_end_shows_its_engines_timeline_metrics_and_settings(fleet):
    job = fleet.a.generate(**REQUEST, request_id="watched")
    [engine] = fleet.b.json("/status")["engines"]

    [span] = [span for span in fleet.b.json("/timeline")["spans"] if span["job"] == job["id"]]
    assert (span["engine"], span["worker"], span["end"]) == (engine["id"], "denoiser-0", "finished")
    pages = [front.get("/metrics").text for front in (fleet.a, fleet.b)]
    assert all(f'triptych_worker_ready{{engine="{engine["id"]}"' in page for page in pages)
    assert until(lambda: fleet.log.read_text().count('job="watched"')) == 1
    assert "guidance_scale" in fleet.b.json("/v1/models/flux")["accepts"]["tasks"]["text"]["fields"]


def test_a_job_from_one_front_end_is_followed_and_cancelled_at_the_other(fleet, hold):
    first, _ = hold(2)
    job = fleet.a.submit(**ENDLESS)

    with fleet.b.stream("GET", f"/jobs/{job}/events") as answer:
        told = (event for event in events(answer) if event[0] != "heartbeat")
        assert next(told)[1]["position"] == 1
        fleet.b.cancel(first)
        assert [next(told)[1]["step"] for _ in range(30)] == list(range(1, 31))
        assert fleet.b.cancel(job)["status"] == "cancelled"
        *_, (name, last) = told

    assert (name, last) == ("cancelled", fleet.a.job(job))
    until(lambda: fleet.a.workers()[0]["active"] == 1)


def test_whoever_stores_a_result_the_front_end_with_the_client_answers(fleet, assert_stock):
    prompt = "a NUL \0, a quote ' and 100%s?"
    # The broker gives results to the two in turn.
    for client in (fleet.a, fleet.a, fleet.b, fleet.b):
        job = client.generate(**{**REQUEST, "prompt": prompt}, metadata={"\0": "é"})
        assert job["outputs"][0]["b64_json"] and job["metadata"] == {"\0": "é"}
        assert_stock(job, {**REQUEST, "prompt": prompt})
    answer = fleet.a.post("/v1/images/generations", content=json.dumps({**REQUEST, "\ud800": 1}))
    assert answer.json()["warnings"][0].startswith("\ud800: ignored")
    assert_error(fleet.a.get("/jobs", params={"after": "\0"}), 400, "invalid_request", "after")


def test_ids_leases_and_early_cancels_hold_across_front_ends(fleet, hold):
    hold(2)
    fields = {**REQUEST, "request_id": "leased", "lease_seconds": 4}
    renewed, forgotten = fleet.a.submit(**fields), fleet.a.submit(**REQUEST, lease_seconds=4)
    assert_error(fleet.b.post("/jobs", json=fields), 409, "duplicate_request", "request_id")
    assert_error(fleet.a.post("/jobs/early/cancel"), 404, "not_found")

    def renew():
        assert fleet.b.post(f"/jobs/{renewed}/keepalive").json()["status"] == "queued"
        return fleet.a.job(forgotten)["error"]

    assert until(renew)["code"] == "lease_expired"
    assert fleet.a.job(renewed)["status"] == "queued"
    answer = fleet.b.post("/jobs", json={**REQUEST, "request_id": "early"})
    assert_error(answer, 409, "cancelled", "request_id")


def test_work_waits_in_the_broker_by_priority_and_without_a_secret(fleet, hold, outsider, rabbit):
    holder, _ = hold(2)
    before = completed(fleet.a)
    doomed, low, plain, high = (fleet.a.submit(**REQUEST, priority=p) for p in (9, -1, 0, 1))
    fleet.b.cancel(doomed)

    assert outsider.depth("jobs.flux") == 4
    assert fleet.a.job(doomed)["status"] == "cancelled"
    assert [fleet.a.job(job)["position"] for job in (high, plain, low)] == [1, 2, 3]
    message = outsider.take(outsider.queue("jobs.flux"))
    outsider.publish("jobs.flux", message.body, message.message_id)
    assert json.loads(message.body)["tenant"].startswith("key:")
    seen = message.body.decode() + str(message.headers) + fleet.log.read_text()
    assert not any(secret in seen for secret in (KEY, rabbit.password, "tusk-pass"))

    fleet.a.cancel(holder)
    jobs = [fleet.a.ended(job) for job in (high, plain, low)]
    starts = [job["created_at"] + job["timings"]["queue"] for job in jobs]
    assert starts == sorted(starts) and completed(fleet.a) == before + 3


@pytest.mark.thorough
def test_a_job_that_the_brokers_own_bound_refuses_is_a_429_and_leaves_no_trace(fleet, hold, rabbit):
    hold(2)
    bound = json.dumps({"max-length": 1, "overflow": "reject-publish"})
    rabbit.control("set_policy", "bound", f"^{fleet.name}.jobs", bound)
    try:
        fleet.a.submit(**REQUEST)

        answer = fleet.a.post("/jobs", json={**REQUEST, "request_id": "refused"})

        assert "broker" in assert_error(answer, 429, "queue_full")
        assert_error(fleet.b.get("/jobs/refused"), 404, "not_found")
    finally:
        rabbit.control("clear_policy", "bound")


def test_a_body_over_the_brokers_limit_crosses_in_parts(fleet, outsider):
    noise = Image.frombytes("RGB", (2200, 2200), os.urandom(2200 * 2200 * 3))
    text = encoded(noise)
    assert len(text) > 16 * 2**20

    job = fleet.a.generate(**REQUEST, image=text)

    assert job["status"] == "succeeded" and outsider.depth("jobs.flux") == 0


@pytest.mark.thorough
def test_a_large_result_comes_back_in_parts(fleet, checkpoint):
    request = arguments("flux", num_inference_steps=1, width=384, height=384)

    outputs = fleet.a.generate(**request, n=16)["outputs"]

    assert sum(len(base64.b64decode(output["b64_json"])) for output in outputs) > PART_BYTES
    for output in (outputs[0], outputs[-1]):
        fleet.b.assert_stock(output, checkpoint("flux"), request)


def test_another_program_submits_straight_to_the_queue(outsider, checkpoint):
    inbox = outsider.inbox()
    outsider.submit("flux", "own-1", inbox, REQUEST)
    result, data = outsider.read(inbox)

    [output] = result["outputs"]
    assert (result["ticket"], output["bytes"]) == ("own-1", len(data))
    image = Image.open(io.BytesIO(data))
    assert_image_is_stock(image, checkpoint("flux"), REQUEST, output["seed"])
    outsider.submit("flux", "own-1", inbox, REQUEST)
    assert outsider.read(inbox)[1] == data
    outsider.submit("flux", "own-2", inbox, {"\ud800": ""})
    assert outsider.read(inbox)[0]["error"]["param"] == "\ud800"


@pytest.mark.parametrize(
    ("body", "headers", "says"),
    [
        (b'{"version": 1, "type": "job"}', {"signature": "0" * 64}, "signature"),
        (b"\x80\x04N.", {}, "not JSON"),
        (b'{"version": 2, "type": "job"}', {}, "version"),
        (b'{"version": 1, "type": "job", "ticket": "bad"}', {}, "reply_to"),
        (b"", {"parcel": "0" * 32, "parts": 2}, "parts"),
    ],
)
def test_a_bad_message_is_set_aside_with_the_reason(fleet, outsider, body, headers, says):
    outsider.publish("jobs.flux", body, "bad", **headers)

    dead = outsider.take(outsider.queue("dead"))

    assert dead.body == body and says in dead.headers["reason"]
    assert fleet.a.generate(**REQUEST)["status"] == "succeeded"


@pytest.mark.slow
def test_a_job_that_keeps_killing_engines_runs_alone_and_then_fails(fleet, hold, outsider):
    def lose_an_engine(strikes):
        """A consumer takes the job and drops it, which is all that a broker sees of a death."""
        holders, job = hold(2), fleet.a.submit(**ENDLESS)
        message = outsider.take(outsider.queue("jobs.flux"))
        outsider.publish("jobs.flux", message.body, message.message_id, strikes=strikes)
        outsider.do(outsider.take(outsider.queue("jobs.flux"), no_ack=False).nack())
        fleet.a.cancel(holders[0])
        return holders[1], job

    mate, guilty = lose_an_engine(strikes=2)
    assert "3 engines were lost" in fleet.b.ended(guilty)["error"]["message"]
    assert "3 engines" in outsider.take(outsider.queue("dead")).headers["reason"]
    fleet.a.cancel(mate)

    mate, suspect = lose_an_engine(strikes=1)
    until(lambda: "is to run alone" in fleet.log.read_text())
    later = fleet.a.submit(**REQUEST)
    assert fleet.a.job(suspect)["status"] == "queued"
    fleet.a.cancel(mate)
    until(lambda: fleet.a.job(suspect)["progress"]["step"] > 100)
    assert fleet.a.job(later)["status"] == "queued"
    fleet.a.cancel(suspect)
    assert fleet.a.ended(later)["status"] == "succeeded"


@pytest.mark.thorough
def test_a_job_that_the_broker_has_lost_is_sent_again(fleet, hold, outsider, assert_stock):
    holders, job = hold(2), fleet.a.submit(**REQUEST)
    outsider.take(outsider.queue("jobs.flux"))
    fleet.a.cancel(holders[0])

    assert_stock(fleet.b.ended(job))


def test_a_result_outlasts_the_database_and_every_front_end(
    fleet, hold, outsider, postgres, assert_stock
):
    holder, _ = hold(2)
    job, before = fleet.a.submit(**REQUEST), completed(fleet.a)
    ticket, _ = outsider.read(outsider.inbox("pulse"))[0]["jobs"]
    postgres.kill()
    assert_error(fleet.a.post("/jobs", json=REQUEST), 503, "unavailable")
    outsider.tell("cancel", ticket=ticket)
    until(lambda: completed(fleet.a) > before)
    for client in (fleet.a, fleet.b):
        client.server.process.kill()
        client.server.process.wait()
    postgres.start()

    fleet.a, fleet.b = fleet.front_end(0), fleet.front_end(1)

    assert_stock(fleet.b.ended(job))
    assert fleet.a.ended(holder)["status"] == "cancelled"


@pytest.mark.thorough
def test_200_jobs_end_once_while_an_engine_a_front_end_and_the_broker_are_killed(
    fleet, second, rabbit, hold, assert_stock
):
    doomed = second()
    requests = [{**REQUEST, "prompt": f"cat {number % 10}"} for number in range(200)]
    with webhook_receiver([200] * 10_000) as (url, received), ThreadPoolExecutor() as threads:

        def submit(first, last, *clients):
            for number in range(first, last):
                fields = {"request_id": str(number), "seed": number, "webhook_url": url}
                clients[number % len(clients)].submit(**requests[number], **fields)

        def go_on(count):
            """Until so many more jobs have ended."""
            reached = received.qsize() + count
            until(lambda: received.qsize() >= reached)

        holders = hold(4)
        submit(0, 170, fleet.a, fleet.b)
        for holder in holders:
            fleet.b.cancel(holder)
        go_on(10)
        doomed.process.kill()
        restarted = threads.submit(second)
        go_on(10)
        fleet.a.server.process.kill()
        go_on(10)
        assert fleet.b.json("/status")["queue"]["waiting"]
        rabbit.kill()
        submit(170, 185, fleet.b)
        fleet.a = fleet.front_end(0)
        rabbit.start()
        submit(185, 200, fleet.a, fleet.b)
        restarted.result()

        jobs = [fleet.a.ended(str(number)) for number in range(200)]
        endings = {}
        while len(endings) < 200 or not received.empty():
            posted = json.loads(received.get(timeout=60)[2])
            assert endings.setdefault(posted["id"], posted) == posted

    for job, request in zip(jobs, requests, strict=True):
        assert_stock(job, request)
        files = {
            told["outputs"][0]["url"].rpartition("/")[2]
            for told in (job, fleet.b.job(job["id"]), endings[job["id"]])
        }
        assert len(files) == 1


@pytest.mark.thorough
def test_a_job_that_outlasts_the_acknowledgement_timeout_is_run_once(fleet, second, hold, rabbit):
    second()
    rabbit.kill()
    rabbit.start({"consumer_timeout": 1000}, "-rabbit channel_tick_interval 500")
    try:
        until(lambda: engines(fleet.a) == 2)
        [job], log = hold(1), fleet.log
        most = 0

        def timeouts():
            nonlocal most
            most = max(most, sum(worker["active"] for worker in fleet.a.workers()))
            return log.read_text().count("delivery acknowledgement")

        until(lambda: timeouts() >= 6)
        assert (most, fleet.a.job(job)["status"]) == (1, "running")
    finally:
        rabbit.kill()
        rabbit.start()
    until(lambda: engines(fleet.a) == 2)


def test_an_admins_command_reaches_every_engine_or_the_one_that_is_named(fleet, second):
    second()
    until(
        lambda: (
            [len(f.json("/status")["models"][0]["engines"]) for f in (fleet.a, fleet.b)] == [2, 2]
        )
    )
    one, _ = (engine["id"] for engine in fleet.a.json("/status")["engines"])

    fleet.a.patch("/pools", json={"denoisers": "1:3"}).raise_for_status()

    assert fleet.a.json("/status")["models"][0]["pools"] == {"denoisers": "1:3"}
    status = fleet.b.patch("/pools", params={"engine": one}, json={"denoisers": 1}).json()
    assert status["models"][0]["pools"] == {"denoisers": 1}
    fleet.a.patch("/pools", json={"denoisers": 1}).raise_for_status()
    assert_error(fleet.a.post("/workers/denoiser-0/drain"), 400, "invalid_request", "engine")
    assert_error(fleet.a.post("/workers/none/drain"), 404, "not_found")


def test_engines_that_stop_give_their_jobs_back_and_new_ones_wait(fleet, second, outsider):
    both = fleet.first, second()
    running = fleet.a.reached(fleet.a.submit(**ENDLESS), "running")["id"]

    for engine in both:
        engine.process.terminate()
        assert engine.process.wait(60) == 0

    until(lambda: not fleet.b.json("/status")["engines"])
    assert_error(fleet.b.get("/health"), 503, "unavailable")
    waiting = fleet.b.submit(**REQUEST, model="flux")
    assert [fleet.a.job(job)["status"] for job in (running, waiting)] == ["running", "queued"]
    messages = [outsider.take(outsider.queue("jobs.flux")) for _ in range(2)]
    assert not any(message.redelivered or message.headers.get("strikes") for message in messages)

    fleet.a.delete("/models/flux").raise_for_status()
    assert fleet.b.ended(waiting)["error"]["code"] == "model_not_found"
    until(lambda: not fleet.b.json("/v1/models")["data"])


def test_a_chain_goes_on_from_an_output_that_another_front_end_made(fleet, checkpoint):
    first = fleet.a.generate(**REQUEST, seed=1)
    fields = {
        "image": {"job": first["id"]},
        "strength": 0.5,
        "then": [{"upscale": 2, "strength": 0.5}],
    }

    job = fleet.b.generate(**REQUEST, **fields, seed=2)

    stock, image = (
        loaded(checkpoint("flux"), "FluxImg2ImgPipeline"),
        fleet.a.image(first["outputs"][0]),
    )
    for side in (32, 64):
        sized = REQUEST | {
            "width": side,
            "height": side,
            "image": image.resize((side, side), Image.LANCZOS),
        }
        [image] = called(stock, 2, "pil", **sized, strength=0.5)
    assert distance(fleet.b.image(job["outputs"][0]), image) < 0.05
    assert job["progress"] == {"step": 4, "steps": 4}
