"""What saving cursors costs: steps a second with and without, in short turns on one engine.

Two denoisers keep two cores busy with one sample each, which is when cursors are most frequent.
"""

import argparse
import contextlib
import json
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from unittest.mock import patch

from benchmarks.harness import models
from benchmarks.harness.faults import until
from dispatch.scheduling import work_items
from engine import Engine, JobError


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=100)
    parser.add_argument("--seconds", type=float, default=1.5, help="a turn")
    options = parser.parse_args()
    marks: list[list[float]] = [[], []]
    """When each sample's steps were reported."""

    def rate(share: float) -> float:
        with patch("dispatch.scheduling.work_items.SAVING_SHARE", share):
            starts = [len(times) - 1 for times in marks]
            time.sleep(options.seconds)
        spans = [times[start:] for times, start in zip(marks, starts, strict=True)]
        return sum((len(span) - 1) / (span[-1] - span[0]) for span in spans)

    def keep_busy(engine: Engine, times: list[float]) -> None:
        request: dict[str, Any] = {"size": "128x128", "max_sequence_length": 64}
        request["on_progress"] = lambda *_: times.append(time.perf_counter())
        with contextlib.suppress(JobError):  # when the engine stops
            while True:
                engine.generate("a cat", num_inference_steps=1000, **request)

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as threads:
        models.flux_9m().save_pretrained(folder)
        with Engine(folder, denoisers=2, max_batch_size=1, grace=0) as engine:
            for times in marks:
                threads.submit(keep_busy, engine, times)
            until(lambda: all(len(times) > 20 for times in marks))
            ratios = [rate(work_items.SAVING_SHARE) / rate(1e-9) for _ in range(options.pairs)]
    error = statistics.stdev(ratios) / len(ratios) ** 0.5
    print(
        json.dumps({"with / without": statistics.geometric_mean(ratios), "standard error": error})
    )


if __name__ == "__main__":
    main()
