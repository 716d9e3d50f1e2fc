"""Finding out, by trying, how calls of one structure can be joined."""

import functools
import itertools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from stages.batching.padding import Padding
from stages.batching.rounding import ROUNDING_MARGIN, rounding_of
from stages.cut.calls import Call, Role, Splitter, join
from stages.features.lora_slots import RANK_MULTIPLE, Factor, Factors, Worn
from stages.runtime.faults import raise_if_grave
from stages.runtime.tensors import agree, cloned, distance, is_transparent, rounds_coarsely, tensors

Forward = Callable[[Call, tuple[Any, dict[str, Any]]], Any]
"""Such a function runs the call's module, in the call's state, on the given inputs."""

MOST_GUESSES = 40


@dataclass(frozen=True)
class JoinPlan:
    splitter: Splitter
    once: frozenset[int]
    """These leaves look like rows, but the module takes them once for its whole batch."""
    equal: frozenset[int]
    """Joined calls must be equal in these leaves, which include those in `once`."""

    def run(self, forward: Forward, calls: Sequence[Call]) -> list[Any]:
        return self.splitter.split(forward(calls[0], join(calls, self.once)), len(calls))


def find_plan(forward: Forward, call: Call) -> JoinPlan:
    """Find and verify a plan for calls like this one, or raise the reason why there is none."""
    if call.carriers:
        raise ValueError("it is given an object in which it may keep a sample's state")
    a, alone = call, _alone(forward, call)
    if not is_transparent(alone):
        raise ValueError("its result holds an object that cannot be taken apart")
    coarse = rounds_coarsely((a.leaves, alone))
    rounding = ROUNDING_MARGIN * _rounding(forward, a, alone) if coarse else 0
    loose = max(0.05, rounding) if coarse else 1e-4
    plan, twice = _first_that_works(forward, a, alone, loose)

    def beside(b: Call) -> list[Any] | None:
        """Give the outputs of `a` and `b` joined, or None if they differ from those alone."""
        try:
            joined, expected = plan.run(forward, [a, b]), [alone, forward(b, b.inputs)]
        except Exception as error:
            raise_if_grave(error)
            return None
        return joined if agree(joined, expected, loose) else None

    if not (joined := beside(b := a.perturbed(plan.equal))):
        # A model may read only the first row of some input, such as its position ids.
        everything = set(range(len(a.leaves)))
        for indices in a.arguments_with_rows()[1:]:
            if not _is_timestep(a, indices) and not beside(a.perturbed(everything - indices)):
                plan = replace(plan, equal=plan.equal | indices)
        joined = beside(b := a.perturbed(plan.equal))
    if not joined:
        raise ValueError("a joined call gives another result")
    # In half precision, the loose tolerance above could let a wrong batch pass. But batches of one
    # size use the same kernels. There a sample's place changes at most the order of a sum, and its
    # neighbour changes nothing, so the tests below can be tight.
    tight = 2e-3 if coarse else 1e-5
    if not agree(joined, plan.run(forward, [b, a])[::-1], max(tight, rounding)):
        raise ValueError("a joined call's result depends on its order")
    if not _as_if_repeated(joined[0], twice[0], lambda: plan.run(forward, [a, a])[0], tight):
        raise ValueError("a joined call's result depends on its neighbour")
    return plan


def check_padding(forward: Forward, plan: JoinPlan, padding: Padding, call: Call) -> None:
    """Raise unless a short prompt and a long one give together what each gives alone."""
    pair = [call, padding.at_another_length(call.perturbed(plan.equal))]
    alone = [_alone(forward, one) for one in pair]
    joined = plan.run(forward, padding.level(pair))
    coarse = rounds_coarsely((call.leaves, alone))
    rounding = ROUNDING_MARGIN * _rounding(forward, call, alone[0]) if coarse else 0
    if not agree(joined, alone, max(0.02, rounding) if coarse else 1e-4):
        raise ValueError("a padded prompt gives another result")
    refilled, tight = plan.run(forward, padding.level(pair, 3.0)), 2e-3 if coarse else 1e-5
    if not _as_if_repeated(refilled, joined, lambda: plan.run(forward, padding.level(pair)), tight):
        raise ValueError("its mask does not hide the padding")


