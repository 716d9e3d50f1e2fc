"""Trying the cut on a small request, so that no pipeline is ever cut silently wrong."""

import re
from collections.abc import Callable
from dataclasses import replace
from inspect import Parameter
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from stages import media
from stages.calls import agree, tensors
from stages.checkpoint import DECODER, DENOISER, ENCODER
from stages.errors import CannotSplit, CheckpointError, one_line
from stages.findings import Abilities, Findings, Interface
from stages.run import Run
from stages.runner import Runner
from stages.work import Work

STEPS = 12
"""Some state acts only late in the loop, and multistep samplers change order near both ends."""

_JSON_TYPES: dict[str, tuple[type, ...]] = {
    "bool": (bool,),
    "int": (int,),
    "float": (int, float),
    "str": (str,),
    "list": (list,),
    "tuple": (list,),
    "dict": (dict,),
}


def warm_up(runner: Runner, work: Work | None, known: Findings) -> tuple[Work, Findings]:
    """Take a small request through the runner's stages, and find out what is not yet `known`.

    `work` is what the stage before gave back from its own warm-up.
    """
    stages, interface, abilities = runner.model.stages, known.interface, known.abilities
    if ENCODER in stages:
        work = first_work(runner)
        interface = interface or find_interface(runner, work)
    assert work
    if runner.whole:
        work, run = shrink(runner, work)
        abilities = Abilities("it runs whole", "it runs whole")
    elif DENOISER in stages and abilities:
        work = shrink(runner, work, stages - {DECODER})[1].work()
    elif DENOISER in stages:
        abilities, work = find_abilities(runner, work)
    if DECODER in stages:
        run = run if runner.whole else runner.complete([work])[0]
        if media.pixels(run.result).ndim != 4:
            raise CheckpointError("it does not make still images, which are all that is served")
    return work, Findings(interface, abilities)


def first_work(runner: Runner) -> Work:
    """A request for a plain prompt, encoded unless the pipeline runs whole."""
    arguments: dict[str, Any] = {"prompt": "a red circle on a blue background"}
    length = runner.model.seams.parameters.get("max_sequence_length")
    if length and isinstance(length.default, int):
        arguments["max_sequence_length"] = min(length.default, 64)
    work = Work(arguments, seed=0)
    return work if runner.whole else runner.complete([work], {ENCODER})[0].work()


def find_interface(runner: Runner, work: Work) -> Interface:
    seams = runner.model.seams
    plain = {name: _plain_types(parameter) for name, parameter in seams.parameters.items()}
    sized = "width" in plain and "height" in plain
    return Interface(
        pipeline=type(seams.pipeline).__name__,
        parameters={name: types for name, types in plain.items() if types},
        size_multiple=_size_multiple(runner, work) if sized else 1,
        default_size=seams.default_size(work.arguments) if sized else None,
        default_steps=getattr(seams.parameters.get("num_inference_steps"), "default", None),
    )


def _plain_types(parameter: Parameter) -> tuple[type, ...]:
    """Read from the annotation's text, which also works where that is only a string."""
    text = f"{parameter.annotation} {type(parameter.default).__name__}".lower()
    if parameter.kind is parameter.VAR_KEYWORD or re.search(r"tensor|image|call|generator", text):
        return ()
    # What a container holds is for the pipeline to judge.
    text = re.sub(r"(list|tuple|dict)\[[^|]*\]", r"\1", text)
    return tuple(t for word, types in _JSON_TYPES.items() if word in text for t in types)


def _size_multiple(runner: Runner, work: Work) -> int:
    """The smallest change of size that the pipeline neither refuses nor rounds away."""

    def tokens(side: int) -> int | None:
        run = runner.start(Work({**work.arguments, "width": side, "height": side}, work.seed))
        runner.drop(run)
        return None if run.error else run.tokens

    base = tokens(256)
    changes = (2**power for power in range(8))
    return next((change for change in changes if tokens(256 + change) not in (None, base)), 1)


def shrink(runner: Runner, work: Work, stages: frozenset[str] | None = None) -> tuple[Work, Run]:
    """The cheapest version of `work` that the pipeline accepts, and its completed run."""
    seams = runner.model.seams
    scale = getattr(seams.pipeline, "vae_scale_factor_spatial", None)
    side = 16 * (scale or getattr(seams.pipeline, "vae_scale_factor", 8))
    short = {"num_inference_steps": STEPS}
    for changes in ({**short, "width": side, "height": side, "num_frames": 9}, short):
        accepted = {name: value for name, value in changes.items() if name in seams.parameters}
        small = replace(work, arguments={**work.arguments, **accepted}, cursor=None)
        try:
            return small, runner.complete([small], stages)[0]
        except CannotSplit:
            raise
        except Exception:
            continue
    work = replace(work, cursor=None)
    return work, runner.complete([work], stages)[0]


def find_abilities(runner: Runner, work: Work) -> tuple[Abilities, Work]:
    """Compare a run straight through with each way of breaking it up. Also give its finished work.

    Raises `CannotSplit` if a decoder would not be given what this run's own tail gave the VAE.
    """
    stages = runner.model.stages - {DECODER}
    work, straight = shrink(runner, work, stages)
    expected = _handed_on(straight)
    if not all(tensor.isfinite().all() for tensor in expected):
        raise FloatingPointError("the denoiser produced NaN; try another dtype")

    def fault(attempt: Callable[[], list[Run]], what: str) -> str | None:
        try:
            same = agree(_handed_on(attempt()[0]), expected, 1e-6)
        except Exception as error:
            return f"{what} raises {type(error).__name__}: {one_line(error)}"
        return None if same else f"{what} changes the result"

    def resumed() -> list[Run]:
        halfway = runner.complete([work], stages, steps=straight.step * 7 // STEPS)[0]
        return runner.complete([halfway.work()], stages)

    def interleaved() -> list[Run]:
        return runner.complete([work, replace(work, seed=work.seed + 1)], stages, joining=False)

    finished = straight.work()
    if reason := fault(lambda: runner.complete([finished], stages), "skipping to its last step"):
        raise CannotSplit(reason)
    abilities = Abilities(
        why_not_resume=fault(resumed, "continuing from a middle step"),
        why_not_interleave=fault(interleaved, "taking turns with another sample"),
    )
    return abilities, finished


@torch.no_grad()
def measure_batch_tokens(runner: Runner, work: Work) -> int:
    run = runner.start(replace(work, cursor=None))
    try:
        return runner.batcher.measure(run.call) if run.call and not runner.batcher.single else 1
    finally:
        runner.drop(run)


@torch.no_grad()
def start_compiling(runner: Runner, work: Work, abilities: Abilities) -> None:
    """Show the compiler a lone call and a joined one, whose kernels serve most later calls."""
    if not (compiler := runner.model.compiler):
        return
    compiler.start()
    for count in [1] if abilities.why_not_interleave or runner.batcher.single else [1, 2]:
        runner.complete([replace(work, cursor=None)] * count, steps=1)


def _handed_on(run: Run) -> list[torch.Tensor]:
    """The VAE's input, or the pictures of a pipeline that has no VAE."""
    return tensors(pytree.tree_map_only(np.ndarray, torch.from_numpy, run.result))
