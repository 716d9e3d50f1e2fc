"""Probing the cut with a small request, so that no pipeline is ever cut wrongly in silence."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch

from stages.batching.runner import Runner
from stages.checkpoint import DECODER, DENOISER
from stages.cut.records import StaleRecord
from stages.cut.run import Run
from stages.errors import CannotSplit, one_line
from stages.media.inputs import blank_like
from stages.probe.examples import SMALL_FRAMES, small_side
from stages.probe.results import Capabilities, size_arguments
from stages.runtime.devices import release_memory
from stages.runtime.faults import poisons_device
from stages.runtime.private import pytree
from stages.runtime.tensors import agree, tensors
from stages.work import Work

STEPS = 12
"""A probe takes this many steps, because some state acts only late in the loop.

Multistep samplers also change their order near both ends.
"""


def shrink(runner: Runner, work: Work, stages: frozenset[str] | None = None) -> tuple[Work, Run]:
    """Give the cheapest version of `work` that the pipeline accepts, and its completed run."""
    interceptors = runner.model.interceptors_for(work.recipe)
    short, side = {"num_inference_steps": STEPS}, small_side(interceptors)
    limits = {**size_arguments(interceptors.parameters, side, side), "num_frames": SMALL_FRAMES}
    sized = {name: min(most, work.arguments.get(name) or most) for name, most in limits.items()}
    versions = []
    for changes in (short | sized, short):
        accepted = {name: changes[name] for name in changes if name in interceptors.parameters}
        version = replace(work, arguments={**work.arguments, **accepted}, cursor=None)
        with _unless_refused():
            versions.append((runner.complete([version], stages, steps=0)[0].tokens, version))
    # A pipeline's own size can be the smaller one.
    for _, version in sorted(versions, key=lambda pair: pair[0] or 0):
        with _unless_refused():
            [run] = runner.complete([version], stages)
            if all(tensor.isfinite().all() for tensor in _handed_on(run)):
                return version, run
    work = replace(work, cursor=None)
    return work, runner.complete([work], stages)[0]


def probe_capabilities(runner: Runner, work: Work) -> tuple[Capabilities, Work]:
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
        other = work if why_not_share(runner, work) else replace(work, seed=work.seed + 1)
        return runner.complete([work, other], stages, joining=False)

    finished = straight.work()
    if reason := fault(lambda: runner.complete([finished], stages), "skipping to its last step"):
        raise CannotSplit(reason)
    why_not_resume = fault(resumed, "continuing from a middle step")
    why_not_interleave = fault(interleaved, "taking turns with another sample")
    return Capabilities(why_not_resume, why_not_interleave), finished


def why_not_share(runner: Runner, work: Work) -> str | None:
    """Say why other seeds cannot use this encoding, as when it comes from a prior, or give None."""
    try:
        runner.complete([replace(work, seed=work.seed + 1, cursor=None)], {DENOISER}, steps=0)
    except StaleRecord as error:
        return str(error)
    return None


def find_unused(runner: Runner, finished: Work, keywords: Collection[str]) -> tuple[str, ...]:
    """Name the inputs that this worker's stages can do without, as blanks give the same result."""
    stages = runner.model.stages
    start = replace(finished, cursor=None) if DENOISER in stages else finished

    def is_same(blanked: Collection[str]) -> bool:
        blanks = {keyword: blank_like(start.arguments[keyword]) for keyword in blanked}
        try:
            [run] = runner.complete([replace(start, arguments={**start.arguments, **blanks})])
        except Exception as error:
            if poisons_device(error):
                raise
            return False
        return agree(_handed_on(run), expected, 1e-6)

    if not keywords:
        return ()
    expected = _handed_on(runner.complete([finished])[0])
    if is_same(keywords):
        return tuple(keywords)
    unused: list[str] = []
    for keyword in keywords if len(keywords) > 1 else ():
        unused += [keyword] * is_same([*unused, keyword])
    return tuple(unused)


@torch.no_grad()
def start_compiling(runner: Runner, work: Work, capabilities: Capabilities) -> None:
    """Start the compiler on a lone call and a joined one, whose code serves most later calls.

    The compiled blocks are tuned for the size of `work`.
    """
    if not (compiler := runner.model.compiler):
        return
    compiler.start()
    for count in [1] if capabilities.why_not_interleave or runner.batcher.single else [1, 2]:
        runner.complete([replace(work, cursor=None)] * count, steps=1)
    release_memory(runner.model.device)


@contextmanager
def _unless_refused() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # A stale record only says that a picture was encoded at its own size.
        if isinstance(error, CannotSplit) and not isinstance(error, StaleRecord):
            raise


def _handed_on(run: Run) -> list[torch.Tensor]:
    """Give the VAE's input, or the pictures of a pipeline that has no VAE."""
    leaves = pytree.tree_leaves(run.result)
    return tensors(pytree.tree_map_only(np.ndarray, torch.from_numpy, leaves))
