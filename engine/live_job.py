"""What the coordinator knows of a job while it is under way."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from dispatch.messages import HandOut, Stage
from engine.errors import JobError
from engine.jobs import Job, Output, Status
from engine.protocol import Header
from engine.spec import Spec
from stages.media import Picture

_TIMING = {Stage.ENCODER: "encode", Stage.DENOISER: "denoise", Stage.DECODER: "decode"}


@dataclass
class LiveSample:
    payload: Any = None
    """A reference to the last stage's work, or at the end the picture itself."""
    step: int = 0
    workers: list[str] = field(default_factory=list)


class LiveJob:
    def __init__(self, spec: Spec, on_progress: Callable[[int, int], None] | None) -> None:
        self.spec = spec
        self.samples = [LiveSample() for _ in range(spec.n)]
        self.status = Status.QUEUED
        self.error: JobError | None = None
        self.done: asyncio.Future[Job] = asyncio.get_running_loop().create_future()
        self._on_progress = on_progress
        self._steps: int | None = spec.arguments.get("num_inference_steps")
        self._submitted = time.monotonic()
        self._timings = dict.fromkeys(("queue", "encode", "denoise", "decode", "total"), 0.0)
        self._warnings: dict[str, None] = {}

    @property
    def step(self) -> int:
        """The mean over the samples."""
        return sum(sample.step for sample in self.samples) // len(self.samples)

    def hand_out(self, hand_out: HandOut) -> None:
        if hand_out.worker.stage is Stage.DENOISER and not self._timings["queue"]:
            self._timings["queue"] = time.monotonic() - self._submitted - self._timings["encode"]

    def advance(self, index: int, step: int, steps: int) -> None:
        before, self._steps = self.step, steps
        self.samples[index].step = max(self.samples[index].step, step)
        if self._on_progress and self.step > before:
            asyncio.get_running_loop().call_soon(self._on_progress, self.step, steps)

    def accept(self, hand_out: HandOut, payload: Any, header: Header) -> None:
        stage = hand_out.worker.stage
        self._timings[_TIMING[stage]] = max(self._timings[_TIMING[stage]], header.seconds)
        self._warnings.update(dict.fromkeys(header.warnings))
        for index in hand_out.samples:
            self.samples[index].payload = payload
            self.samples[index].workers.append(str(hand_out.worker))
            if stage is Stage.DENOISER:
                self.advance(index, header.steps, header.steps)

    def end(self, status: Status) -> None:
        self.status = status
        self._timings["total"] = time.monotonic() - self._submitted
        if not self.done.done():
            self.done.set_result(self.snapshot())

    def snapshot(self) -> Job:
        finished = self.samples if self.status is Status.SUCCEEDED else []
        return Job(
            id=self.spec.id,
            status=self.status,
            model=self.spec.model,
            step=self.step,
            steps=self._steps,
            outputs=tuple(self._output(index) for index in range(len(finished))),
            timings=dict(self._timings),
            warnings=tuple(self._warnings),
            metadata=self.spec.metadata,
            error=self.error,
        )

    def _output(self, index: int) -> Output:
        sample = self.samples[index]
        picture: Picture = sample.payload
        return Output(
            seed=self.spec.seed + index,
            width=picture.width,
            height=picture.height,
            content_type=picture.content_type,
            workers=tuple(sample.workers),
            data=picture.data,
        )
