"""Running each block as compiled code, once that code is seen to agree with it."""

import contextlib
import functools
import logging
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from stages.errors import one_line
from stages.features.compiling.builder import Builder, CompiledBlock
from stages.features.compiling.cache import CompiledCache
from stages.features.compiling.requests import (
    CannotCompile,
    CompiledForward,
    CompileRequest,
    Extras,
    Skeleton,
    outline,
)
from stages.features.compiling.units import Unit
from stages.features.linears import Linears, linears_of
from stages.runtime.faults import raise_if_grave
from stages.runtime.private import buffers_of, children_of, parameters_of, pytree
from stages.runtime.tensors import agree, named_weights, rounds_coarsely, tensors

log = logging.getLogger(__name__)

HOT_CALLS = 4
"""An optional unit is compiled for a size once it has been called this often at that size."""


@dataclass
class _ShapeState:
    """How the calls of one exact shape run, for all blocks with one skeleton."""

    requested: Future[CompiledBlock] | None
    compiled: CompiledBlock | None = None
    result: tuple[list[Any], pytree.TreeSpec] | None = None
    """This is the block's eager result, with `torch.Tensor` in place of each tensor."""


class Compiler:
    """Owns the wrappers around a model's units, and the builders of their compiled code.

    It runs on the model's thread, except that a builder's thread calls `give_up`. Blocks run
    eagerly until `start`, so that no compiled block arrives in the middle of a probe.
    """

    def __init__(
        self, units: Iterable[Unit], linears: Linears, device: torch.device, folder: Path | None
    ) -> None:
        self.error: str | None = None
        """This is the latest reason why some calls stay uncompiled."""
        self.compiled_calls = 0
        self.is_bypassed = False
        self.linears = linears
        cache = CompiledCache.for_device(device, folder)
        # Optional units have a builder of their own, and so use up none of the others' builds.
        self._builders = {optional: Builder(cache) for optional in (False, True)}
        self._states: dict[Skeleton, dict[Hashable, _ShapeState]] = {}
        self._blocks = [_Block(unit, self) for unit in units]

    @property
    def busy(self) -> bool:
        return any(builder.busy for builder in self._builders.values())

    def start(self) -> None:
        for block in self._blocks:
            block.weights()  # A skeleton notes the device that they are on.
            try:
                block.skeleton = Skeleton.of(block.unit.module, block.unit.whole)
            except Exception as error:
                self.give_up(error)
            else:
                block.states = self._states.setdefault(block.skeleton, {})

    @contextlib.contextmanager
    def bypassed(self) -> Iterator[None]:
        self.is_bypassed = True
        try:
            yield
        finally:
            self.is_bypassed = False

    def wait(self) -> None:
        """Wait until every call so far is compiled, or has failed to compile."""
        for builder in self._builders.values():
            builder.wait()

    def request(self, request: CompileRequest, optional: bool) -> _ShapeState:
        def note_failure(future: Future[CompiledBlock]) -> None:
            if error := future.exception():
                self.give_up(error)

        requested = self._builders[optional].request(request)
        requested.add_done_callback(note_failure)
        return _ShapeState(requested)

    def give_up(self, error: BaseException) -> None:
        if self.error != (reason := one_line(error)):
            self.error = reason
            log.warning("a block will run uncompiled: %s", reason)


