"""Passing a worker's outputs by their models' moderators."""

import asyncio
import itertools
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import torch

from engine.errors import JobError
from stages.errors import one_line
from stages.media import rendering
from stages.media.made import Made
from stages.moderation.moderator import Moderator, Pixels
from stages.moderation.policy import Moderation
from stages.runtime.faults import poisons_device

MOST_AT_ONCE = 16
"""This is the most pictures in one pass of a classifier."""

Timed = Callable[[Callable[[], Any]], tuple[Any, float]]


@dataclass(eq=False)
class _Waiting:
    moderator: Moderator
    pixels: Pixels
    count: int
    answer: Future[tuple[list[list[float]], float]] = field(default_factory=Future)

    def joins(self, other: "_Waiting") -> bool:
        alike = (self.pixels[key].shape[1:] == t.shape[1:] for key, t in other.pixels.items())
        return self.moderator is other.moderator and all(alike)


class Screening:
    """Owns a worker's moderators, and the pictures that wait for them.

    Pictures are prepared beside the model's thread. Those that are ready by the time that it is
    free share a pass.
    """

    def __init__(self, schedule: Callable[[Callable[[], None]], None], timed: Timed) -> None:
        """`schedule` has the model's thread make a call."""
        self._schedule, self._timed = schedule, timed
        self._of_models: dict[str, tuple[Moderation, Moderator]] = {}
        self._waiting: deque[_Waiting] = deque()

    @property
    def busy(self) -> bool:
        return bool(self._waiting)

    def load(self, model: str, moderation: Moderation, device: torch.device) -> None:
        """Only on the model's thread. Models that name the same classifier share it."""
        same = (m for p, m in self._of_models.values() if p.classifier == moderation.classifier)
        moderator = next(same, None) or Moderator(moderation.classifier, device)
        self._of_models[model] = moderation, moderator

    def forget(self, model: str) -> None:
        self._of_models.pop(model, None)

    async def judge(
        self, model: str, made: Made, spec: rendering.OutputSpec, preview: bool
    ) -> tuple[list[str | None], float]:
        """Give the label that each output is flagged for, and the seconds that this took.

        It raises `JobError` if the moderator fails.
        """
        moderation, moderator = self._of_models[model]
        labels, spent = list[str | None](), 0.0

        def prepare() -> _Waiting | None:
            batch = list(itertools.islice(images, MOST_AT_ONCE))
            return _Waiting(moderator, moderator.prepare(batch), len(batch)) if batch else None

        try:
            for array in made.pictures if spec.is_seen else ():
                images, label = rendering.sampled(array, spec), None
                while not label and (waiting := await asyncio.to_thread(prepare)):
                    self._waiting.append(waiting)
                    self._schedule(self._classify)
                    scores, seconds = await asyncio.wrap_future(waiting.answer)
                    found = (moderation.label_for(each, preview) for each in scores)
                    label, spent = next(filter(None, found), None), spent + seconds
                labels.append(label)
        except Exception as error:
            raise JobError(
                "generation_failed", f"the moderator failed: {one_line(error)}"
            ) from None
        return labels, spent

    def _classify(self) -> None:
        """Make one pass. Each waiting part has scheduled one, so none is left over."""
        batch: list[_Waiting] = []
        for waiting in list(self._waiting):
            fits = waiting.count + sum(other.count for other in batch) <= MOST_AT_ONCE
            batch += [waiting] if not batch or (fits and waiting.joins(batch[0])) else []
        if batch:
            self._score(batch)
        for waiting in batch:
            self._waiting.remove(waiting)

    def _score(self, batch: list[_Waiting]) -> None:
        try:
            parts = [waiting.pixels for waiting in batch]
            scores, seconds = self._timed(lambda: batch[0].moderator.scores(parts))
        except Exception as error:
            if poisons_device(error):
                raise
            if len(batch) == 1:
                return batch[0].answer.set_exception(error)
            for waiting in batch:  # One picture is not to fail the others.
                self._score([waiting])
            return None
        rows, each = iter(scores), seconds / len(scores)
        for waiting in batch:
            waiting.answer.set_result(
                ([*itertools.islice(rows, waiting.count)], each * waiting.count)
            )
        return None
