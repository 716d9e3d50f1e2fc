"""Deciding whether to send traces, from `--otlp-endpoint` or OpenTelemetry's own variables."""

import logging
import os
from contextlib import AbstractContextManager, closing, nullcontext
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from engine.telemetry.traces import Traces

log = logging.getLogger(__name__)


def open_traces(endpoint: str | None) -> AbstractContextManager["Traces | None"]:
    """Open the exporter, if one is configured.

    A platform may set the variables for every program, so a problem with them only logs a warning.
    """
    if not endpoint and (not _setting("ENDPOINT") or os.getenv("OTEL_TRACES_EXPORTER") == "none"):
        return nullcontext()
    if not endpoint and _setting("PROTOCOL") not in (None, "http/protobuf"):
        log.warning("no traces are sent, since the OTLP protocol is not http/protobuf")
        return nullcontext()
    try:
        from engine.telemetry.traces import Traces
    except ModuleNotFoundError:
        if endpoint:
            raise
        log.warning("no traces are sent to the OTLP endpoint, since that needs the extra otel")
        return nullcontext()
    return closing(Traces(endpoint))


def _setting(name: str) -> str | None:
    prefix = "OTEL_EXPORTER_OTLP"
    return os.getenv(f"{prefix}_TRACES_{name}") or os.getenv(f"{prefix}_{name}") or None
