"""The `/jobs` routes, on one denoiser with two slots and a queue of four."""

import itertools
import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import httpx
import pytest
from standardwebhooks import Webhook

from tests.families import arguments
from tests.serving import ENDLESS_STEPS, assert_error, events, serving, until, webhook_receiver

REQUEST = arguments("flux")
ENDLESS = arguments("flux", num_inference_steps=ENDLESS_STEPS)
SECRET = "whsec_" + "c2VjcmV0" * 4


@pytest.fixture(scope="module")
def client(checkpoint, door):
    flags = [*door, "--model", checkpoint("flux"), "--max-batch-size", 2, "--batch-tokens", 10**6]
    flags += ["--max-queue", 4, "--max-steps", ENDLESS_STEPS]
    with serving(*flags, "--webhook-host", "127.0.0.1", "--webhook-secret", SECRET) as client:
        yield client


def connect(client, request_line, body=b"", receive_buffer=None):
    connection = socket.socket()
    if receive_buffer:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
    connection.settimeout(60)
    connection.connect((client.base_url.host, client.base_url.port))
    head = f"{request_line} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
    connection.sendall(head.encode() + body)
    return closing(connection)


def test_a_job_is_queued_read_fetched_and_deleted(client, checkpoint):
    accepted = client.post("/jobs", json={**REQUEST, "request_id": "mine"})
    assert (accepted.status_code, accepted.json()["status"]) == (202, "queued")

    [output] = client.ended("mine")["outputs"]
    assert "b64_json" not in output and "mine" not in output["url"]
    assert httpx.get(output["url"], trust_env=False).headers["content-type"] == "image/png"
    client.assert_stock(output, checkpoint("flux"), REQUEST)
    assert client.cancel("mine")["status"] == "succeeded"

    assert client.delete("/jobs/mine").is_success
    assert_error(client.get("/jobs/mine"), 404, "not_found")
    assert_error(client.get(output["url"]), 404, "not_found")
    assert client.generate(**REQUEST, request_id="mine")["id"] == "mine"


def test_history_is_paged_filtered_and_wiped(client, hold):
    client.delete("/jobs")
    finished = [client.generate(**REQUEST) for _ in range(3)]
    running, queued = hold(2), client.submit(**REQUEST)

    def page(**params):
        answer = client.json("/jobs", **params)
        return [job["id"] for job in answer["data"]], answer["has_more"]

    newest_first = [queued, *running[::-1], *(job["id"] for job in finished[::-1])]
    assert page(limit=4) == (newest_first[:4], True)
    assert page(limit=2, after=newest_first[3]) == (newest_first[4:], False)
    assert page(status="queued") == ([queued], False)
    assert page(status="running") == (running[::-1], False)
    assert page(status="succeeded") == (newest_first[3:], False)
    for param in ("limit", "status", "after"):
        assert_error(client.get("/jobs", params={param: "nonsense"}), 400, "invalid_request", param)

    assert client.delete("/jobs").json() == {"deleted": 3}
    assert page() == (newest_first[:3], False)
    assert client.get(finished[0]["outputs"][0]["url"]).status_code == 404


def test_a_full_queue_answers_429_until_there_is_room(client, hold):
    hold(2)
    waiting = [client.submit(**REQUEST) for _ in range(4)]
    assert [client.job(job)["position"] for job in waiting] == [1, 2, 3, 4]
    assert client.json("/status")["queue"] == {"waiting": 4, "capacity": 4}

    for route, stream in [("/jobs", False), ("/generate", False), ("/generate", True)]:
        answer = client.post(route, json={**REQUEST, "stream": stream})
        assert_error(answer, 429, "queue_full")
        assert int(answer.headers["retry-after"]) >= 1

    client.cancel(waiting[0])
    assert client.job(client.submit(**REQUEST))["position"] == 4