class _Block:
    """Takes the place of a block's `forward`."""

    def __init__(self, unit: Unit, compiler: Compiler) -> None:
        self.unit, module = unit, unit.module
        self.skeleton: Skeleton | None = None
        self.states: dict[Hashable, _ShapeState] = {}
        self._compiler = compiler
        self._eager = module.forward
        self._places = [_place_of(module, name) for name in named_weights(module)]
        self._dtype = next(iter(named_weights(module).values())).dtype
        self._linears = linears_of(module)
        self._processors = [(m, m.processor) for m in module.modules() if hasattr(m, "processor")]
        self._layers = [(own, dict(own)) for own in map(children_of, module.modules()) if own]
        self._calls: Counter[Hashable] = Counter()
        # Some models read a block's signature.
        vars(module)["forward"] = functools.wraps(self._eager)(CompiledForward(self._forward))

    def weights(self) -> list[torch.Tensor]:
        """They are looked up for each call, which is what brings offloaded ones to the device."""
        return [table[name] for table, name in self._places]

    def _forward(self, *args: Any, **kwargs: Any) -> Any:
        if not self.skeleton or self._compiler.is_bypassed or self._has_changed():
            return self._eager(*args, **kwargs)
        leaves, tree = pytree.tree_flatten((args, kwargs))
        given = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        extras, matrices = self._extras(given)
        if self.unit.optional and (extras.adapted or not self._is_hot(given)):
            return self._eager(*args, **kwargs)
        projections = self._compiler.linears.projections
        more = [*(projections.of(self._linears[path]) for path in extras.projected), *matrices]
        try:
            shape = tuple(map(outline, (*leaves, *more)))
        except CannotCompile as error:
            self._compiler.give_up(error)
            return self._eager(*args, **kwargs)
        if not (state := self.states.get((tree, shape, extras))):
            request = CompileRequest(self.skeleton, tree, shape, extras)
            state = self._compiler.request(request, self.unit.optional)
            self.states[tree, shape, extras] = state
        if state.compiled and state.result:
            self._compiler.compiled_calls += 1
            outputs = iter(
                state.compiled([*self.weights(), *(t.contiguous() for t in given), *more])
            )
            parts, result_tree = state.result
            filled = [next(outputs) if part is torch.Tensor else part for part in parts]
            return pytree.tree_unflatten(filled, result_tree)
        if state.requested and state.requested.done() and not state.requested.exception():
            return self._try(state, state.requested.result(), args, kwargs, more)
        return self._eager(*args, **kwargs)

    def _has_changed(self) -> bool:
        """A compiled block knows nothing of a LoRA's wrappers, of PAG's processors, or of casts."""
        first = self._places[0][0][self._places[0][1]]
        return (
            any(layer.processor is not processor for layer, processor in self._processors)
            or any(now != before for now, before in self._layers)
            or first.dtype != self._dtype
            or torch.is_autocast_enabled(first.device.type)
        )

    def _is_hot(self, given: list[torch.Tensor]) -> bool:
        self._calls[size := tuple(tensor.shape[1:] for tensor in given)] += 1
        return self._calls[size] >= HOT_CALLS

    def _extras(self, given: list[torch.Tensor]) -> tuple[Extras, list[torch.Tensor]]:
        """Say what the linear layers need in this pass, and give the LoRAs' matrices.

        If one layer has a LoRA, all get matrices. So one compiled block serves every LoRA.
        """
        slots, projections = self._compiler.linears.slots, self._compiler.linears.projections
        extras, layers = Extras(), self._linears
        if (
            prompt := next((i for i, t in enumerate(given) if projections.has(t)), None)
        ) is not None:
            paths = tuple(path for path, layer in layers.items() if layer in projections.layers)
            extras = Extras(prompt, paths) if paths else extras
        if not (slots.worn and slots.adapts(layers.values())):
            return extras, []
        wanted = () if self.unit.optional else layers.values()
        return replace(extras, adapted=tuple(layers)), [
            m for w in wanted for m in slots.matrices(w)
        ]

    def _try(
        self, state: _ShapeState, compiled: CompiledBlock, args: Any, kwargs: Any, more: list[Any]
    ) -> Any:
        """Give the eager result, and keep the compiled block if it gives the same."""
        inputs = tensors((args, kwargs))
        before = [tensor.clone(memory_format=torch.contiguous_format) for tensor in inputs]
        expected = self._eager(*args, **kwargs)
        try:
            if not all(map(torch.equal, inputs, before)):
                raise CannotCompile("it writes into its inputs")
            # A whole network multiplies the last bit of its frequencies by timesteps of up to 1000.
            tolerance = 0.05 if rounds_coarsely(inputs) else 5e-4 if self.unit.whole else 1e-4
            if not agree(compiled([*self.weights(), *before, *more]), expected, tolerance):
                raise CannotCompile("its kernel gives another result")
        except Exception as error:
            raise_if_grave(error)
            # NaN from one sample says nothing about the compiled block.
            if all(tensor.isfinite().all() for tensor in tensors(expected)):
                state.requested = None
                self._compiler.give_up(error)
        else:
            parts, tree = pytree.tree_flatten(expected)
            state.result = [torch.Tensor if torch.is_tensor(p) else p for p in parts], tree
            state.compiled = compiled
        return expected


def _place_of(module: torch.nn.Module, path: str) -> tuple[dict[str, Any], str]:
    parent, _, name = path.rpartition(".")
    layer = module.get_submodule(parent)
    return parameters_of(layer) if name in parameters_of(layer) else buffers_of(layer), name
