"""What saving cursors costs: steps a second with and without, in short turns on one engine.

Two denoisers keep both cores busy with one sample each, which is when cursors are most frequent.
"""

import argparse
import json
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

from benchmarks import models
from benchmarks.faults import until
from dispatch import tasks
from engine import Engine


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=60)
    parser.add_argument("--seconds", type=float, default=1.5, help="a turn")
    options = parser.parse_args()
    marks: list[list[float]] = [[], []]
    """When each sample's steps were reported."""

    def rate(share: float) -> float:
        with patch("dispatch.tasks.SAVING_SHARE", share):
            starts = [len(times) - 1 for times in marks]
            time.sleep(options.seconds)
        spans = [times[start:] for times, start in zip(marks, starts, strict=True)]
        return sum((len(span) - 1) / (span[-1] - span[0]) for span in spans)

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as threads:
        models.flux_9m().save_pretrained(folder)
        settings = {"denoisers": 2, "max_batch_size": 1, "max_steps": 10**5, "grace": 0}
        with Engine(folder, config=None, **settings) as engine:
            for times in marks:
                threads.submit(
                    engine.generate,
                    "a cat",
                    on_progress=lambda *_, times=times: times.append(time.perf_counter()),
                    num_inference_steps=int(options.pairs * options.seconds * 100),
                    size="128x128",
                    max_sequence_length=64,
                )
            until(lambda: all(len(times) > 20 for times in marks))
            ratios = [rate(tasks.SAVING_SHARE) / rate(1e-9) for _ in range(options.pairs)]
    error = statistics.stdev(ratios) / len(ratios) ** 0.5
    print(
        json.dumps({"with / without": statistics.geometric_mean(ratios), "standard error": error})
    )


if __name__ == "__main__":
    main()
