"""The step loop: samples join and leave between any two forward passes."""

import threading
from collections.abc import Collection

import torch

from stages.batching.batcher import Batcher
from stages.checkpoint import DENOISER
from stages.cut.calls import Call
from stages.cut.run import UNSHARED, Run
from stages.model.model import Model
from stages.runtime.notices import Notices
from stages.runtime.randomness import Randomness
from stages.runtime.stacks import under_root
from stages.work import Work

FAIR_TURN = 8
"""One pass in this many ignores the pass order, so that every sample keeps moving."""


class Runner:
    """Takes samples through the stages that its model holds. It owns their runs and the batcher.

    Use it from one thread at a time, and call `start` and `advance` within one `under_root`.
    """

    def __init__(self, model: Model, whole: bool = False) -> None:
        self.model = model
        self.whole = whole
        self.batcher = Batcher(model)
        self.waiting: list[Run] = []
        """These runs are paused at a call. The oldest call comes first."""
        self.current: list[Run] = []
        """These are the runs that the model is working for right now."""
        self._passes = 0

    # Grad mode belongs to the thread. Entered here, it is also what each pipeline's own `no_grad`
    # restores, in whatever order they end.
    @torch.no_grad()
    def start(
        self,
        work: Work,
        stages: Collection[str] | None = None,
        pass_order: tuple[float, ...] = (),
        sharing: bool = False,
        cancelled: threading.Event | None = None,
    ) -> Run:
        run = Run(self.model, work, stages, self.whole, sharing, cancelled)
        run.pass_order = pass_order
        self._resume(run, None)
        return run

    @torch.no_grad()
    def advance(self, joining: bool = True) -> list[Run]:
        """Make one forward pass, and give the runs that it moved on."""
        self._passes += 1
        in_order = self._passes % FAIR_TURN
        queue = sorted(self.waiting, key=lambda run: run.pass_order) if in_order else self.waiting
        calls = [run.call for run in queue if run.call]
        if len(calls) > 1:
            # Choosing may run the model to verify a plan, which must not draw from any sample's
            # noise.
            Randomness.give_back()
        chosen = self.batcher.choose(calls) if joining and not self.whole else [0]
        runs = [queue[index] for index in chosen]
        if self.whole or (len(chosen) == 1 and calls[0].stage != DENOISER):
            outputs = [UNSHARED]
        else:
            outputs = self._forward(runs, [calls[index] for index in chosen])
        for run, output in zip(runs, outputs, strict=True):
            self.waiting.remove(run)
            self._resume(run, output)
        return runs

    @torch.no_grad()
    def drop(self, run: Run) -> None:
        if run in self.waiting:
            self.waiting.remove(run)
        run.close()

    def complete(
        self,
        works: Collection[Work],
        stages: Collection[str] | None = None,
        steps: int | None = None,
        joining: bool = True,
    ) -> list[Run]:
        """Run these to their end, or `steps` steps further, and raise the first error."""

        def drive() -> list[Run]:
            goals: dict[Run, int | None] = {}
            try:
                for work in works:
                    goals[self.start(work, stages)] = None if steps is None else work.step + steps
                moved = list(goals)
                while True:
                    for run in moved:
                        if run.error:
                            raise run.error
                        if (goal := goals[run]) is not None and run.step >= goal:
                            self.drop(run)
                    if not self.waiting:
                        return list(goals)
                    moved = self.advance(joining)
            finally:
                for run in goals:
                    self.drop(run)
                Randomness.give_back()

        return under_root(drive)

    def _forward(self, runs: list[Run], calls: list[Call]) -> list[object]:
        self.current = runs
        runs[0].randomness.borrow()
        with Notices() as notices:
            outputs = self.batcher.run(calls)
        for text in notices:
            for run in runs:
                run.notices.add(text)
        return outputs

    def _resume(self, run: Run, output: object) -> None:
        self.current = [run]
        run.resume(output)
        self.current = []
        if not run.ended:
            self.waiting.append(run)
