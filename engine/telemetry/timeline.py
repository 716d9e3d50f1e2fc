"""The record of which worker held which samples, and when."""

import json
import logging
import time
from collections import deque
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any

from dispatch.messages import HandOut, Stage, WorkerId
from engine.errors import StartError

log = logging.getLogger(__name__)

MAX_SPANS = 2000


class SpanEnd(StrEnum):
    FINISHED = "finished"
    PAUSED = "paused"
    """The sample made way for an urgent one, or its worker was drained."""
    LOST = "lost"
    FAILED = "failed"
    CANCELLED = "cancelled"


@dataclass
class Span:
    """The time that a worker spent with one hand-out. Times are seconds since 1970."""

    worker: str
    stage: Stage
    tenant: str
    job: str
    samples: tuple[int, ...]
    began: float
    ended: float | None = None
    end: SpanEnd | None = None

    def as_json(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "tenant"}


class Timeline:
    """Owns the latest spans, and appends every finished one to the file at `path`.

    It runs on the event loop.
    """

    def __init__(self, path: Path | None = None) -> None:
        self._open: dict[int, Span] = {}
        self._ended: deque[Span] = deque(maxlen=MAX_SPANS)
        try:
            self._file = path.expanduser().open("ab", buffering=0) if path else None
        except OSError as error:
            raise StartError(f"--timeline-file {path}: {error.strerror}") from None

    def begin(self, hand_out: HandOut, job: str) -> Span:
        """Open a span. `job` is the id that the client knows, and not the broker's ticket."""
        worker, tenant = hand_out.worker, hand_out.job.tenant
        span = Span(str(worker), worker.stage, tenant, job, hand_out.samples, _now())
        self._open[hand_out.attempt] = span
        return span

    def end(self, attempt: int, end: SpanEnd) -> None:
        """End the attempt's span. Later calls for the same attempt do nothing."""
        if span := self._open.pop(attempt, None):
            span.ended, span.end = _now(), end
            self._ended.append(span)
            self._write(span)

    def lose(self, worker: WorkerId) -> None:
        for attempt in [a for a, span in self._open.items() if span.worker == str(worker)]:
            self.end(attempt, SpanEnd.LOST)

    def latest(self, seconds: float) -> list[Span]:
        since = time.time() - seconds
        return [*(s for s in self._ended if s.ended and s.ended >= since), *self._open.values()]

    def close(self) -> None:
        if self._file:
            self._file.close()
            self._file = None

    def _write(self, span: Span) -> None:
        try:
            if self._file:
                self._file.write(json.dumps(span.as_json()).encode() + b"\n")
        except OSError as error:
            log.error("the timeline's file ends here: %s", error.strerror)
            self.close()


def _now() -> float:
    return round(time.time(), 4)