def check_mixing(
    forward: Callable[..., Any], plan: JoinPlan, call: Call, layers: Collection[torch.nn.Linear]
) -> None:
    """Raise unless a LoRA on these layers reaches all of its own sample's rows, and no others.

    A layer may be given something else than rows of samples, such as tokens sorted by expert.
    """
    generator = torch.Generator().manual_seed(0)

    def strong(layer: torch.nn.Linear, like: torch.Tensor) -> Factor:
        shapes = (RANK_MULTIPLE, layer.in_features), (layer.out_features, RANK_MULTIPLE)
        down, up = ((torch.randn(s, generator=generator) / s[1] ** 0.5).to(like) for s in shapes)
        return Factor(0, down, up, 0.5)

    like = next(tensor for tensor in tensors(call.leaves) if tensor.is_floating_point())
    factors = Factors({layer: [strong(layer, like)] for layer in layers})
    on, off = Worn(factors, (1.0,)), Worn(factors, (0.0,))
    pair = [call, call.perturbed(plan.equal)]

    def wearing(*worn: Worn) -> list[Any]:
        return plan.run(functools.partial(forward, worn=worn), pair)

    mixed, expected = wearing(on, off), [wearing(on, on)[0], wearing(off, off)[1]]
    if not all(tensor.isfinite().all() for tensor in tensors(expected[1])):
        raise FloatingPointError("one sample's NaN says nothing about mixing")
    tight = 2e-3 if rounds_coarsely(call.leaves) else 1e-5
    if not _as_if_repeated(expected, mixed, lambda: wearing(on, off), tight):
        raise ValueError("a layer's rows are not in the order of the samples")


def _rounding(forward: Forward, call: Call, alone: Any) -> float:
    return rounding_of(functools.partial(forward, call), call.inputs, alone)


def _as_if_repeated(result: Any, expected: Any, repeat: Callable[[], Any], tight: float) -> bool:
    """Say whether the two differ no more than repeats of one call, as some kernels' repeats do."""
    if agree(result, expected, tight):
        return True
    return agree(result, expected, ROUNDING_MARGIN * distance(repeat(), expected))


def _alone(forward: Forward, call: Call) -> Any:
    """Run the call on a copy of its inputs, since the sample has yet to make this call itself."""
    inputs = cloned(call.inputs)
    given = tensors(inputs)
    output = forward(call, inputs)
    if not all(tensor.isfinite().all() for tensor in tensors(output)):
        raise FloatingPointError("one sample's NaN says nothing about joining")
    added = set(map(id, tensors(inputs))) - set(map(id, given))
    if added or not all(map(torch.equal, given, tensors(call.inputs))):
        raise ValueError("it writes into its inputs, which a joined call only has copies of")
    return output


def _first_that_works(
    forward: Forward, call: Call, alone: Any, tolerance: float
) -> tuple[JoinPlan, list[Any]]:
    """Find a plan by which the call can be joined with itself. Also give the joined outputs.

    In a batch of one, every tensor seems to hold rows. So if joining them all fails, this tries
    passing one or two of the arguments only once.
    """
    folded = frozenset(index for index, role in enumerate(call.roles) if role is Role.FOLDED)
    doubtful = call.arguments_with_rows()[:0:-1]
    groups = (group for size in range(3) for group in itertools.combinations(doubtful, size))
    guesses = dict.fromkeys([folded, *(frozenset[int]().union(*group) for group in groups)])
    reason = None
    for once in itertools.islice(guesses, MOST_GUESSES):
        try:
            output = forward(call, join([call, call], once))
            plan = JoinPlan(Splitter.learn(alone, output), once, once)
            twice = plan.splitter.split(output, 2)
        except Exception as error:
            raise_if_grave(error)
            reason = reason or str(error)
            continue
        if agree(twice, [alone, alone], tolerance):
            return plan, twice
        reason = "a joined call gives another result"
        # A guess that raises is cheap, as it raises early. Any other wrong guess costs a whole
        # pass.
        if not once or once != folded:
            break
    raise ValueError(reason)


def _is_timestep(call: Call, indices: set[int]) -> bool:
    """Say whether these leaves look like a timestep, in which two samples are hardly ever equal."""
    values = tensors([call.leaves[index] for index in indices])
    return any(value.ndim <= 1 and value.is_floating_point() for value in values)
