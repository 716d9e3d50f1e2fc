"""Replaying a denoiser's kernels as a CUDA graph, where launching them takes longer than they do.

A graph has fixed addresses and runs no Python. So a call's tensors are copied into the graph's own,
everything else about the call must be equal, and the graph is used only after it has given the
plain result for inputs other than those that it was captured with.
"""

import logging
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch

from stages.errors import one_line
from stages.runtime.devices import runtime, synchronize
from stages.runtime.faults import poisons_device
from stages.runtime.private import pytree
from stages.runtime.tensors import PLAIN, agree, cloned, is_transparent, rounds_coarsely, tensors

log = logging.getLogger(__name__)

PLAIN_CALLS = 3
"""A shape runs plainly this often first. Libraries choose their kernels then."""
LAUNCH_SHARE = 0.8
"""A call is bound by launches if the host is busy for this share of its time."""
MOST_SHAPES = 32

Inputs = tuple[Any, dict[str, Any]]


@dataclass
class _Shape:
    calls: int = 0
    graph: Any = None
    inputs: list[torch.Tensor] = field(default_factory=list)
    output: Any = None
    verified: bool = False
    given_up: bool = False

    def replay(self, given: list[torch.Tensor]) -> Any:
        for own, tensor in zip(self.inputs, given, strict=True):
            own.copy_(tensor)
        self.graph.replay()
        return self.output


class Graphs:
    """Owns one model's graphs, of which the least recently used goes first. For its thread only."""

    def __init__(self, device: torch.device) -> None:
        self.replays = 0
        self._device = device
        self._shapes: OrderedDict[Hashable, _Shape] = OrderedDict()
        self._pool: Any = None

    def run(self, kind: Hashable, function: Callable[..., Any], inputs: Inputs) -> Any:
        """Give the call's output. All graphs share their memory, so the next call overwrites it."""
        args, kwargs = inputs
        leaves, tree = pytree.tree_flatten(inputs)
        given = [leaf for leaf in leaves if not isinstance(leaf, PLAIN)]
        # A value on the host would be fixed in the graph.
        if not all(type(leaf) is torch.Tensor and leaf.device == self._device for leaf in given):
            return function(*args, **kwargs)
        outlines = (v if isinstance(v, PLAIN) else (v.shape, v.stride(), v.dtype) for v in leaves)
        shape = self._find((kind, tree, *outlines))
        if shape.verified:
            self.replays += 1
            return shape.replay(given)
        shape.calls += 1
        if shape.given_up or shape.calls <= PLAIN_CALLS:
            return function(*args, **kwargs)
        return self._try(shape, function, inputs, given)

    def _find(self, key: Hashable) -> _Shape:
        shape = self._shapes.setdefault(key, _Shape())
        self._shapes.move_to_end(key)
        if len(self._shapes) > MOST_SHAPES:
            self._shapes.popitem(last=False)
        return shape

    def _try(
        self, shape: _Shape, function: Callable[..., Any], inputs: Inputs, given: list[torch.Tensor]
    ) -> Any:
        """Give the plain output, and capture a graph or verify the one that there is."""
        before = cloned(inputs)
        synchronize(self._device)
        began = time.perf_counter()
        expected = function(*inputs[0], **inputs[1])
        launching = time.perf_counter() - began
        synchronize(self._device)
        try:
            if not is_transparent(expected) or not all(map(torch.equal, given, tensors(before))):
                raise ValueError("it keeps state in its inputs or its result")
            if shape.graph:
                self._verify(shape, given, expected)
            elif launching >= LAUNCH_SHARE * (time.perf_counter() - began):
                self._capture(shape, function, before)
            else:
                shape.given_up = True
        except Exception as error:
            if poisons_device(error):
                raise
            shape.graph, shape.inputs, shape.output, shape.given_up = None, [], None, True
            log.warning("a call will run without a CUDA graph: %s", one_line(error))
        return expected

    def _capture(self, shape: _Shape, function: Callable[..., Any], inputs: Inputs) -> None:
        cuda = runtime(self._device)
        # A pool ends with its last graph.
        if not any(other.graph for other in self._shapes.values()):
            self._pool = cuda.graph_pool_handle()
        # Other threads may load LoRAs meanwhile.
        with cuda.graph(graph := cuda.CUDAGraph(), self._pool, capture_error_mode="thread_local"):
            shape.output = function(*inputs[0], **inputs[1])
        shape.graph, shape.inputs = graph, tensors(inputs)

    def _verify(self, shape: _Shape, given: list[torch.Tensor], expected: Any) -> None:
        repeated = all(map(torch.equal, given, shape.inputs))
        # Neither the same inputs again nor one sample's NaN says anything about the graph.
        if not repeated and all(tensor.isfinite().all() for tensor in tensors(expected)):
            if not agree(shape.replay(given), expected, 2e-3 if rounds_coarsely(given) else 1e-5):
                raise ValueError("its graph gives another result")
            shape.verified = True
