"""Talking to a real server over HTTP."""

import base64
import io
import json
import queue
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import psutil
from PIL import Image

from benchmarks.harness.faults import until
from benchmarks.harness.server import running_server
from tests import forking
from tests.families import assert_image_is_stock

FUSED = ("--encoders", 0, "--decoders", 0)
"""One worker, which starts soonest."""

QUICK_PINGS = ("--ping-interval", 1)
"""A silent worker is then given up after 3 s, and a lost one is replaced three times as soon."""


ENDLESS_STEPS = 200_000


class Client(httpx.Client):
    def __init__(self, server, key=None):
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        super().__init__(base_url=server.url, headers=headers, timeout=180, trust_env=False)
        self.server = server

    def json(self, path, **params):
        return self.get(path, params=params).raise_for_status().json()

    def generate(self, **fields):
        answer = self.post("/generate", json=fields)
        assert answer.status_code == 200, answer.text
        return answer.json()

    def submit(self, **fields):
        answer = self.post("/jobs", json=fields)
        assert answer.status_code == 202, answer.text
        return answer.json()["id"]

    def job(self, job_id):
        return self.json(f"/jobs/{job_id}")

    def cancel(self, job_id):
        return self.post(f"/jobs/{job_id}/cancel").raise_for_status().json()

    def reached(self, job_id, *statuses):
        return until(lambda: (job := self.job(job_id))["status"] in statuses and job)

    def ended(self, job_id):
        return self.reached(job_id, "succeeded", "failed", "cancelled")

    def workers(self, stage=None):
        return [w for w in self.json("/status")["workers"] if stage in (None, w["stage"])]

    def all_ready(self):
        return all(worker["state"] == "ready" for worker in self.workers())

    def image(self, output):
        inline = output.get("b64_json")
        data = base64.b64decode(inline) if inline else self.get(output["url"]).content
        return Image.open(io.BytesIO(data))

    def assert_stock(self, output, folder, arguments):
        assert_image_is_stock(self.image(output), folder, arguments, output["seed"])


def a_server(*flags, ray=False, forked=True, env=(), **popen):
    """A server with the local executor, which starts in a second or two.

    With `ray` its workers are processes, which a test can kill. One that is not `forked` is started
    just as a user's is, and so uses Ray too.
    """
    if not forked:
        return running_server(*flags, env=dict(env), **popen)
    executor = [] if ray or popen.get("command") == "frontend" else ["--executor", "local"]
    variables = {**forking.environment(), **dict(env)}
    # A prefix changes the process that it starts, which a fork would not inherit.
    python = [sys.executable] if "prefix" in popen else forking.PYTHON
    return running_server(*flags, *executor, python=python, env=variables, **popen)


@contextmanager
def serving(*flags, key=None, **options):
    with a_server(*flags, **options) as started, Client(started, key) as client:
        yield client


@contextmanager
def webhook_receiver(statuses, port=0, headers=()):
    """Answers posts with these statuses. Gives its URL, and a queue of (path, headers, body)."""
    received, statuses = queue.Queue(), iter(statuses)

    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            self.send_response(next(statuses))
            for name, value in {"Location": "/elsewhere", **dict(headers)}.items():
                self.send_header(name, value)
            self.end_headers()
            received.put((self.path, dict(self.headers), body))

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", port), Receiver) as receiver:
        threading.Thread(target=receiver.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{receiver.server_port}/hook", received
        receiver.shutdown()


def events(response):
    """(name, data) for each server-sent event, and ("heartbeat", None) for each comment."""
    name = None
    for line in response.iter_lines():
        if line.startswith(":"):
            yield "heartbeat", None
        elif line.startswith("event: "):
            name = line.removeprefix("event: ")
        elif line.startswith("data: "):
            yield name, json.loads(line.removeprefix("data: "))


def assert_error(answer, status, code, param=None):
    assert answer.status_code == status, answer.text
    error = answer.json()["error"]
    assert (error["code"], error["param"]) == (code, param), error
    assert error["message"] and error["type"]
    return error["message"]


def survivors(processes):
    def alive(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return [process for process in processes if alive(process)]
