"""The body of `/metrics`. No label's value comes from a client, so the series are bounded."""

import math
import time
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import prometheus_client
from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from engine.errors import JobError
from engine.jobs import Job, Status

LATENCY_SECONDS = 300

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2, 3, 5, 7.5, 10, 15, 30, 60, 120, 300, 900, 3600)
_BATCHES = (1, 2, 4, 8, 16, 32, 64, math.inf)
_WORKER = ("engine", "stage", "worker")
_OF_WORKERS = [
    (GaugeMetricFamily, "slots", "slots", "Samples that it can hold"),
    (GaugeMetricFamily, "active", "active_samples", "Samples that it holds"),
    (GaugeMetricFamily, "memory_bytes", "memory_bytes", "What it takes of its device's memory"),
    (CounterMetricFamily, "busy_seconds", "busy_seconds", "Time spent computing"),
    (CounterMetricFamily, "moved_bytes", "moved_bytes", "Work and cursors that it handed on"),
    (CounterMetricFamily, "cache_hits", "cache_hits", "Encodings that it found in its cache"),
    (CounterMetricFamily, "cache_misses", "cache_misses", "Encodings that it had to compute"),
    (CounterMetricFamily, "preemptions", "preemptions", "Samples that made way for others"),
    (CounterMetricFamily, "restarts", "restarts", "Times that its process was replaced"),
]
"""Each row has a metric's kind, its key in `/status`, its name and its help text."""


class Metrics:
    """Owns the counters and histograms of jobs. It runs on the event loop.

    A job is counted by the process that stores its end. All other metrics are read from `/status`.
    """

    def __init__(self) -> None:
        prometheus_client.disable_created_metrics()
        self._latest: deque[tuple[float, float]] = deque(maxlen=10_000)
        self._registry = CollectorRegistry()
        own: dict[str, Any] = {"namespace": "triptych", "registry": self._registry}
        timed = {**own, "buckets": _SECONDS}
        self._jobs = Counter("jobs", "Jobs that ended", ["model", "outcome"], **own)
        self._refusals = Counter("refusals", "Jobs that were not admitted", ["code"], **own)
        self._failovers = Counter("failovers", "Samples handed out again", ["model"], **own)
        self._total = Histogram("job_seconds", "From admission to success", ["model"], **timed)
        self._wait = Histogram("queue_wait_seconds", "Waiting for a denoiser", ["model"], **timed)
        self._stages = Histogram("stage_seconds", "A job in a stage", ["model", "stage"], **timed)

    def count_refusal(self, error: JobError) -> None:
        self._refusals.labels(error.code).inc()

    def count(self, job: Job) -> None:
        self._jobs.labels(job.model, job.error.code if job.error else job.status).inc()
        self._failovers.labels(job.model).inc(len(job.failovers))
        if job.status is Status.SUCCEEDED:
            self._latest.append((time.monotonic(), job.timings["total"]))
            self._total.labels(job.model).observe(job.timings["total"])
            self._wait.labels(job.model).observe(job.timings["queue"])
            for stage in ("encode", "denoise", "decode"):
                # A stage that is fused into the denoisers has no time of its own.
                if seconds := job.timings.get(stage):
                    self._stages.labels(job.model, f"{stage}r").observe(seconds)

    def latency(self) -> dict[str, float | None]:
        """Give the percentiles of recent successful jobs, for users who have no Prometheus."""
        since = time.monotonic() - LATENCY_SECONDS
        totals = sorted(total for ended, total in self._latest if ended > since)
        return {"jobs": len(totals)} | {
            f"p{p}": round(totals[math.ceil(len(totals) * p / 100) - 1], 3) if totals else None
            for p in (50, 95)
        }

    def text(self, status: Mapping[str, Any]) -> bytes:
        return generate_latest(self._registry) + generate_latest(_Status(status))


class _Status(Collector):
    def __init__(self, status: Mapping[str, Any]) -> None:
        self._queue = status["queue"]
        self._workers = [
            ([worker.get("engine", ""), worker["stage"], worker["id"]], worker)
            for worker in status["workers"]
        ]

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily("triptych_queue_depth", "Jobs that wait", self._queue["waiting"])
        yield GaugeMetricFamily("triptych_queue_capacity", "--max-queue", self._queue["capacity"])
        ready = GaugeMetricFamily("triptych_worker_ready", "1 if it takes work", labels=_WORKER)
        for labels, worker in self._workers:
            ready.add_metric(labels, worker["state"] == "ready")
        yield ready
        for kind, key, name, meaning in _OF_WORKERS:
            family = kind(f"triptych_worker_{name}", meaning, labels=_WORKER)
            for labels, worker in self._workers:
                family.add_metric(labels, worker[key])
            yield family
        yield self._batch_sizes()

    def _batch_sizes(self) -> Metric:
        family = HistogramMetricFamily("triptych_batch_size", "Samples in a pass", labels=_WORKER)
        for labels, worker in self._workers:
            if worker["stage"] == "denoiser":
                passes = [(int(size), count) for size, count in worker["batches"].items()]
                buckets = [
                    (floatToGoString(most), sum(count for size, count in passes if size <= most))
                    for most in _BATCHES
                ]
                family.add_metric(labels, buckets, sum(size * count for size, count in passes))
        return family
