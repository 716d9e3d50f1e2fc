"""The three stages as plain objects, for use without the engine."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from stages.batching.runner import Runner
from stages.checkpoint import DECODER, DENOISER, ENCODER, Checkpoint
from stages.checkpoint.replacing import Source
from stages.errors import CannotSplit
from stages.media.made import pixels
from stages.model.model import Model
from stages.options import Options
from stages.probe.capabilities import probe_capabilities, start_compiling
from stages.probe.results import Capabilities
from stages.recipe import Recipe
from stages.work import Work


class _Stage:
    name: ClassVar[str]

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        revision: str | None = None,
        trust_remote_code: bool = False,
        components: Mapping[str, str | os.PathLike[str]] | None = None,
        **options: Any,
    ) -> None:
        """Load this stage's weights from a folder or a hub id. See `Options` for `options`.

        `components` has a folder, hub id or file for each component that is to be replaced.
        """
        settings = Options(**options)
        files = settings.file_choice()
        replaced = {name: Source(os.fspath(at)) for name, at in (components or {}).items()}
        checkpoint = Checkpoint.find(model, revision, trust_remote_code, None, files, replaced)
        if reason := checkpoint.why_not_split():
            raise CannotSplit(reason)
        self.runner = Runner(Model(checkpoint, {self.name}, settings))

    @property
    def weights(self) -> dict[str, int]:
        """Give the bytes of weights in memory, by component."""
        return self.runner.model.weights


class Encoder(_Stage):
    name = ENCODER

    def encode(self, arguments: Mapping[str, Any], seed: int, recipe: Recipe | None = None) -> Work:
        """Encode a request. `arguments` are keywords of the pipeline's `__call__`."""
        work = Work(dict(arguments), seed, recipe=recipe or Recipe())
        return self.runner.complete([work])[0].work()


class Denoiser(_Stage):
    name = DENOISER
    abilities: Capabilities | None = None
    """The first `denoise` sets this, by probing the cut with a small version of its work."""

    def denoise(self, works: Sequence[Work], steps: int | None = None) -> list[Work]:
        """Denoise in batches: to the end, or at most `steps` steps further."""
        if steps is not None and steps < 0:
            raise ValueError(f"steps must be 0 or more, not {steps}")
        if not works:
            return []
        runner = self.runner
        if self.abilities is None:
            self.abilities, small = probe_capabilities(runner, works[0])
            # On a GPU, compiled blocks are tuned for the size that they are first compiled at.
            on_cpu = runner.model.device.type == "cpu"
            start_compiling(runner, small if on_cpu else works[0], self.abilities)

        size = 1 if self.abilities.why_not_interleave else runner.model.options.max_batch_size
        if self.abilities.why_not_resume:
            return [self._restart(work, steps) for work in works]
        groups = (works[start : start + size] for start in range(0, len(works), size))
        return [run.work() for group in groups for run in runner.complete(group, steps=steps)]

    def _restart(self, work: Work, steps: int | None) -> Work:
        """Reach the same step from the seed, for a pipeline that cannot continue from a cursor."""
        if work.finished:
            return work
        goal = None if steps is None else work.step + steps
        return self.runner.complete([replace(work, cursor=None)], steps=goal)[0].work()


class Decoder(_Stage):
    name = DECODER

    def decode(self, work: Work) -> np.ndarray:
        """Give the same pixels as stock `pipeline(..., output_type="np")[0]`."""
        if not work.finished:
            raise ValueError(f"this work is only at step {work.step}; denoise it to the end first")
        return pixels(self.runner.complete([work])[0].result)
