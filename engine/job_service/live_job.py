"""A job from its admission until its end is stored."""

import asyncio
import time
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from dispatch.admission.admission import Admission
from dispatch.messages import HandOut, Stage, WorkerId
from engine.errors import JobError
from engine.jobs import Failover, Job, Output, Status, new_file_name
from engine.store import Entry
from engine.tasks import Changes
from engine.telemetry.timeline import Span
from engine.worker.protocol import Header
from stages.media.rendering import Media
from stages.recipe import Lora

_TIMINGS = {Stage.ENCODER: "encode", Stage.DENOISER: "denoise", Stage.DECODER: "decode"}


@dataclass(frozen=True)
class Preview:
    sample: int
    index: int
    """From 0, among this sample's."""
    step: int
    steps: int
    picture: Media


@dataclass
class LiveSample:
    payload: Any = None
    """A reference to the last stage's work, or at the end the picture itself."""
    payload_bytes: int = 0
    cursor: Any = None
    """A reference to a later cursor than the payload's. The records are not sent again with it."""
    cursor_bytes: int = 0
    saved_step: int = 0
    step: int = 0
    furthest: int = 0
    """What callers are shown, so that progress never goes back."""
    preview: Preview | None = None
    workers: list[str] = field(default_factory=list)
    seconds: dict[Stage, float] = field(default_factory=lambda: dict.fromkeys(Stage, 0.0))

    @property
    def size(self) -> int:
        return self.payload_bytes + self.cursor_bytes

    def hold(self, payload: Any, size: int = 0, step: int = 0) -> None:
        self.payload, self.payload_bytes, self.saved_step = payload, size, step
        self.cursor, self.cursor_bytes = None, 0

    def credit(self, worker: WorkerId) -> None:
        if self.workers[-1:] != [str(worker)]:
            self.workers.append(str(worker))


class LiveJob:
    """It ends in two moves: `end` settles the outcome, and `publish` shows it once it is stored."""

    def __init__(self, entry: Entry, admission: Admission, warnings: Iterable[str] = ()) -> None:
        self.entry = entry
        self.id = entry.id
        self.serial: int | None = None
        """Its row in the store."""
        self.samples = [LiveSample() for _ in range(entry.request.get("n", 1))]
        self.loras: tuple[Lora, ...] = ()
        self.spans: list[Span] = []
        self.status = Status.QUEUED
        self.outcome: Job | None = None
        self.ended = asyncio.Event()
        self.saving_tried = asyncio.Event()
        self.listeners = 0
        self.shelved = False
        """The server is stopping, and the job will run after its next start."""
        self._admission = admission
        self._changes = Changes()
        self._steps: int | None = entry.request.get("num_inference_steps")
        self._admitted = time.monotonic()
        self._until_denoiser: float | None = None
        self._warnings = dict.fromkeys(warnings)
        self._failovers: list[Failover] = []

    def next_change(self) -> asyncio.Event:
        return self._changes.next

    def hand_out(self, span: Span) -> None:
        self.spans.append(span)
        if span.stage is Stage.DENOISER and self._until_denoiser is None:
            self._until_denoiser = time.monotonic() - self._admitted

    def start(self) -> None:
        self.status = Status.RUNNING
        self._admission.start(self.id, time.monotonic())
        self._changes.announce()

    def advance(self, index: int, step: int, steps: int) -> None:
        self._steps, sample = steps, self.samples[index]
        sample.step, sample.furthest = step, max(sample.furthest, step)
        done = sum(sample.furthest for sample in self.samples) / len(self.samples)
        self._admission.forecast.advance(self.id, min(done / (steps or 1), 1), time.monotonic())
        self._note_resumed(index)
        self._changes.announce()

    def show(self, index: int, step: int, steps: int, picture: Media) -> None:
        before = self.samples[index].preview
        if not self.outcome and (before is None or step > before.step):
            number = before.index + 1 if before else 0
            self.samples[index].preview = Preview(index, number, step, steps, picture)
            self._changes.announce()

    def accept(self, hand_out: HandOut, payload: Any, header: Header) -> None:
        stage = hand_out.worker.stage
        self._warnings.update(dict.fromkeys(header.warnings))
        for index in hand_out.samples:
            sample = self.samples[index]
            sample.hold(payload, header.size, header.step)
            sample.seconds[stage] += header.seconds
            sample.credit(hand_out.worker)
            self._note_resumed(index)
            if stage is Stage.DENOISER:
                self.advance(index, header.step, header.steps if header.paused else header.step)

    def keep_cursor(self, hand_out: HandOut, cursor: Any, header: Header) -> None:
        sample = self.samples[hand_out.samples[0]]
        sample.cursor, sample.cursor_bytes, sample.saved_step = cursor, header.size, header.step
        sample.credit(hand_out.worker)

    def supersede(self, hand_out: HandOut, reason: str, from_seed: bool) -> None:
        for index in hand_out.samples:
            sample = self.samples[index]
            if from_seed:
                sample.hold(None)
            lost, sample.step = max(sample.step - sample.saved_step, 0), sample.saved_step
            now = round(time.time(), 3)
            self._failovers.append(Failover(index, str(hand_out.worker), reason, now, lost))

    def end(self, status: Status, error: JobError | None = None) -> None:
        """Only the first call counts."""
        if self.outcome:
            return
        self._admission.leave(self.id)
        samples = self.samples if status is Status.SUCCEEDED else []
        outputs = tuple(self._output(index, sample) for index, sample in enumerate(samples))
        self.outcome = replace(self.snapshot(), status=status, error=error, outputs=outputs)
        for sample in self.samples:
            sample.hold(None)
        self.ended.set()

    def publish(self, warning: str | None = None) -> None:
        assert self.outcome
        if warning and not self.status.final:
            self.outcome = replace(self.outcome, warnings=(*self.outcome.warnings, warning))
        self.status = self.outcome.status
        self._changes.announce()

    def shelve(self) -> None:
        self.shelved = True
        self._changes.announce()

    def snapshot(self) -> Job:
        if self.outcome and self.status.final:
            return self.outcome
        total = time.monotonic() - self._admitted
        timings = {
            name: max(s.seconds[stage] for s in self.samples) for stage, name in _TIMINGS.items()
        }
        timings |= {"queue": (self._until_denoiser or total) - timings["encode"], "total": total}
        position = self._admission.position(self.id)
        wait = position and self._admission.estimated_wait(self.id, position, time.monotonic())
        return self.entry.as_job(
            self.status,
            position=position,
            estimated_wait=None if wait is None else round(wait, 1),
            step=sum(sample.furthest for sample in self.samples) // len(self.samples),
            steps=self._steps,
            timings=timings,
            warnings=tuple(self._warnings),
            failovers=tuple(self._failovers),
        )

    def _output(self, index: int, sample: LiveSample) -> Output:
        picture: Media = sample.payload
        return Output(
            seed=self.entry.request["seed"] + index,
            width=picture.width,
            height=picture.height,
            content_type=picture.content_type,
            workers=tuple(sample.workers),
            file=new_file_name(picture.content_type),
            data=picture.data,
        )

    def _note_resumed(self, index: int) -> None:
        for place, failover in enumerate(self._failovers):
            if failover.sample == index and failover.resumed_after is None:
                seconds = round(time.time() - failover.at, 3)
                self._failovers[place] = replace(failover, resumed_after=seconds)