def test_an_id_is_taken_once_whether_its_job_is_live_or_finished(client, hold):
    fields = {**REQUEST, "request_id": "twice"}
    with ThreadPoolExecutor(8) as threads:
        answers = list(threads.map(lambda _: client.post("/jobs", json=fields), range(8)))
    assert sorted(answer.status_code for answer in answers) == [202, *[409] * 7]

    first = client.ended("twice")
    assert_error(client.post("/generate", json=fields), 409, "duplicate_request", "request_id")
    assert client.job("twice") == first


def test_a_cancel_that_overtakes_its_submit_is_remembered(client):
    assert_error(client.post("/jobs/early/cancel"), 404, "not_found")

    answer = client.post("/jobs", json={**REQUEST, "request_id": "early"})

    assert_error(answer, 409, "cancelled", "request_id")


def test_a_cancel_frees_the_slot_and_leaves_the_batch_mate_untouched(client, hold, checkpoint):
    [doomed], request = hold(1), arguments("flux", num_inference_steps=600)
    mate = client.submit(**request)
    client.reached(mate, "running")
    successor = client.submit(**ENDLESS)

    assert [client.cancel(doomed)["status"] for _ in range(2)] == ["cancelled"] * 2

    client.reached(successor, "running")
    client.assert_stock(client.ended(mate)["outputs"][0], checkpoint("flux"), request)


def test_whoever_waits_for_a_job_hears_that_it_was_cancelled(client, hold):
    with ThreadPoolExecutor() as threads:
        answer = threads.submit(client.post, "/generate", json={**ENDLESS, "request_id": "awaited"})
        until(lambda: client.get("/jobs/awaited").is_success)
        client.delete("/jobs/awaited")

    assert_error(answer.result(), 409, "cancelled")


def test_a_cancel_at_any_moment_of_a_job_never_touches_the_next(client, checkpoint):
    short = arguments("flux", num_inference_steps=2)
    endings = set()
    for polls in range(200):
        doomed, following = client.submit(**short), client.submit(**short)
        for _ in range(polls):
            client.job(doomed)
        endings.add(client.cancel(doomed)["status"])

        client.assert_stock(client.ended(following)["outputs"][0], checkpoint("flux"), short)
        if polls >= 10 and "succeeded" in endings:
            break
    assert "succeeded" in endings and endings <= {"cancelled", "succeeded"}


@pytest.mark.parametrize("stream", [False, True])
def test_hanging_up_on_generate_cancels(client, hold, stream):
    name = f"hung-up-{stream}"
    body = json.dumps({**ENDLESS, "request_id": name, "stream": stream}).encode()
    with connect(client, "POST /generate", body):
        until(lambda: client.get(f"/jobs/{name}").json().get("status") == "running")

    assert client.ended(name)["status"] == "cancelled"
    until(lambda: client.workers("denoiser")[0]["active"] == 0)


def test_events_tell_the_position_each_step_and_the_end(client, hold, checkpoint):
    holders = hold(2)
    ahead, job = client.submit(**ENDLESS), client.submit(**REQUEST)

    with client.stream("GET", f"/jobs/{job}/events") as answer:
        assert answer.headers["content-type"].startswith("text/event-stream")
        stream = events(answer)
        name, data = next(stream)
        assert (name, data["position"]) == ("queued", 2) and data["estimated_wait"] >= 0
        assert next(stream)[0] == "heartbeat"
        stream = (event for event in stream if event[0] != "heartbeat")
        client.cancel(ahead)
        assert next(stream)[1]["position"] == 1
        client.cancel(holders[0])
        *steps, (name, final) = stream

    assert steps == [("progress", {"id": job, "step": i, "steps": 12}) for i in range(1, 13)]
    assert (name, final) == ("succeeded", client.job(job))
    with client.stream("GET", f"/jobs/{job}/events") as answer:
        assert list(events(answer)) == [("succeeded", final)]


def test_a_late_listener_gets_the_present_step_and_its_leaving_cancels_nothing(client, hold):
    [job] = hold(1)
    until(lambda: client.job(job)["progress"]["step"] >= 20)

    with client.stream("GET", f"/jobs/{job}/events") as answer:
        name, data = next(events(answer))

    assert name == "progress" and data["step"] >= 20
    until(lambda: client.job(job)["progress"]["step"] > data["step"] + 200)


