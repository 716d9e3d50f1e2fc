"""Running each repeated block as compiled code, once that code is seen to agree with it."""

import functools
import logging
from collections.abc import Hashable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from stages.errors import one_line
from stages.features.compiling.builder import Builder, CompiledBlock
from stages.features.compiling.cache import CompiledCache
from stages.features.compiling.requests import CannotCompile, CompileRequest, Skeleton, outline
from stages.runtime.faults import raise_if_grave
from stages.runtime.private import BLOCK_LISTS, children_of, pytree
from stages.runtime.tensors import agree, named_weights, rounds_coarsely, tensors

log = logging.getLogger(__name__)


@dataclass
class _ShapeState:
    """How the calls of one exact shape run, for all blocks with one skeleton."""

    requested: Future[CompiledBlock] | None
    compiled: CompiledBlock | None = None
    result: tuple[list[Any], pytree.TreeSpec] | None = None
    """This is the block's eager result, with `torch.Tensor` in place of each tensor."""


class Compiler:
    """Owns the wrappers around a model's repeated blocks, and the builder of their compiled code.

    It runs on the model's thread, except that the builder's thread calls `give_up`. Blocks run
    eagerly until `start`, so that no compiled block arrives in the middle of a probe.
    """

    def __init__(
        self, modules: Iterable[torch.nn.Module], device: torch.device, folder: Path | None
    ) -> None:
        self.error: str | None = None
        """This is the latest reason why some calls stay uncompiled."""
        self.compiled_calls = 0
        self._builder = Builder(CompiledCache.for_device(device, folder))
        self._states: dict[Skeleton, dict[Hashable, _ShapeState]] = {}
        self._blocks = [
            _Block(block, self, whole=block is module)
            for module in modules
            for block in _repeated_blocks(module) or [module]
        ]

    @property
    def busy(self) -> bool:
        return self._builder.busy

    def start(self) -> None:
        for block in self._blocks:
            try:
                block.skeleton = Skeleton.of(block.module, block.whole)
            except Exception as error:
                self.give_up(error)
            else:
                block.states = self._states.setdefault(block.skeleton, {})

    def wait(self) -> None:
        """Wait until every call so far is compiled, or has failed to compile."""
        self._builder.wait()

    def request(self, request: CompileRequest) -> _ShapeState:
        def note_failure(future: Future[CompiledBlock]) -> None:
            if error := future.exception():
                self.give_up(error)

        requested = self._builder.request(request)
        requested.add_done_callback(note_failure)
        return _ShapeState(requested)

    def give_up(self, error: BaseException) -> None:
        if self.error != (reason := one_line(error)):
            self.error = reason
            log.warning("a block will run uncompiled: %s", reason)


class _Block:
    """Takes the place of a block's `forward`."""

    def __init__(self, module: torch.nn.Module, compiler: Compiler, whole: bool) -> None:
        self.module = module
        self.whole = whole
        self.skeleton: Skeleton | None = None
        self.states: dict[Hashable, _ShapeState] = {}
        self._compiler = compiler
        self._eager = module.forward
        self._weights = [weight.detach() for weight in named_weights(module).values()]
        self._processors = [(m, m.processor) for m in module.modules() if hasattr(m, "processor")]
        self._layers = [(own, dict(own)) for own in map(children_of, module.modules()) if own]
        # Some models read a block's signature.
        vars(module)["forward"] = functools.wraps(self._eager)(functools.partial(self._forward))

    def _forward(self, *args: Any, **kwargs: Any) -> Any:
        # A compiled block knows nothing of a LoRA's layers, or of processors that a pipeline has
        # swapped, as PAG does.
        changed = any(layer.processor is not processor for layer, processor in self._processors)
        changed = changed or any(now != before for now, before in self._layers)
        if not self.skeleton or changed or torch.is_autocast_enabled(self._weights[0].device.type):
            return self._eager(*args, **kwargs)
        leaves, tree = pytree.tree_flatten((args, kwargs))
        try:
            shape = tuple(map(outline, leaves))
        except CannotCompile as error:
            self._compiler.give_up(error)
            return self._eager(*args, **kwargs)
        if not (state := self.states.get((tree, shape))):
            request = CompileRequest(self.skeleton, tree, shape)
            state = self.states[tree, shape] = self._compiler.request(request)
        if state.compiled and state.result:
            self._compiler.compiled_calls += 1
            given = [leaf.contiguous() for leaf in leaves if isinstance(leaf, torch.Tensor)]
            outputs = iter(state.compiled([*self._weights, *given]))
            parts, result_tree = state.result
            filled = [next(outputs) if part is torch.Tensor else part for part in parts]
            return pytree.tree_unflatten(filled, result_tree)
        if state.requested and state.requested.done() and not state.requested.exception():
            return self._try(state, state.requested.result(), args, kwargs)
        return self._eager(*args, **kwargs)

    def _try(self, state: _ShapeState, compiled: CompiledBlock, args: Any, kwargs: Any) -> Any:
        """Give the eager result, and keep the compiled block if it gives the same."""
        inputs = tensors((args, kwargs))
        before = [tensor.clone(memory_format=torch.contiguous_format) for tensor in inputs]
        expected = self._eager(*args, **kwargs)
        try:
            if not all(map(torch.equal, inputs, before)):
                raise CannotCompile("it writes into its inputs")
            tolerance = 0.05 if rounds_coarsely(inputs) else 1e-4
            if not agree(compiled([*self._weights, *before]), expected, tolerance):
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


def _repeated_blocks(module: Any) -> list[torch.nn.Module]:
    """Find the repeated blocks. If a model names none, its no-split modules are the same ones."""
    names = next(filter(None, (getattr(module, name, None) for name in BLOCK_LISTS)), ())
    named = {layer for layer in module.modules() if type(layer).__name__ in names}
    return [
        layer
        for layer in module.modules()
        if layer in named and len(named & set(layer.modules())) == 1 and named_weights(layer)
    ]
