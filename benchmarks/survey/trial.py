"""One miniature: as stock diffusers runs it, and as the stages do."""

import copy
import pickle
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import diffusers
import numpy as np
import torch

from benchmarks.survey.miniatures import Miniature
from stages.batching.runner import Runner
from stages.checkpoint import STAGES, Checkpoint
from stages.errors import CannotSplit, one_line
from stages.media.made import Made
from stages.model.model import Model
from stages.options import Options
from stages.probe.capabilities import probe_capabilities
from stages.runtime.private import pytree
from stages.work import Work

SPLIT, WHOLE, REFUSED, WRONG, NOT_STOCK = "split", "whole", "refused", "wrong", "stock fails"
SEED = 0


@dataclass(frozen=True)
class Finding:
    name: str
    verdict: str
    why: str | None = None
    """This says why it is not split, or else why it does not resume."""
    pipeline: str = ""
    makes: str = ""
    has_prompt: bool = True
    dtype: str = "float32"
    error: float | None = None
    """This is the largest difference from stock, out of 255."""


def try_out(miniature: Miniature) -> Finding:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        try:
            miniature.save(folder)
            request, expected = _first_that_runs(miniature, folder)
        except Exception as error:
            return Finding(miniature.name, NOT_STOCK, described(error))
        pipeline = miniature.tester.pipeline_class.__name__
        known = Finding(miniature.name, "", None, pipeline, expected.kind, "prompt" in request)
        found = _compared(known, folder, request, expected)
        if found.verdict != WRONG:
            return found
        # A difference that float64 does not have is rounding, which the model has amplified.
        torch.set_default_dtype(torch.float64)
        try:
            request = pytree.tree_map_only(torch.Tensor, _doubled, request)
            expected = _stock(folder, request, "float64")
            return _compared(replace(known, dtype="float64"), folder, request, expected)
        except Exception:
            return found
        finally:
            torch.set_default_dtype(torch.float32)


def described(error: BaseException) -> str:
    return f"{type(error).__name__}: {one_line(error)[:200]}"


def _first_that_runs(miniature: Miniature, folder: Path) -> tuple[dict[str, Any], Made]:
    errors = []
    for request in miniature.requests():
        try:
            return request, _stock(folder, request, "float32")
        except Exception as error:
            errors.append(error)
    raise errors[-1]


def _stock(folder: Path, request: Mapping[str, Any], dtype: str) -> Made:
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder, dtype=getattr(torch, dtype))
    pipeline.set_progress_bar_config(disable=True)
    generator = torch.Generator("cpu").manual_seed(SEED)
    torch.manual_seed(SEED)
    made = Made.of(pipeline(**copy.deepcopy(request), generator=generator, output_type="np"))
    if any(p.ndim not in (3, 4) or np.shape(p)[-1] > 4 for p in made.pictures):
        raise TypeError("its output is neither pictures, a video nor sound")
    return made


def _compared(known: Finding, folder: Path, request: Mapping[str, Any], expected: Made) -> Finding:
    options, work = Options("cpu", known.dtype), Work(request, SEED)
    try:
        checkpoint = Checkpoint.find(folder)
        try:
            verdict, (outputs, why) = SPLIT, _split(checkpoint, options, work)
        except CannotSplit as reason:
            [run] = Runner(Model(checkpoint, STAGES, options), whole=True).complete([work])
            verdict, outputs, why = WHOLE, [Made.of(run.result)], str(reason)
    except Exception as error:
        return replace(known, verdict=REFUSED, why=described(error))
    difference = max(made.difference(expected) for made in outputs)
    verdict = verdict if difference <= 1 else WRONG
    return replace(known, verdict=verdict, why=why, error=round(difference, 4))


def _split(checkpoint: Checkpoint, options: Options, work: Work) -> tuple[list[Made], str | None]:
    """Give what it makes straight through and, unless the reason says otherwise, resumed."""

    def after(runner: Runner, work: Work, steps: int | None = None) -> Work:
        sent: Work = pickle.loads(pickle.dumps(runner.complete([work], steps=steps)[0].work()))
        return sent

    if reason := checkpoint.why_not_split():
        raise CannotSplit(reason)
    encoder, denoiser, decoder = (Runner(Model(checkpoint, {s}, options)) for s in STAGES)
    encoded = after(encoder, work)
    why_not_resume = probe_capabilities(denoiser, encoded)[0].why_not_resume
    finished = [after(denoiser, encoded)]
    if not why_not_resume:
        finished.append(after(denoiser, after(denoiser, encoded, finished[0].step // 2)))
    return [Made.of(decoder.complete([one])[0].result) for one in finished], why_not_resume


def _doubled(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.double() if tensor.is_floating_point() else tensor
