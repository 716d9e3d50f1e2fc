"""Finding the ways in which several denoisers could share a model's step, within one process."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from stages.batching import parallel, parts
from stages.batching.forward import Forwarder
from stages.batching.joining import find_plan
from stages.batching.parts import Inputs, Layout
from stages.batching.runner import Runner
from stages.checkpoint import DECODER
from stages.cut.calls import Call, join, rows_of
from stages.features.parallel.groups import play
from stages.features.parallel.tokens import Planner, Plans
from stages.model.model import Model
from stages.probe.results import ROWS, SAMPLES, ULYSSES, Ways
from stages.runtime.faults import raise_if_grave
from stages.runtime.randomness import Randomness
from stages.runtime.stacks import under_root
from stages.runtime.tensors import cloned
from stages.work import Work

RANKS = 3
"""Tokens and heads seldom divide by this."""


@torch.no_grad()
def find_ways(runner: Runner, work: Work) -> Ways:
    """Divide the work's first denoiser call in each way, and compare that with the whole call."""
    if runner.whole:
        return Ways(why_none="it runs whole")

    def find() -> Ways:
        run = runner.start(replace(work, cursor=None), runner.model.stages - {DECODER})
        try:
            if run.error or not run.call:
                raise run.error or ValueError("it never calls its denoiser")
            Randomness.give_back()
            return _ways_of(runner.model, run.call)
        finally:
            runner.drop(run)
            Randomness.give_back()

    return under_root(find)


def _ways_of(model: Model, call: Call) -> Ways:
    if reason := parallel.why_stateful(call):
        return Ways(why_none=reason)
    forwarder, planner, inputs = Forwarder(model), Planner(), cloned(call.inputs)
    forward = functools.partial(forwarder, call)
    with parts.by_blocks(model, call.module):
        output, coverage = planner.learn(lambda: forward(inputs))
    if reason := parallel.why_unsendable(call.inputs, inputs, output):
        return Ways(why_none=reason)

    def works(layout: Layout, calls: Sequence[Call]) -> bool:
        try:
            joined = join(calls, find_plan(forwarder, call).once) if calls[1:] else inputs
            shared = _played(model, joined, calls, layout, planner.plans)
            expected = forward(joined) if calls[1:] else output
            return parallel.is_same(shared, expected, joined, forward)
        except Exception as error:
            raise_if_grave(error)
            return False

    found = [ULYSSES] * (coverage.suffices and works(Layout(1, RANKS), [call]))
    if call.rows > 1 and works(Layout(2, 1), [call]):
        found.append(ROWS)
    elif not found and works(Layout(2, 1), [call, call]):
        found.append(SAMPLES)
    return Ways(tuple(found), None if found else "neither its rows nor its tokens can be divided")


def _played(
    model: Model, inputs: Inputs, calls: Sequence[Call], layout: Layout, plans: Plans
) -> Any:
    outputs = []
    for part in parts.divide(model, inputs, calls, layout, plans):
        with part.prepared(model):
            outputs.append(play(layout.width, functools.partial(part.compute, model))[0][0])
    return parts.merge(outputs, rows_of(inputs))
