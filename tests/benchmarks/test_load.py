import base64
import json
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from benchmarks import load
from benchmarks.harness.workloads import WORKLOADS
from benchmarks.load import Response, Target


@pytest.fixture
def openai_server():
    """Refuses every third request. Gives its URL, and what it was sent."""
    seen, lock = [], threading.Lock()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["content-length"])))
            with lock:
                seen.append((self.path, self.headers["authorization"], body))
                refused = len(seen) % 3 == 0
            self.send_response(429 if refused else 200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            image = {"b64_json": base64.b64encode(b"image").decode()}
            self.wfile.write(json.dumps({"data": [image]}).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", seen
        server.shutdown()


def test_the_command_speaks_openais_api_and_counts_refusals(openai_server, capsys, monkeypatch):
    url, seen = openai_server
    monkeypatch.setenv("API_KEY", "secret")

    flags = "--api openai --requests 6 --rate 100 --burst 2 --within 600"
    load.main([url.removeprefix("http://") + "/v1/", *flags.split(), "--fields", '{"size": "8x8"}'])

    summary = json.loads(capsys.readouterr().out)
    assert (summary["errors"], summary["share_within"]) == ({"HTTP 429": 2}, 0.667)
    assert {(path, key, body["size"]) for path, key, body in seen} == {
        ("/v1/images/generations", "Bearer secret", "8x8")
    }
    assert len({body["prompt"] for *_, body in seen}) == 6


def test_a_request_that_is_sent_late_is_timed_from_when_it_was_due(openai_server):
    target = Target([openai_server[0]], "openai")

    [answer] = load.open_loop(target, WORKLOADS["small"].requests(1), [-1000])

    assert answer.images == [b"image"] and answer.seconds > 1000


def test_bursts_keep_the_mean_rate():
    times = load.poisson(rate=2, count=400, burst=4)

    assert set(Counter(times).values()) == {4}
    assert times == sorted(times) and 190 < times[-1] <= 200


def test_a_summary_has_percentiles_for_each_stage():
    answers = [Response({}, 0, n, [b"a", b"b"], {"denoise": n / 2}) for n in range(101)]

    summary = load.summarize(answers, within=49.5)

    assert summary["seconds"] == {"p50": 50, "p95": 95, "p99": 99}
    assert summary["stage_seconds"]["denoise"]["p95"] == 47.5
    assert (summary["images_per_second"], summary["share_within"]) == (2.02, 0.495)


def test_the_mixed_workload_has_the_production_shares():
    requests = WORKLOADS["mixed"].requests(5000)

    assert sum(r["num_inference_steps"] == 30 for r in requests) / 50 == pytest.approx(90.6, abs=2)
    assert sum(r["n"] == 8 for r in requests) / 50 == pytest.approx(14.8, abs=2)
