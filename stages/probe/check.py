"""Taking a model through every way of serving it, and comparing the pixels with stock.

The stages are loaded one after another, and stock after them, so no two are in memory together.
"""

import functools
import gc
import pickle
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from stages.batching.runner import Runner
from stages.checkpoint import DECODER, DENOISER, ENCODER, STAGES, Checkpoint
from stages.cut.run import Run
from stages.errors import CannotSplit
from stages.media.made import Made
from stages.model.loading import choose_dtypes
from stages.model.model import Model
from stages.options import Options
from stages.probe.capabilities import probe_capabilities, shrink
from stages.probe.examples import conditions
from stages.probe.interface import first_work
from stages.probe.stock import Stock
from stages.probe.ways import find_ways
from stages.runtime import packages
from stages.runtime.devices import choose_device
from stages.runtime.stacks import under_root
from stages.work import Work

RESUME_AFTER = 7
HEAD_START = 2
"""The two samples of a batch are this many steps apart."""
PROMPTS = (
    "a red circle on a blue background",
    "a photo of a green square on a red background, with a cat",
    "a blue circle on a red background",
)
"""The second is longer than the first, and the third has the first's tokens in another order."""


@dataclass(frozen=True)
class CheckReport:
    pipeline: str
    denoisers: list[str]
    """These are the denoisers' class names."""
    weights: dict[str, dict[str, int]]
    """These are bytes by stage and component. A whole pipeline counts as the denoiser."""
    why_not_split: str | None = None
    why_not_resume: str | None = None
    why_not_batch: str | None = None
    batches_any_prompts: bool = False
    """If this is False, only prompts with the same number of tokens run together."""
    parallel: list[str] = field(default_factory=list)
    """These are the ways in which several denoisers can share a step."""
    why_not_parallel: str | None = None
    makes: str = ""
    errors: dict[str, float] = field(default_factory=dict)
    """This is the largest difference from stock, out of 255, for each way of running.

    The ways are whole, split, resumed and batched.
    """
    wrong: list[str] = field(default_factory=list)
    """These are the ways of running whose error is larger than promised."""


_Results = list[tuple[str, Work]]
"""Each pair holds a way of running, and a sample that ran that way."""


def check(
    checkpoint: Checkpoint, options: Options, arguments: Mapping[str, Any] | None = None
) -> CheckReport:
    """Check the model with a small request. `arguments` override that request's own."""
    with packages.explained():
        try:
            if reason := checkpoint.why_not_split():
                raise CannotSplit(reason)
            report, results, outputs = _split(checkpoint, options, arguments or {})
        except CannotSplit as error:
            report = _outline(checkpoint, str(error))
        if report.why_not_split:
            report, results, outputs = _whole(checkpoint, options, arguments or {}, report)
        _release()
        stock = Stock(checkpoint, options)
        requests = {work.seed: work.arguments for _, work in results}
        expected = {seed: stock.make(request, seed) for seed, request in requests.items()}

    errors: dict[str, float] = {}
    for (way, work), made in zip(results, outputs, strict=True):
        errors[way] = max(errors.get(way, 0), made.difference(expected[work.seed]))
    # In half precision a batch rounds differently, as it does in stock.
    dtypes = choose_dtypes(checkpoint, options, choose_device(options.device))
    exact = all(dtypes[name] == "float32" for name in checkpoint.weighted(DENOISER))
    wrong = [way for way, error in errors.items() if error > 1 and (exact or way != "batched")]
    return replace(report, makes=outputs[0].kind, errors=errors, wrong=wrong)


def _split(
    checkpoint: Checkpoint, options: Options, arguments: Mapping[str, Any]
) -> tuple[CheckReport, _Results, list[Made]]:
    report = _outline(checkpoint)
    works = _encode(_load(checkpoint, ENCODER, options, report), arguments)
    denoiser = _load(checkpoint, DENOISER, options, report)
    report, results = _denoise(denoiser, works, arguments, report)
    del denoiser  # Its weights must be gone before the decoder's are loaded.
    decoder = _load(checkpoint, DECODER, options, report)
    return report, results, [Made.of(decoder.complete([w])[0].result) for _, w in results]


