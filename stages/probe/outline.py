"""The sizes of weights that are not downloaded yet, from their components' configs."""

import json
from dataclasses import replace

import torch

from stages.checkpoint import Checkpoint
from stages.checkpoint.components import Component
from stages.checkpoint.contents import Contents
from stages.checkpoint.weight_files import QUANTIZED
from stages.errors import CheckpointError
from stages.model.loading import empty_module

_QUANTIZED_BELOW = 1.9
"""These are bytes for each weight. A file in half precision may lack a few tied weights."""


def with_sizes(checkpoint: Checkpoint) -> Checkpoint:
    """Complete a checkpoint that was found with `configs_only`."""
    absent = {
        n: part for n, part in checkpoint.components.items() if part.weights and not part.files
    }
    sized = {n: replace(part, contents=_contents(checkpoint, n)) for n, part in absent.items()}
    return replace(checkpoint, components={**checkpoint.components, **sized})


def with_file_size(checkpoint: Checkpoint, name: str, size: int) -> Checkpoint:
    """Have a component stand for a single file of this size, which is to replace it.

    A quantized file stays as large as it is, and any other is cast.
    """
    if not (part := checkpoint.components.get(name)) or not part.parameters:
        known = ", ".join(sorted(n for n, each in checkpoint.components.items() if each.parameters))
        raise CheckpointError(f"--component {name}: the model has only {known} with weights")
    contents, quantizer = _unquantized(checkpoint, name), None
    if size < _QUANTIZED_BELOW * contents.parameters:
        contents, quantizer = replace(contents, plain=0, linear=0, quantized_bytes=size), QUANTIZED
    part = replace(part, contents=contents, quantizer=quantizer)
    return replace(checkpoint, components={**checkpoint.components, name: part})


def _unquantized(checkpoint: Checkpoint, name: str) -> Contents:
    module = empty_module(checkpoint, name, torch.float32)
    if hasattr(module, "tie_weights"):
        module.tie_weights()
    header = {key: ("F32", weight.shape) for key, weight in module.named_parameters()}
    return Contents.of(header, checkpoint.components[name].library)


def _contents(checkpoint: Checkpoint, name: str) -> Contents:
    part, contents = checkpoint.components[name], _unquantized(checkpoint, name)
    if not part.quantizer:
        return contents
    size = round(contents.linear * _bytes_per_weight(part))
    return replace(contents, plain=contents.plain - contents.linear, linear=0, quantized_bytes=size)


def _bytes_per_weight(part: Component) -> float:
    """Four bits come with a float32 scale for every 64 weights, at most."""
    config = json.loads((part.folder / "config.json").read_bytes())["quantization_config"]
    four_bits = config.get("load_in_4bit") or "int4" in str(config.get("quant_type")).lower()
    return 0.5 + 4 / 64 if four_bits else 1
