"""Taking a job's samples through its phases."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from dispatch.messages import Ending
from engine.errors import JobError
from engine.job_service import refusals
from engine.jobs import Output
from engine.requests.phases import Plan
from engine.requests.request import in_phase, phase_name
from engine.requests.spec import Spec
from engine.runtime.execution import TIMINGS, Execution, Progress
from engine.telemetry.timeline import Span
from stages.media.rendering import Media


class Chain:
    """Owns the executions of one job. It runs on the event loop.

    The first phase is one execution, whose samples share their encoding. From then on each sample
    has another picture, and so an execution of its own for each phase. The result that it starts
    from is held here, and outlasts any worker.
    """

    def __init__(self, plan: Plan, submit: Callable[[Spec], Execution]) -> None:
        self._plan, self._submit = plan, submit
        self._since = time.monotonic()
        self._first = submit(plan.specs[0])
        self._later: list[list[Execution]] = [[] for _ in self._first.samples]
        """These are each sample's executions after the first."""

    @property
    def executions(self) -> list[Execution]:
        return [self._first, *(execution for own in self._later for execution in own)]

    @property
    def spans(self) -> list[Span]:
        return [span for execution in self.executions for span in execution.spans]

    @property
    def last_spec(self) -> Spec:
        return self._plan.specs[-1]

    def go_on(self) -> list[Output] | None:
        """Start the phases that can start. Give the outputs once there are all, or raise."""
        for sample, own in enumerate(self._later):
            last, place = self._last(sample)
            if not last.end:
                continue
            if last.end.ending is not Ending.SUCCEEDED:
                raise self._error(len(own), last)
            if len(own) < len(self._plan.later):
                result = last.samples[place].payload.outputs[0]
                spec = self._plan.spec_after(len(own) + 1, last.spec, sample, result)
                own.append(
                    self._submit(replace(spec, demand=replace(spec.demand, since=self._since)))
                )
        samples = range(len(self._later))
        if not all(self._last(sample)[0].end for sample in samples):
            return None
        return [output for sample in samples for output in self._outputs(sample)]

    def progress(self) -> Progress:
        first = self._first.progress()
        if not self._plan.later:
            return first
        step, steps = first.step, first.steps or self._plan.specs[0].steps
        timings, warnings, failovers = dict(first.timings), [*first.warnings], [*first.failovers]
        for number, expected in enumerate(self._plan.specs[1:], 1):
            begun = {
                s: own[number - 1].progress()
                for s, own in enumerate(self._later)
                if own[number - 1 :]
            }
            step += sum(progress.step for progress in begun.values()) / len(self._later)
            steps += max((p.steps or 0 for p in begun.values()), default=0) or expected.steps
            for name in TIMINGS.values():
                timings[name] += max((p.timings[name] for p in begun.values()), default=0)
            for sample, progress in begun.items():
                told = (text for text in progress.warnings if text not in first.warnings)
                warnings += (f"{phase_name(number)}: {text}" for text in told)
                failovers += (replace(failover, sample=sample) for failover in progress.failovers)
        spent = sum(execution.progress().device_seconds for execution in self.executions)
        notes = tuple(warnings), tuple(failovers), spent
        return Progress(first.running, step, steps, first.denoising_since, timings, *notes)

    def previews(self, steps: int | None) -> Iterator[tuple[int, int, int, Media]]:
        """Give each sample's latest, after its step and the steps. `steps` are the whole job's."""
        for sample in range(len(self._later)):
            *before, (last, place) = self._path(sample)
            if preview := last.previews.get(place):
                done = sum(execution.samples[index].furthest for execution, index in before)
                yield (
                    sample,
                    done + preview[0],
                    (self._plan.later and steps) or preview[1],
                    preview[2],
                )

    def _path(self, sample: int) -> list[tuple[Execution, int]]:
        """Give the sample's executions so far, each with the sample's place in it."""
        return [(self._first, sample), *((execution, 0) for execution in self._later[sample])]

    def _last(self, sample: int) -> tuple[Execution, int]:
        return (self._later[sample][-1], 0) if self._later[sample] else (self._first, sample)

    def _outputs(self, sample: int) -> list[Output]:
        last, place = self._last(sample)
        parts = [execution.samples[index] for execution, index in self._path(sample)]
        workers = tuple(worker for part in parts for worker in part.workers)
        seed, parallel = self._first.spec.seed + sample, max(part.parallel for part in parts)
        flagged = any(media.flagged for part in parts[:-1] for media in part.payload.outputs)
        whole: dict[str, Any] = {"seed": seed, "workers": workers, "parallel": parallel}
        return [replace(o, **whole, flagged=o.flagged or flagged) for o in last.outputs(place)]

    def _error(self, number: int, execution: Execution) -> JobError:
        assert execution.end
        return in_phase(number, execution.error or refusals.given_up(execution.end.loss))