def _whole(
    checkpoint: Checkpoint, options: Options, arguments: Mapping[str, Any], report: CheckReport
) -> tuple[CheckReport, _Results, list[Made]]:
    _release()
    runner = Runner(Model(checkpoint, STAGES, options), whole=True)
    work = shrink(runner, _with(first_work(runner), arguments))[0]
    work = _with(work, arguments)
    made = Made.of(runner.complete([work])[0].result)
    return replace(report, weights={DENOISER: runner.model.weights}), [("whole", work)], [made]


def _outline(checkpoint: Checkpoint, why_whole: str | None = None) -> CheckReport:
    classes = {checkpoint.components[name].class_name for name in checkpoint.weighted(DENOISER)}
    why_not = why_whole and "it runs whole"
    reasons = why_whole, why_not, why_not
    return CheckReport(checkpoint.pipeline, sorted(classes), {}, *reasons, why_not_parallel=why_not)


def _load(checkpoint: Checkpoint, stage: str, options: Options, report: CheckReport) -> Runner:
    _release()
    model = Model(checkpoint, {stage}, options)
    report.weights[stage] = model.weights
    return Runner(model)


def _release() -> None:
    """Free the last stage. A pipeline has reference cycles, so its weights need a collection."""
    gc.collect()
    torch.cuda.empty_cache()


def _encode(encoder: Runner, arguments: Mapping[str, Any]) -> list[Work]:
    request = dict(first_work(encoder).arguments)
    # The default length is used, since a short one could cut all the prompts to the same text.
    request.pop("max_sequence_length", None)
    subjects = (conditions(encoder.model.interceptors, prompt) for prompt in PROMPTS)
    works = (Work({**request, **arguments, **one}, seed) for seed, one in enumerate(subjects))
    return [_sent(encoder.complete([work])[0]) for work in works]


def _denoise(
    denoiser: Runner, works: Sequence[Work], arguments: Mapping[str, Any], report: CheckReport
) -> tuple[CheckReport, _Results]:
    capabilities, small = probe_capabilities(denoiser, works[0])
    request = {**small.arguments, **arguments}
    subjects = (conditions(denoiser.model.interceptors, prompt) for prompt in PROMPTS)
    first, longer, alike = (_with(w, request | s) for w, s in zip(works, subjects, strict=True))
    results = [("split", _sent(denoiser.complete([first])[0]))]
    if not capabilities.why_not_resume:
        halfway = _sent(denoiser.complete([first], steps=RESUME_AFTER)[0])
        results.append(("resumed", _sent(denoiser.complete([halfway])[0])))
    ways = find_ways(denoiser, first)
    report = replace(report, parallel=list(ways.names), why_not_parallel=ways.why_none)
    report = replace(report, why_not_resume=capabilities.why_not_resume)
    if capabilities.why_not_interleave:
        return replace(report, why_not_batch=capabilities.why_not_interleave), results

    for other in (longer, alike):
        finished, share = under_root(functools.partial(_staggered, denoiser, first, other))
        results += [("batched", work) for work in finished]
        # With guidance, half the calls are for the negative prompt, which is the same for both.
        if share > 0.5:
            return replace(report, batches_any_prompts=other is longer), results
    return replace(report, why_not_batch=None if share else "its calls cannot be joined"), results


def _staggered(denoiser: Runner, first: Work, second: Work) -> tuple[list[Work], float]:
    """Have one sample join another that is under way. Also give the share of joined calls."""
    sizes = denoiser.batcher.batch_sizes
    sizes.clear()
    runs = [denoiser.start(first)]
    while denoiser.waiting and runs[0].step < HEAD_START:
        denoiser.advance()
    runs.append(denoiser.start(second))
    while denoiser.waiting:
        denoiser.advance()
    for run in runs:
        if run.error:
            raise run.error
    calls = sum(size * count for size, count in sizes.items())
    return [_sent(run) for run in runs], 1 - sizes[1] / calls


def _with(work: Work, arguments: Mapping[str, Any]) -> Work:
    return replace(work, arguments={**work.arguments, **arguments})


def _sent(run: Run) -> Work:
    """Give the run's work as another process would get it."""
    work: Work = pickle.loads(pickle.dumps(run.work()))
    return work
