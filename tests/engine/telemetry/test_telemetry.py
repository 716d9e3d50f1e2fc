"""What one server tells of a short history: a preemption, a failover, a failure and a refusal."""

import itertools
import json
import re
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.parser import text_string_to_metric_families

from dispatch.messages import JobId
from engine.config.model import ModelConfig
from engine.jobs import Status
from engine.requests.request import Request
from engine.requests.spec import specify
from engine.store import Entry
from engine.telemetry.collector import open_traces
from engine.telemetry.job_log import log_job
from stages.probe.results import Interface, Task
from tests.families import arguments
from tests.serving import ENDLESS_STEPS, serving, until, webhook_receiver

ROOT = Path(__file__).parents[3]
SECRET = "a secret plan"
REQUEST = arguments("flux", prompt=SECRET, num_inference_steps=4)
TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"


@pytest.fixture(scope="module")
def told(checkpoint, tmp_path_factory):
    log = tmp_path_factory.mktemp("log") / "log"
    flags = ["--model", f"flux={checkpoint('flux')}", "--decoders", 0, "--max-batch-size", 2]
    flags += ["--max-steps", ENDLESS_STEPS, "--log-format", "json"]
    with (
        log.open("w") as stderr,
        webhook_receiver(itertools.repeat(200)) as (url, posts),
        serving(*flags, "--otlp-endpoint", url, stderr=stderr, ray=True) as client,
    ):
        endless = {**REQUEST, "num_inference_steps": ENDLESS_STEPS}
        for name in ("a", "b"):
            client.reached(client.submit(**endless, request_id=name), "running")
        psutil.Process(client.workers("denoiser")[0]["pid"]).kill()
        for name in ("a", "b"):
            until(lambda name=name: any(f["resumed_after"] for f in client.job(name)["failovers"]))

        client.headers["traceparent"] = f"00-{TRACE}-{PARENT}-01"
        urgent = client.generate(**REQUEST, priority=1, request_id="urgent", seed=5, metadata={})
        client.cancel("a"), client.cancel("b")
        client.post("/v1/images/generations", json={**REQUEST, "request_id": "v1"})
        client.headers["traceparent"] = "nonsense"
        pair = client.generate(**REQUEST, n=2, seed=8, request_id="pair")
        client.post("/generate", json={**REQUEST, "request_id": "pair"})
        failing = {"pipeline_args": {"sigmas": ["x"]}, "request_id": "failing"}
        client.post("/generate", json={**REQUEST, **failing})

        until(lambda: (w := client.workers())[0]["cache_hits"] and "2" in w[1]["batches"])
        facts = {
            "families": list(text_string_to_metric_families(client.get("/metrics").text)),
            "timeline": client.json("/timeline", seconds=3600)["spans"],
            "status": client.json("/status"),
            "images": [client.image(output) for output in pair["outputs"]],
        }
        facts["again"] = client.image(
            client.generate(**json.loads(facts["images"][1].text["triptych"]))["outputs"][0]
        )
        client.server.process.terminate()
        client.server.process.wait(60)
    exports = [ExportTraceServiceRequest.FromString(body) for _, _, body in posts.queue]
    scopes = (scope for e in exports for part in e.resource_spans for scope in part.scope_spans)
    spans = [span for scope in scopes for span in scope.spans]
    return SimpleNamespace(**facts, log=log.read_text(), spans=spans, urgent=urgent)


def total(told, name, **labels):
    samples = (sample for family in told.families for sample in family.samples)
    matching = [s for s in samples if labels.items() <= s.labels.items()]
    return sum(sample.value for sample in matching if sample.name == f"triptych_{name}")


def test_the_metrics_count_what_happened(told):
    outcomes = {"succeeded": 3, "cancelled": 2, "invalid_request": 1}
    assert {name: total(told, "jobs_total", outcome=name) for name in outcomes} == outcomes
    assert total(told, "refusals_total", code="duplicate_request") == 1
    assert total(told, "failovers_total") == 2
    assert total(told, "worker_restarts_total", stage="denoiser") == 1
    assert total(told, "worker_preemptions_total") == 1
    assert total(told, "queue_wait_seconds_count") == told.status["latency"]["jobs"] == 3
    assert total(told, "stage_seconds_count") == 6 and not total(told, "queue_depth")
    assert total(told, "batch_size_sum") > total(told, "batch_size_count") > 0
    assert total(told, "batch_size_bucket", le="2.0") == total(told, "batch_size_count")
    for name in ("busy_seconds", "moved_bytes", "cache_hits", "cache_misses"):
        assert total(told, f"worker_{name}_total", stage="encoder") > 0
    assert total(told, "worker_memory_bytes") > 1e8


