"""One job on the pools: what each of its samples has come to, and would continue from."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from dispatch.messages import End, HandOut, Stage, WorkerId
from engine.errors import JobError
from engine.jobs import Failover, Output, new_file_name
from engine.requests.spec import Spec
from engine.runtime.deployment import Deployment
from engine.runtime.worker_handle import WorkerHandle
from engine.telemetry.timeline import Span
from engine.worker.protocol import Assignment, Receipt
from stages.media.inputs import with_contents
from stages.media.rendering import Media

TIMINGS = {Stage.ENCODER: "encode", Stage.DENOISER: "denoise", Stage.DECODER: "decode"}


@dataclass(frozen=True)
class Progress:
    """How far a job has come, be it on this engine or beyond a broker."""

    running: bool = False
    step: float = 0
    """The mean over its samples. It never goes back, even if a sample does."""
    steps: int | None = None
    denoising_since: float | None = None
    """When a denoiser first got it, by `time.monotonic`."""
    timings: Mapping[str, float] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    failovers: tuple[Failover, ...] = ()
    device_seconds: float = 0.0


@dataclass
class Sample:
    payload: Any = None
    """A reference to the last stage's work, or at the end its `Rendered` outputs."""
    payload_bytes: int = 0
    cursor: Any = None
    """A reference to a later cursor than the payload's. The records are not sent again with it."""
    cursor_bytes: int = 0
    saved_step: int = 0
    step: int = 0
    furthest: int = 0
    parallel: int = 1
    hidden: bool = False
    workers: list[str] = field(default_factory=list)
    seconds: dict[Stage, float] = field(default_factory=lambda: dict.fromkeys(Stage, 0.0))

    def hold(self, payload: Any, size: int = 0, step: int = 0) -> None:
        self.payload, self.payload_bytes, self.saved_step = payload, size, step
        self.cursor, self.cursor_bytes = None, 0

    def credit(self, worker: WorkerId) -> None:
        if self.workers[-1:] != [str(worker)]:
            self.workers.append(str(worker))


class Execution:
    """Only the coordinator changes it, on the engine's event loop. The job service reads it."""

    def __init__(self, spec: Spec, model: Deployment, name: str) -> None:
        """`name` is the id that the job's sender knows, which behind a broker is not its own."""
        self.spec, self.model, self.name = spec, model, name
        self.samples = [Sample() for _ in range(spec.demand.samples)]
        self.previews: dict[int, tuple[int, int, Media]] = {}
        """Each sample's latest preview, after its step and its number of steps."""
        self.spans: list[Span] = []
        self.started = False
        self.end: End | None = None
        self.error: JobError | None = None
        """It is set along with `end`, if a worker has failed the job."""
        self._steps: int | None = None
        self._denoising_since: float | None = None
        self._warnings: dict[str, None] = {}
        self._failovers: list[Failover] = []
        self._spent: dict[int, float] = {}

    def progress(self) -> Progress:
        samples = self.samples
        step = sum(sample.furthest for sample in samples) / len(samples)
        timings = {name: max(s.seconds[stage] for s in samples) for stage, name in TIMINGS.items()}
        notes = tuple(self._warnings), tuple(self._failovers), sum(self._spent.values())
        return Progress(self.started, step, self._steps, self._denoising_since, timings, *notes)

    def outputs(self, index: int) -> list[Output]:
        sample, seed = self.samples[index], self.spec.seed + index
        return [
            Output(
                *(seed, media.width, media.height, media.content_type, tuple(sample.workers)),
                *(new_file_name(media.content_type), media.data, sample.parallel),
                duration=media.duration,
                spooled=media.file,
                frames=media.frames,
                flagged=media.flagged,
            )
            for media in sample.payload.outputs
        ]

    def assignment(self, attempt: int, index: int, worker: WorkerHandle) -> Assignment:
        """It has only those inputs that the worker's stages use."""
        spec, sample, seed = self.spec, self.samples[index], self.spec.seed + index
        arguments, output_spec, stage = spec.arguments, spec.output_spec, worker.id.stage
        if unused := spec.unused_on(stage, index):
            arguments = with_contents(arguments, lambda name, d: b"" if name in unused else d)
        if output_spec.unmasked and Stage.DECODER not in self.model.stages[stage]:
            output_spec = replace(output_spec, unmasked=None)
        return Assignment(
            attempt=attempt,
            model=self.model.id,
            load_spec=worker.load_spec(self.model),
            arguments=arguments,
            recipe=spec.recipe,
            seed=seed,
            output_spec=output_spec.with_seed(seed),
            source_bytes=sample.payload_bytes + sample.cursor_bytes,
            threads=worker.threads,
            previews=spec.demand.previews,
            sharing=not self.model.capabilities.why_not_interleave,
            moderated=bool(self.model.moderation),
        )

    def charge(self, attempt: int, seconds: float) -> None:
        """`seconds` are all that the attempt has taken so far. A lost attempt counts too."""
        self._spent[attempt] = max(self._spent.get(attempt, 0), seconds)

    def show(self, index: int, taken: Receipt, preview: Media) -> None:
        """Once a moderator has flagged one of a sample's previews, the later ones are dropped."""
        sample = self.samples[index]
        sample.hidden |= preview.withheld
        if not sample.hidden:
            self.previews[index] = taken.step, taken.steps, preview

    def hand_out(self, span: Span) -> None:
        self.spans.append(span)
        if span.stage is Stage.DENOISER and self._denoising_since is None:
            self._denoising_since = time.monotonic()

    def advance(self, index: int, step: int, steps: int) -> None:
        self._steps, sample = steps, self.samples[index]
        sample.step, sample.furthest = step, max(sample.furthest, step)
        self._note_resumed(index)

    def accept(self, hand_out: HandOut, payload: Any, receipt: Receipt) -> None:
        stage = hand_out.worker.stage
        self._warnings.update(dict.fromkeys(receipt.warnings))
        for index in hand_out.samples:
            sample = self.samples[index]
            sample.hold(payload, receipt.size, receipt.step)
            sample.seconds[stage] += receipt.seconds
            sample.parallel = max(sample.parallel, receipt.parallel)
            sample.credit(hand_out.worker)
            self._note_resumed(index)
            if stage is Stage.DENOISER:
                self.advance(index, receipt.step, receipt.steps if receipt.paused else receipt.step)

    def keep_cursor(self, hand_out: HandOut, cursor: Any, receipt: Receipt) -> None:
        sample = self.samples[hand_out.samples[0]]
        sample.cursor, sample.cursor_bytes, sample.saved_step = cursor, receipt.size, receipt.step
        sample.credit(hand_out.worker)

    def supersede(self, hand_out: HandOut, reason: str, from_seed: bool) -> None:
        for index in hand_out.samples:
            sample = self.samples[index]
            if from_seed:
                sample.hold(None)
            lost, sample.step = max(sample.step - sample.saved_step, 0), sample.saved_step
            now = round(time.time(), 3)
            self._failovers.append(Failover(index, str(hand_out.worker), reason, now, lost))

    def _note_resumed(self, index: int) -> None:
        for place, failover in enumerate(self._failovers):
            if failover.sample == index and failover.resumed_after is None:
                seconds = round(time.time() - failover.at, 3)
                self._failovers[place] = replace(failover, resumed_after=seconds)
