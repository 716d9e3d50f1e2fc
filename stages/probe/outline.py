"""The sizes of weights that are not downloaded yet, from their components' configs."""

import json
from dataclasses import replace

import torch

from stages.checkpoint import Checkpoint
from stages.checkpoint.components import Component
from stages.checkpoint.contents import Contents
from stages.model.loading import empty_module


def with_sizes(checkpoint: Checkpoint) -> Checkpoint:
    """Complete a checkpoint that was found with `configs_only`."""
    absent = {
        n: part for n, part in checkpoint.components.items() if part.weights and not part.files
    }
    sized = {n: replace(part, contents=_contents(checkpoint, n)) for n, part in absent.items()}
    return replace(checkpoint, components={**checkpoint.components, **sized})


def _contents(checkpoint: Checkpoint, name: str) -> Contents:
    part, module = checkpoint.components[name], empty_module(checkpoint, name, torch.float32)
    if hasattr(module, "tie_weights"):
        module.tie_weights()
    header = {key: ("F32", weight.shape) for key, weight in module.named_parameters()}
    contents = Contents.of(header, part.library)
    if not part.quantizer:
        return contents
    size = round(contents.linear * _bytes_per_weight(part))
    return replace(contents, plain=contents.plain - contents.linear, linear=0, quantized_bytes=size)


def _bytes_per_weight(part: Component) -> float:
    """Four bits come with a float32 scale for every 64 weights, at most."""
    config = json.loads((part.folder / "config.json").read_bytes())["quantization_config"]
    four_bits = config.get("load_in_4bit") or "int4" in str(config.get("quant_type")).lower()
    return 0.5 + 4 / 64 if four_bits else 1
