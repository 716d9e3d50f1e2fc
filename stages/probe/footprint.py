"""How much memory each stage works in, found from the configs before any weight is loaded."""

import contextlib
from collections.abc import Hashable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from stages.checkpoint import DECODER, DENOISER, ENCODER, STAGES, Checkpoint, stage_of
from stages.errors import one_line
from stages.model.controlnets import ControlNets, bytes_of_net
from stages.model.interceptors import CallKind, InterceptedCall, Interceptors, call_handler
from stages.model.loading import assemble, choose_dtypes, empty_module
from stages.model.modular import ModularInterceptors
from stages.options import Options
from stages.probe.dry_run import CPU, DryRun
from stages.probe.examples import default_request
from stages.probe.results import DefaultSize, Footprint
from stages.probe.tasks import tasks_in
from stages.runtime.private import pytree
from stages.runtime.tensors import tensors


class _Done(BaseException):
    """Ends the pipeline's call, whose tail would want real pixels."""


def find_footprint(checkpoint: Checkpoint, options: Options, size: DefaultSize) -> Footprint:
    """Estimate it for one sample of the default size. `options.best_dtype` stands for the GPU."""
    dtypes = choose_dtypes(checkpoint, options, CPU)
    nets = ControlNets(options, dtypes["controlnet"], CPU, None).by_name.values()
    sizes = [*map(bytes_of_net, nets), 0]
    added = min(sum(sizes), max(options.controlnet_cache_bytes, *sizes))
    known = Footprint(dtypes, added, {}, None, _image_prompt_bytes(options))
    try:
        return replace(known, activations=_activations(checkpoint, dtypes, size))
    except Exception as error:
        return replace(known, why_unknown=f"{type(error).__name__}: {one_line(error)}")


def _image_prompt_bytes(options: Options) -> dict[str, int]:
    """Go by the sizes of the files. An image encoder that is still on the hub is not counted."""
    folders = {Path(source.image_encoder) for source in options.ip_adapters if source.image_encoder}
    files = {
        DENOISER: [Path(source.path) for source in options.ip_adapters],
        ENCODER: [file for folder in folders for file in folder.glob("*.safetensors")],
    }
    return {stage: sum(file.stat().st_size for file in own) for stage, own in files.items()}


def _activations(
    checkpoint: Checkpoint, dtypes: Mapping[str, str], size: DefaultSize
) -> dict[str, int]:
    torch_dtypes = {name: getattr(torch, dtype) for name, dtype in dtypes.items()}
    pipeline = assemble(checkpoint, lambda name: empty_module(checkpoint, name, torch_dtypes[name]))
    interceptors = (ModularInterceptors if checkpoint.modular else Interceptors)(pipeline, CPU)
    errors = []
    # The first task that runs is the pipeline's own.
    for task in tasks_in(interceptors.parameters):
        try:
            return _peaks(interceptors, default_request(interceptors, task, size, steps=2))
        except Exception as error:
            errors.append(error)
    raise errors[0]


@torch.no_grad()
def _peaks(interceptors: Interceptors, arguments: Mapping[str, Any]) -> dict[str, int]:
    peaks, dry = dict.fromkeys(STAGES, 0), DryRun()
    answers: dict[Hashable, Any] = {}
    stage = STAGES[0]

    def enter(later: str) -> None:
        nonlocal stage
        peaks[stage], dry.peak, stage = max(peaks[stage], dry.peak), dry.live, later

    def answer(call: InterceptedCall) -> Any:
        if call.kind is CallKind.DENOISE:
            enter(DENOISER)
            shapes = (tensor.shape for tensor in tensors(call.inputs))
            if (key := (type(call.owner), *shapes)) not in answers:
                answers[key] = call.proceed()
            return pytree.tree_map_only(torch.Tensor, torch.empty_like, answers[key])
        if call.kind is CallKind.DECODE and stage == DENOISER:
            enter(DECODER)
            call.proceed()
            raise _Done
        return call.proceed()

    token = call_handler.set(answer)
    try:
        with dry, contextlib.suppress(_Done):
            interceptors.call(interceptors.copy_for_sample()[0], arguments, torch.Generator())
    except TypeError:
        # Without a VAE, it is the denoiser's result that cannot become an array.
        if stage != DENOISER or any(stage_of(name) == DECODER for name in interceptors.modules):
            raise
    finally:
        call_handler.reset(token)
    enter(stage)
    return peaks
