"""The pipeline as diffusers itself loads and runs it, to compare the stages with."""

import copy
from collections.abc import Mapping
from typing import Any

import diffusers
import numpy as np
import torch

from stages.checkpoint import Checkpoint
from stages.media.inputs import with_tensors
from stages.media.made import Made
from stages.model.loading import choose_dtypes, class_of
from stages.model.quantizers import load_component
from stages.options import Options
from stages.runtime.devices import choose_device


class Stock:
    def __init__(self, checkpoint: Checkpoint, options: Options) -> None:
        self._device = device = choose_device(options.device)
        names = choose_dtypes(checkpoint, options, device)
        dtypes = {name: getattr(torch, names[name]) for name in checkpoint.components}
        self._modular = checkpoint.modular
        self._pipeline = (_modular if self._modular else _standard)(checkpoint, dtypes)
        self._pipeline.set_progress_bar_config(disable=True)
        # A device that holds any one stage need not hold them all.
        if device.type != "cpu" and getattr(self._pipeline, "model_cpu_offload_seq", None):
            self._pipeline.enable_model_cpu_offload(device=device)
        else:
            self._pipeline.to(device)

    def generate(self, arguments: Mapping[str, Any], seed: int) -> np.ndarray:
        output = self._call(arguments, seed)
        return np.asarray(
            output.get("images", output.get("videos")) if self._modular else output[0]
        )

    def make(self, arguments: Mapping[str, Any], seed: int) -> Made:
        """Give all of the sample's outputs."""
        if self._modular:
            return Made(list(self.generate(arguments, seed)))
        return Made.of(self._call(arguments, seed))

    def _call(self, arguments: Mapping[str, Any], seed: int) -> Any:
        keywords = with_tensors(copy.deepcopy(arguments), self._pipeline, self._device)
        generator = torch.Generator("cpu").manual_seed(seed)
        torch.manual_seed(seed)
        return self._pipeline(**keywords, generator=generator, output_type="np")


def _standard(checkpoint: Checkpoint, dtypes: Mapping[str, torch.dtype]) -> Any:
    trust = {"trust_remote_code": checkpoint.trust_remote_code}
    unusual = _loaded_singly(checkpoint, dtypes)
    return diffusers.DiffusionPipeline.from_pretrained(
        checkpoint.folder, dtype=dict(dtypes), use_safetensors=True, **trust, **unusual
    )


def _modular(checkpoint: Checkpoint, dtypes: Mapping[str, torch.dtype]) -> Any:
    trust = {"trust_remote_code": checkpoint.trust_remote_code}
    pipeline = diffusers.ModularPipeline.from_pretrained(str(checkpoint.folder), **trust)
    parts = checkpoint.components
    pipeline.register_components(**_loaded_singly(checkpoint, dtypes))
    pipeline.load_components(
        pretrained_model_name_or_path={name: str(part.folder) for name, part in parts.items()},
        subfolder="",
        variant={name: part.variant for name, part in parts.items()},
        dtype=dict(dtypes),
    )
    return pipeline


def _loaded_singly(checkpoint: Checkpoint, dtypes: Mapping[str, torch.dtype]) -> dict[str, Any]:
    """A pipeline's loader takes one variant for all components, and only from its own folder."""
    modules = {}
    for name, part in checkpoint.components.items():
        unusual = part.variant or part.quantizer or name in checkpoint.replaced
        if part.weights and (unusual or part.weights.pickled):
            cls = class_of(checkpoint, name)
            modules[name] = load_component(cls, part, dtypes[name], torch.device("cpu"), None)
    return modules
