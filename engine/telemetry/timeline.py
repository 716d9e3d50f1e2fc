"""The record of which worker held which samples, and when."""

import json
import logging
import time
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, replace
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
    leader: str | None = None
    """The worker only helped this one, which held the samples."""

    def as_json(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "tenant"}


class Timeline:
    """Owns the latest spans, and appends every finished one to the file at `path`.

    It runs on the event loop.
    """

    def __init__(self, path: Path | None = None) -> None:
        self._open: dict[int, Span] = {}
        self._helping: dict[str, dict[str, Span]] = {}
        """The open spans of the workers that help each leader."""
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
            self._close(span, end)
            self.end_help(span.worker)

    def help(self, leader: WorkerId, helpers: Collection[WorkerId], seconds: float) -> None:
        """These and no others have helped for so long. Their spans name the leader's oldest job."""
        self.end_help(leader, helpers)
        if held := next((s for s in self._open.values() if s.worker == str(leader)), None):
            began = max(round(_now() - seconds, 4), held.began)
            for name in map(str, helpers):
                span = replace(held, worker=name, began=began, leader=held.worker)
                self._helping.setdefault(held.worker, {}).setdefault(name, span)

    def end_help(self, leader: WorkerId | str, staying: Collection[WorkerId] = ()) -> None:
        if spans := self._helping.get(str(leader)):
            for name in sorted(spans.keys() - set(map(str, staying))):
                self._close(spans.pop(name), SpanEnd.FINISHED)

    def lose(self, worker: WorkerId) -> None:
        for attempt in [a for a, span in self._open.items() if span.worker == str(worker)]:
            self.end(attempt, SpanEnd.LOST)

    def latest(self, seconds: float) -> list[Span]:
        since = time.time() - seconds
        ended = (span for span in self._ended if span.ended and span.ended >= since)
        helping = (span for spans in self._helping.values() for span in spans.values())
        return [*ended, *self._open.values(), *helping]

    def close(self) -> None:
        if self._file:
            self._file.close()
            self._file = None

    def _close(self, span: Span, end: SpanEnd) -> None:
        span.ended, span.end = _now(), end
        self._ended.append(span)
        self._write(span)

    def _write(self, span: Span) -> None:
        try:
            if self._file:
                self._file.write(json.dumps(span.as_json()).encode() + b"\n")
        except OSError as error:
            log.error("the timeline's file ends here: %s", error.strerror)
            self.close()


def _now() -> float:
    return round(time.time(), 4)
