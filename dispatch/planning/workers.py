"""A simulated worker: it takes as long as its profile says, and reports as a real one does."""

import math
from collections import deque
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial

from dispatch import messages as m
from dispatch.messages import Stage
from dispatch.planning.hardware import Action, Burst, Processor
from dispatch.planning.profiles import Profile
from dispatch.scheduling.work_items import SAVE_SECONDS, SAVING_SHARE

Report = Callable[["SimulatedWorker", list[m.Event], float, float], None]
"""Takes a worker, its events, their cost to the serving process, and the time that cost spans."""

STRETCH_SECONDS = 5.0


@dataclass(frozen=True)
class Overheads:
    """Processor seconds outside the model. `benchmarks.planner overheads` measures them."""

    job: float = 0.009
    """What a job costs the serving process in HTTP and the store."""
    call: float = 0.0025
    """What a call to a worker and its answer cost the serving process.

    The worker spends as much.
    """
    report: float = 0.001
    ray: float = 0.03
    """The share of a core that Ray's own processes use.

    It counts only if workers share that CPU.
    """

    def of_steps(self, count: int, seconds_each: float) -> float:
        """Return what the reports and cursors of this many steps cost the serving process."""
        reports = count / math.ceil(m.REPORT_SECONDS / seconds_each)
        saves = min(reports, count * seconds_each * SAVING_SHARE / SAVE_SECONDS)
        return max(reports, 1) * self.report + saves * self.call


@dataclass(eq=False)
class SimulatedSample:
    attempt: int
    profile: Profile
    step: int
    fresh: bool = True
    pausing: bool = False


class SimulatedWorker:
    """Simulates steps in which nothing changes as one stretch, which a new sample cuts short."""

    def __init__(
        self, stages: Collection[Stage], processor: Processor, report: Report, overheads: Overheads
    ) -> None:
        self.samples: dict[int, SimulatedSample] = {}
        self._stages = stages
        self._processor = processor
        self._report = report
        self._overheads = overheads
        self._tasks: deque[tuple[float, Action]] = deque()
        self._stepping: list[SimulatedSample] = []
        self._burst: Burst | None = None
        self._step_seconds = 0.0
        self._stretch = 0
        self._loan: m.Lend | None = None
        self._peers: Mapping[m.WorkerId, SimulatedWorker] = {}
        self._helping = False
        self._checked: set[tuple[int, int]] = set()

    def take(self, sample: SimulatedSample) -> None:
        self.samples[sample.attempt], profile = sample, sample.profile
        seconds = self._overheads.call
        seconds += profile.encode * (Stage.ENCODER in self._stages and not sample.step)
        if Stage.DENOISER in self._stages:
            self._tasks.append((seconds + profile.setup, partial(self._stepping.append, sample)))
        else:
            self._finish(sample, seconds)
        self._interrupt()

    def pause(self, attempt: int) -> None:
        if sample := self.samples.get(attempt):
            sample.pausing = True
            self._interrupt()

    def borrow(self, loan: m.Lend, peers: Mapping[m.WorkerId, "SimulatedWorker"]) -> None:
        self._loan, self._peers = loan, peers
        self._interrupt()

    @property
    def is_free(self) -> bool:
        return not (self.samples or self._burst or self._helping)

    def start_helping(self, seconds: float) -> None:
        self._helping = True
        self._processor.start(seconds, lambda: None)

    def stop_helping(self) -> None:
        self._helping = False
        self._go_on()

    def _finish(self, sample: SimulatedSample, seconds: float = 0.0) -> None:
        seconds += sample.profile.decode * (Stage.DECODER in self._stages)
        finished = m.Finished(sample.attempt, sample.profile.tokens)
        self._tasks.append((seconds, partial(self._answer, finished)))

    def _answer(self, outcome: m.Outcome) -> None:
        self._report(self, [outcome], self._overheads.call / 2, 0)

    def _interrupt(self) -> None:
        if not (self._burst or self._helping):
            self._go_on()
        elif self._burst and self._stretch > 1:
            done = self._processor.cut_short(self._burst, self._step_seconds)
            self._stretch = min(self._stretch, done)

    def _go_on(self) -> None:
        self._burst, self._stretch = None, 0
        if self._tasks:
            seconds, then = self._tasks.popleft()
            self._burst = self._processor.start(seconds, partial(self._task_done, then))
        elif self._stepping and self._peers:
            self._step_with_peers()
        elif self._stepping:
            profile = self._stepping[0].profile
            batch = self._stepping[: profile.batch]
            self._step_seconds = profile.step_seconds(len(batch))
            # The scheduler acts on a sample's first step, and on its last but one.
            urgent = min(1 if s.fresh or s.pausing else profile.steps - 1 - s.step for s in batch)
            self._stretch = max(1, min(urgent, math.ceil(STRETCH_SECONDS / self._step_seconds)))
            seconds = self._stretch * self._step_seconds
            self._burst = self._processor.start(seconds, partial(self._stepped, batch, []))

    def _step_with_peers(self) -> None:
        loan = self._loan
        assert loan
        profile = self._stepping[0].profile
        batch, self._stretch = self._stepping[: profile.batch], 1
        helpers = {name: peer for name, peer in self._peers.items() if peer.is_free}
        degree, alone = 1 + len(helpers), profile.step_seconds(len(batch))
        seconds = self._step_seconds = profile.step_seconds(len(batch), degree)
        news: list[m.Event] = []
        if helpers and (kind := (profile.tokens, degree)) not in self._checked:
            # The first pass of a kind runs both ways.
            self._checked.add(kind)
            seconds += alone
        elif helpers and loan.size is not None:
            news.append(m.Shared(loan.worker, loan.size, degree, 1, seconds, alone))
        for peer in helpers.values():
            peer.start_helping(seconds)

        def done() -> None:
            for peer in helpers.values():
                peer.stop_helping()
            self._stepped(batch, news)

        self._burst = self._processor.start(seconds, done)

    def _task_done(self, then: Action) -> None:
        then()
        self._go_on()

    def _stepped(self, batch: list[SimulatedSample], news: list[m.Event]) -> None:
        for sample in batch:
            sample.step, sample.fresh = sample.step + self._stretch, False
            if sample.step >= sample.profile.steps:
                self._stepping.remove(sample)
                self._finish(sample)
            elif sample.pausing:
                self._stepping.remove(sample)
                self._answer(m.Paused(sample.attempt))
            else:
                tokens, steps = sample.profile.tokens, sample.profile.steps
                news.append(m.Stepped(sample.attempt, tokens, sample.step, steps))
        if news:
            cost = self._overheads.of_steps(self._stretch, self._step_seconds)
            self._report(self, news, cost, self._stretch * self._step_seconds)
        self._go_on()