def test_the_dashboard_and_the_manual_use_the_servers_own_names(told):
    samples = [sample for family in told.families for sample in family.samples]
    panels = json.loads((ROOT / "deploy" / "grafana.json").read_text())["panels"]
    manual, shown = (ROOT / "docs" / "reference" / "telemetry.md").read_text(), set()

    for target in (target for panel in panels for target in panel["targets"]):
        names = set(re.findall(r"triptych_\w+", target["expr"]))
        groups = " ".join(re.findall(r"by \((.*?)\)", target["expr"]))
        labels = {*re.findall(r"\w+", groups), *re.findall(r"{{(\w+)}}", target["legendFormat"])}
        shown |= names
        for name in names:
            assert any(s.name == name and labels <= s.labels.keys() for s in samples), target
    for family in told.families:
        assert any(name.startswith(family.name) for name in shown), family.name
        assert f"`{family.name.removeprefix('triptych_')}" in manual


def test_the_timeline_shows_batching_preemption_and_failover(told):
    def stays(job):
        return [s for s in told.timeline if (s["job"], s["stage"]) == (job, "denoiser")]

    a, b, [urgent] = stays("a"), stays("b"), stays("urgent")
    assert a[0]["end"] == b[0]["end"] == "lost" and a[0]["began"] < b[0]["began"] < a[0]["ended"]
    [paused] = [span for span in a + b if span["end"] == "paused"]
    assert paused["ended"] <= urgent["began"] and urgent["end"] == "finished"
    assert all(span["ended"] for span in told.timeline)


def test_a_job_joins_its_callers_trace_with_a_span_for_each_stage(told):
    def attribute(span, key):
        return next(a.value.string_value for a in span.attributes if a.key == f"triptych.{key}")

    def parts(job):
        return [span for span in told.spans if span.parent_span_id == jobs[job].span_id]

    jobs = {attribute(span, "job"): span for span in told.spans if span.name == "job"}
    for name in ("urgent", "v1"):
        assert (jobs[name].trace_id.hex(), jobs[name].parent_span_id.hex()) == (TRACE, PARENT)
    assert not jobs["pair"].parent_span_id
    encode, denoise = parts("urgent")
    assert (encode.name, denoise.name) == ("encode", "denoise")
    assert attribute(denoise, "worker") == "denoiser-0"
    assert encode.end_time_unix_nano <= denoise.start_time_unix_nano < denoise.end_time_unix_nano
    assert attribute(parts("a")[1], "end") == "lost"
    assert jobs["failing"].status.message == "invalid_request"
    assert SECRET not in str(told.spans)


def test_each_job_has_one_line_of_the_log_without_its_prompt(told):
    lines = [json.loads(line) for line in told.log.splitlines() if line.startswith("{")]
    jobs = [(line["job"], line["status"]) for line in lines if "job" in line]

    assert len(jobs) == len(dict(jobs)) == 7 and jobs[0] == ("urgent", "succeeded")
    assert "starting Ray" in (line["message"] for line in lines)
    assert SECRET not in told.log


def test_a_logged_prompt_stays_on_its_line(caplog):
    entry = Entry(JobId("", "a"), "m", {"prompt": "x\n12:00 forged \x1b[2J"}, True, "", 0)

    with caplog.at_level("INFO"):
        log_job(entry.as_job(Status.CANCELLED), "", with_prompt=True)

    assert caplog.messages[0].endswith(r' prompt="x\n12:00 forged \u001b[2J"')


def test_a_png_carries_the_request_that_makes_it_again(told):
    carried = [json.loads(image.text["triptych"]) for image in told.images]

    assert carried == [{**REQUEST, "model": "flux", "seed": seed} for seed in (8, 9)]
    assert told.urgent["settings"] == {**REQUEST, "model": "flux", "seed": 5}
    pairs = zip(told.again.tobytes(), told.images[1].tobytes(), strict=True)
    assert max(abs(one - other) for one, other in pairs) <= 1


@pytest.mark.parametrize("off", [False, True])
def test_the_settings_can_be_kept_out_of_pngs(off):
    interface = Interface({"text": Task("P", {"prompt": (str,)}, {})})
    config = ModelConfig(name="m", source="m", no_png_settings=off)

    spec = specify(Request(prompt=SECRET, seed=1), JobId("", "a"), interface, config)

    assert (SECRET in str(spec.output_spec.with_seed(1))) is not off


def test_opentelemetrys_own_variables_give_the_endpoint_and_the_name(monkeypatch):
    entry = Entry(JobId("", "a"), "demo", {"request_id": "a"}, True, "", 0)
    with webhook_receiver([200]) as (url, posts):
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", url)
        monkeypatch.setenv("OTEL_SERVICE_NAME", "pictures")
        with open_traces(None) as traces:
            traces.send(entry, entry.as_job(Status.CANCELLED), [])
        path, _, body = posts.get(timeout=60)

    [export] = ExportTraceServiceRequest.FromString(body).resource_spans
    names = {pair.key: pair.value.string_value for pair in export.resource.attributes}
    assert (path, names["service.name"]) == ("/hook/v1/traces", "pictures")