def test_generate_can_stream_with_the_image_in_the_last_event(client, checkpoint):
    with client.stream("POST", "/generate", json={**REQUEST, "stream": True}) as answer:
        *before, (name, job) = [event for event in events(answer) if event[0] != "heartbeat"]

    assert [name for name, _ in before] == ["queued", *["progress"] * 12]
    assert name == "succeeded" and job["outputs"][0]["b64_json"]
    client.assert_stock(job["outputs"][0], checkpoint("flux"), REQUEST)


@pytest.mark.thorough
def test_a_listener_that_stops_reading_is_dropped_and_slows_nobody(client, hold):
    job = client.submit(**ENDLESS, request_id="x" * 200)  # long events fill the connection soon
    with (
        connect(client, f"GET /jobs/{job}/events", receive_buffer=1024) as stalled,
        client.stream("GET", f"/jobs/{job}/events") as answer,
    ):
        # Another listener follows until that connection must be full, and five heartbeats more.
        healthy = events(answer)
        next(name for name, data in healthy if name == "progress" and data["step"] > 800)
        assert len(list(itertools.islice((e for e in healthy if e[0] == "heartbeat"), 5))) == 5

        received = b""
        while not received.endswith(b"\r\n0\r\n\r\n"):
            received += stalled.recv(65536)
            assert len(received) < 500_000

    assert b"connection_stalled" in received.rpartition(b"event: ")[2]
    assert client.job(job)["status"] == "running"


def test_a_lease_runs_out_unless_it_is_renewed(client, hold):
    hold(2)
    renewed, forgotten = (client.submit(**REQUEST, lease_seconds=3) for _ in range(2))

    def renew():
        assert client.post(f"/jobs/{renewed}/keepalive").json()["status"] == "queued"
        return client.job(forgotten)["error"]

    assert until(renew)["code"] == "lease_expired"
    assert client.job(renewed)["status"] == "queued"
    assert client.ended(renewed)["error"]["code"] == "lease_expired"


def test_a_short_urgent_job_overtakes_long_ones_and_all_match_stock(client, door, hold, checkpoint):
    long, short = (arguments("flux", num_inference_steps=steps) for steps in (200, 4))
    long |= {"width": 64, "height": 64}
    slow = [client.submit(**long) for _ in range(2)]
    for job in slow:
        client.reached(job, "running")

    urgent = client.generate(**short, priority=1)

    # Behind a broker, it overtakes only if the engine happens to be taking one more job.
    if not door:
        spans = client.json("/timeline")["spans"]
        assert "paused" in {span["end"] for span in spans if span["job"] in slow}
        assert [client.job(job)["status"] for job in slow] == ["running"] * 2
    client.assert_stock(urgent["outputs"][0], checkpoint("flux"), short)
    for job in slow:
        client.assert_stock(client.ended(job)["outputs"][0], checkpoint("flux"), long)


def test_a_webhook_is_signed_and_retried_but_never_redirected(client):
    with webhook_receiver([307, 500, 204]) as (url, received):
        job = client.submit(**REQUEST, webhook_url=url)
        posts = [received.get(timeout=60) for _ in range(3)]

    assert len({headers["webhook-id"] for _, headers, _ in posts}) == 1
    for path, headers, body in posts:
        assert path == "/hook"
        assert Webhook(SECRET).verify(body, headers) == client.job(job)


@pytest.mark.parametrize(
    "url",
    [
        "http://localhost/hook",
        "http://127.0.0.2/hook",
        "http://127.0.0.1@127.0.0.2/",
        "http://127.0.0.2#@127.0.0.1/",
        "http://127.0.0.1:99999/",
        "ftp://127.0.0.1/",
        "http://127.0.0.1/\r\nX: y",
        "",
    ],
)
def test_any_other_webhook_is_refused(client, url):
    answer = client.post("/jobs", json={**REQUEST, "webhook_url": url})
    assert_error(answer, 400, "invalid_request", "webhook_url")
