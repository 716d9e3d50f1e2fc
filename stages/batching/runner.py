"""The step loop: samples join and leave between any two forward passes."""

import threading
from collections.abc import Collection

import torch

from stages.batching.batcher import Batcher
from stages.checkpoint import DENOISER, ENCODER
from stages.cut.calls import Call
from stages.cut.run import UNSHARED, Run
from stages.model.model import Model
from stages.runtime.notices import Notices
from stages.runtime.randomness import Randomness
from stages.runtime.stacks import under_root
from stages.work import Work

FAIR_TURN = 8
"""One part in this many of the tokens ignores the pass order, so that every sample moves."""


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
        self._passed_over = 0
        """This counts the tokens that have run since the longest-waiting call had a pass."""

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
        queue = self._in_turn()
        calls = [run.call for run in queue if run.call]
        if len(calls) > 1:
            # Choosing may run the model to verify a plan, which must not draw from any sample's
            # noise.
            Randomness.give_back()
        chosen = [0] if self.whole else self.batcher.choose(calls if joining else calls[:1])
        runs = [queue[index] for index in chosen]
        waited = self.waiting[0] not in runs
        self._passed_over = self._passed_over + len(runs) * calls[0].tokens if waited else 0
        if self.whole or (len(chosen) == 1 and calls[0].stage != DENOISER):
            outputs = [UNSHARED]
        else:
            outputs = self._forward(runs, [calls[index] for index in chosen])
        for run, output in zip(runs, outputs, strict=True):
            self.waiting.remove(run)
            self._resume(run, output)
        self._rest_if_idle()
        return runs

    @torch.no_grad()
    def drop(self, run: Run) -> None:
        if run in self.waiting:
            self.waiting.remove(run)
        run.close()
        self._rest_if_idle()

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

    def _in_turn(self) -> list[Run]:
        """Give the runs that may share the next pass, starting with the one whose turn it is."""
        oldest = self.waiting[0]
        if all(run.pass_order == oldest.pass_order for run in self.waiting):
            # The run that is furthest behind in its encoding catches up, to share later passes.
            behind = [run for run in self.waiting if run.call and run.call.stage == ENCODER]
            first = min(behind, key=lambda run: run.resumed, default=oldest)
            return [first, *(run for run in self.waiting if run is not first)]
        sizes = [run.call.tokens for run in self.waiting if run.call]
        if self._passed_over >= (FAIR_TURN - 1) * sizes[0] * sizes.count(sizes[0]):
            return self.waiting
        # Runs of a later rank stay out of the pass, which they would only make slower.
        queue = sorted(self.waiting, key=lambda run: run.pass_order)
        return [run for run in queue if run.pass_order[:1] == queue[0].pass_order[:1]]

    def _rest_if_idle(self) -> None:
        if not self.waiting:
            self.model.adapters.slots.release()
            if offloader := self.model.placer.offloader:
                offloader.rest()

    def _forward(self, runs: list[Run], calls: list[Call]) -> list[object]:
        self.current = runs
        runs[0].randomness.borrow()
        with Notices() as notices:
            outputs = self.batcher.run(calls)
        for run in runs if calls[0].stage == DENOISER else ():
            run.parallel = max(run.parallel, self.batcher.parallel.degree)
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
