"""What admitting and scheduling one job costs, with a short queue and with a long one.

The real `Admission` and `Scheduler` run against workers that answer at once. For every job that
ends another arrives, so the queue keeps its length.
"""

import argparse
import itertools
import json
import random
import statistics
import time
from collections import deque

from dispatch import PoolDispatcher, Stage
from dispatch import messages as m
from dispatch.admission.admission import Admission, Tenant
from dispatch.scheduling.queues import Order
from dispatch.scheduling.scheduler import Scheduler


class Backlog:
    def __init__(self, waiting: int, order: Order) -> None:
        self._admission = Admission(waiting + 1000, 10**9, order)
        self._admission.accepting = True
        self._admission.set_serving(True, 0)
        self._scheduler, pools = Scheduler(order), [m.PoolId(stage) for stage in Stage]
        self._scheduler.add_model("", pools, PoolDispatcher(1, 4, 1, "max_free_slots"))
        self._clock = itertools.count(step=0.01)
        self._random = random.Random(0)
        self._handed_out: deque[m.HandOut] = deque()
        self._ended = 0
        for stage, size, slots in zip(Stage, (1, 4, 1), (1, 8, 1), strict=True):
            for index in range(size):
                self._tell(m.WorkerReady(m.WorkerId(stage, index), slots))
        for _ in range(waiting):
            self._submit()

    def microseconds_per_job(self, jobs: int) -> float:
        began, goal = time.perf_counter(), self._ended + jobs
        while self._ended < goal:
            self._tell(m.Finished(self._handed_out.popleft().attempt, tokens=1))
        return (time.perf_counter() - began) / jobs * 1e6

    def _submit(self) -> None:
        now, tenant = next(self._clock), Tenant(str(self._random.randrange(10)))
        work = self._random.choice([4, 30, 50])
        job = m.Submitted(m.JobId(tenant.name, str(now)), work=work)
        if refusal := self._admission.refusal(job, tenant, now):
            raise RuntimeError(refusal)
        self._admission.admit(job, lease=10**9, now=now)
        self._admission.position(job.job)
        self._tell(job)

    def _tell(self, event: m.Event) -> None:
        now = next(self._clock)
        for decision in self._scheduler.handle(event, now):
            match decision:
                case m.HandOut():
                    self._handed_out.append(decision)
                case m.Start(job):
                    self._admission.start(job, now)
                case m.End(job):
                    self._admission.release(job)
                    self._ended += 1
                    self._submit()


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=2000, help="a round")
    options = parser.parse_args(argv)
    for order in Order:
        backlogs = [Backlog(waiting, order) for waiting in (100, 10_000)]
        rounds = [[b.microseconds_per_job(options.jobs) for b in backlogs] for _ in range(7)]
        short, long = (round(statistics.median(column)) for column in zip(*rounds, strict=True))
        figures = {"microseconds": {"100": short, "10000": long}, "ratio": round(long / short, 2)}
        print(json.dumps({"order": order, **figures}))


if __name__ == "__main__":
    main()
