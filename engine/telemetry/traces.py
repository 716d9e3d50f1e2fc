"""OpenTelemetry traces: a span for each job, and within it one for each stay on a worker."""

import time
from collections.abc import Sequence
from importlib.metadata import version

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from engine.jobs import Job
from engine.store import Entry
from engine.telemetry.timeline import Span, SpanEnd

EXPORT_SECONDS = 3
"""An unreachable collector delays the server's exit for about this long."""


class Traces:
    """Owns the exporter. It makes a job's spans on the event loop when the job ends.

    OpenTelemetry sends them from a thread of its own.
    """

    def __init__(self, endpoint: str | None) -> None:
        """Without an `endpoint`, the exporter finds one in OpenTelemetry's own variables."""
        ours = Resource({"service.name": "triptych", "service.version": version("triptych-serve")})
        resource = Resource.create().merge(ours).merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        url = endpoint and f"{endpoint.removesuffix('/v1/traces')}/v1/traces"
        exporter = OTLPSpanExporter(url, timeout=EXPORT_SECONDS)
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("triptych")

    def send(self, entry: Entry, job: Job, spans: Sequence[Span]) -> None:
        now, request = time.time(), entry.request
        whole = self._tracer.start_span(
            "job",
            TraceContextTextMapPropagator().extract(request),
            trace.SpanKind.SERVER,
            {
                "triptych.job": request["request_id"],
                "triptych.model": job.model,
                "triptych.status": str(job.status),
            },
            start_time=_nanoseconds(job.created_at),
        )
        if job.error:
            whole.set_status(trace.StatusCode.ERROR, job.error.code)
        for span in spans:
            end = span.end or SpanEnd.CANCELLED
            part = self._tracer.start_span(
                span.stage.removesuffix("r"),
                trace.set_span_in_context(whole),
                attributes={
                    "triptych.worker": span.worker,
                    "triptych.samples": span.samples,
                    "triptych.end": str(end),
                },
                start_time=_nanoseconds(span.began),
            )
            if end in (SpanEnd.LOST, SpanEnd.FAILED):
                part.set_status(trace.StatusCode.ERROR, str(end))
            part.end(_nanoseconds(span.ended or now))
        whole.end(_nanoseconds(now))

    def close(self) -> None:
        self._provider.shutdown()


def _nanoseconds(seconds: float) -> int:
    return int(seconds * 1e9)
