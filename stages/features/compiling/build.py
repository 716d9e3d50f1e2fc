"""The process that compiles. It reads a pickled cache and its requests, and needs no weights."""

import functools
import hashlib
import math
import pickle
import sys
from typing import Any

import torch
from torch.export import Dim, ExportedProgram

from stages.errors import one_line
from stages.features.compiling.cache import CompiledCache
from stages.features.compiling.convolutions import build_library, conv2d
from stages.features.compiling.requests import CompileRequest, Extras
from stages.features.lora_slots import low_rank_update
from stages.runtime.private import inductor, one_dnn_linear
from stages.runtime.process import collect_seldom, die_with_parent
from stages.runtime.tensors import named_weights, tensors

_ON_A_PROCESSOR = {
    # The number of a worker's threads changes with the load.
    "cpp.dynamic_threads": True,
    # The pattern matcher would fuse the two halves of `_linear` again.
    "pattern_matcher": False,
}


def main() -> None:
    """Build each compile request, and print the reason for each one that fails."""
    die_with_parent()
    collect_seldom()
    cache, requests = pickle.load(sys.stdin.buffer)
    failed = set()
    for request in requests:
        if request.kind not in failed and not cache.find(request):
            try:
                build(cache, request)
            except Exception as error:
                failed.add(request.kind)
                print(f"{type(error).__name__}: {one_line(error)}", flush=True)


@torch.no_grad()
def build(cache: CompiledCache, request: CompileRequest) -> None:
    program = _export(request)
    on_processor = request.outlines[0].device.type == "cpu"
    if on_processor and request.outlines[0].dtype == torch.float32:
        aten = torch.ops.aten
        _let_one_dnn_take_any_weights()
        ours = {aten.linear.default: _linear, aten.gelu.default: _gelu, aten.conv2d.default: conv2d}
        program = program.run_decompositions(ours)
        if program.graph.find_nodes(op="call_function", target=torch.ops.triptych.winograd.default):
            build_library(cache.convolutions)
    inputs = [node.meta["val"] for node in program.graph.find_nodes(op="placeholder")]
    calls_own = inputs[-len(request.outlines) :]

    def guards() -> str:
        shapes = calls_own[0].fake_mode.shape_env
        return shapes.produce_guards_expression(calls_own, ignore_static=False) or "True"

    # Blocks that differ only in what they never read, like their own index, share their code.
    layouts = [(value.shape, value.stride(), value.dtype) for value in inputs]
    graph = f"{program.graph_module.code} {layouts} {guards()} {program.constants and request.kind}"
    name = hashlib.sha256(graph.encode()).hexdigest()[:32]
    # Code for the same graph may exist that is right only for other lengths.
    while cache.files(name)[0].exists() and not cache.suits(name, request):
        name = hashlib.sha256(name.encode()).hexdigest()[:32]
    code, guards_file = cache.files(name)
    if not code.exists():
        partial = code.with_suffix(".part.pt2")
        configs = dict(_ON_A_PROCESSOR) if on_processor else {}
        compile_to_file = inductor().aoti_compile_and_package
        compile_to_file(program, package_path=str(partial), inductor_configs=configs)
        # The guards are read only now, since generating the code can add assumptions about lengths.
        guards_file.write_text(guards())
        partial.replace(code)
    cache.enter(request, name)


def _export(request: CompileRequest) -> ExportedProgram:
    block = request.skeleton.build()
    weights = named_weights(block)

    class Flat(torch.nn.Module):
        def forward(self, own: list[Any], given: list[Any]) -> list[torch.Tensor]:
            state = dict(zip(weights, own, strict=True))
            _hand_in(block, request.extras, given)
            return tensors(torch.func.functional_call(block, state, *request.inputs(given)))

    given = [torch.zeros(o.shape, dtype=o.dtype, device=o.device) for o in request.outlines]
    # A whole model does arithmetic on its sizes that would take long to compile as symbols.
    free = 1 if request.skeleton.whole else None
    lengths = [{d: Dim.AUTO for d, n in enumerate(t.shape[:free]) if n > 1} for t in given]
    examples, shapes = ([*weights.values()], given), ([None] * len(weights), lengths)
    return torch.export.export(Flat(), examples, dynamic_shapes=shapes)


def _hand_in(block: torch.nn.Module, extras: Extras, given: list[torch.Tensor]) -> None:
    """Have the block's linear layers use the last of the `given` tensors, as `extras` says."""
    rest = iter(given[len(given) - len(extras.projected) - 2 * len(extras.adapted) :])
    projections = {path: next(rest) for path in extras.projected}
    matrices = {path: (next(rest), next(rest)) for path in extras.adapted}
    prompt = None if extras.prompt is None else given[extras.prompt]

    def forward(path: str, input: torch.Tensor, *more: Any) -> torch.Tensor:
        layer = block.get_submodule(path)
        is_known = input is prompt and path in projections and not more
        output = projections[path].clone() if is_known else type(layer).forward(layer, input, *more)
        if path not in matrices:
            return output
        return output + low_rank_update(input, matrices[path]).to(output.dtype)

    for path in {*projections, *matrices}:
        vars(block.get_submodule(path))["forward"] = functools.partial(forward, path)


def _linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> Any:
    """Add the bias separately, so that it is fused into the next loop.

    The matrix library would first fill its output with the bias.
    """
    product = x @ weight.t()
    return product if bias is None else product + bias


def _let_one_dnn_take_any_weights() -> None:
    """Inductor's own lowering is for weights that are constants, and these are inputs."""
    if torch.backends.mkldnn.is_available():
        box, linear = inductor().ir.TensorBox, inductor().mkldnn_ir.LinearUnary
        inductor().lowering.lowerings[one_dnn_linear()] = lambda *a: box.create(linear.create(*a))


def _gelu(x: torch.Tensor, approximate: str = "none") -> Any:
    """This uses (1 + tanh u) / 2 = sigmoid 2u, because the sigmoid is far quicker to compute."""
    if approximate != "tanh":
        return NotImplemented
    return x * torch.sigmoid(2 * math.sqrt(2 / math.pi) * x * (1 + 0.044715 * x * x))


if __name__ == "__main__":
    main()
