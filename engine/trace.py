"""A log of which worker held which sample when, one line of JSON for each hand-out."""

import json
import logging
import time
from pathlib import Path

from dispatch.messages import HandOut
from engine.errors import StartError

log = logging.getLogger(__name__)


class Trace:
    def __init__(self, path: Path) -> None:
        try:
            self._file = path.expanduser().open("ab", buffering=0)
        except OSError as error:
            raise StartError(f"--trace-file {path}: {error.strerror}") from None

    def note(self, hand_out: HandOut, began: float) -> None:
        if self._file.closed:
            return
        span = {
            "worker": str(hand_out.worker),
            "job": hand_out.job.name,
            "samples": hand_out.samples,
            "began": round(began, 4),
            "ended": round(time.time(), 4),
        }
        try:
            self._file.write(json.dumps(span).encode() + b"\n")
        except OSError as error:
            log.error("the trace ends here: %s", error.strerror)
            self.close()

    def close(self) -> None:
        self._file.close()
