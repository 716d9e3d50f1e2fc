"""Loading a pipeline with the weights of some stages only."""

import importlib
from collections.abc import Collection
from typing import Any

import diffusers
import torch
from accelerate import init_empty_weights
from diffusers import ModelMixin, pipelines
from diffusers.pipelines.pipeline_loading_utils import (
    ALL_IMPORTABLE_CLASSES,
    get_class_obj_and_candidates,
)
from diffusers.utils.dynamic_modules_utils import get_class_from_dynamic_module
from safetensors import safe_open

from stages.checkpoint import DECODER, DENOISER, STAGES, Checkpoint, stage_of, weight_files
from stages.errors import CheckpointError, one_line
from stages.layout import lay_out_for_processor
from stages.options import QUANTIZATIONS, Options


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    # With its index, as tensors report it.
    return torch.empty(0, device=name).device


def automatic_dtype(device: torch.device) -> str:
    if device.type != "cuda":
        return "float32"
    return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"


def load_pipeline(
    checkpoint: Checkpoint, stages: Collection[str], device: torch.device, options: Options
) -> Any:
    """The stock pipeline, in which other stages' components are there but weigh nothing."""

    def dtype(name: str) -> torch.dtype:
        chosen: torch.dtype = getattr(torch, options.dtype_of(name, automatic_dtype(device)))
        return chosen

    modules = {
        name: _load(checkpoint, name, dtype(name), device, options)
        if stage in stages
        else _hollow(checkpoint, name, dtype(name))
        for stage in STAGES
        for name in checkpoint.weighted(stage)
    }
    # Through its own class: `DiffusionPipeline` would load an optional component anew.
    pipeline = _pipeline_class(checkpoint).from_pretrained(
        checkpoint.folder,
        use_safetensors=True,
        trust_remote_code=checkpoint.trust_remote_code,
        **modules,
    )
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def _load(
    checkpoint: Checkpoint, name: str, dtype: torch.dtype, device: torch.device, options: Options
) -> Any:
    denoises = stage_of(name) == DENOISER
    module = _class_of(checkpoint, name).from_pretrained(
        checkpoint.folder / name,
        dtype=dtype,
        device_map=None if device.type == "cpu" else {"": device},
        use_safetensors=True,
        **(_quantization(options.quantize) if denoises and options.quantize else {}),
    )
    if device.type == "cpu" and dtype == torch.float32:
        lay_out_for_processor(module)
    if denoises and options.attention_backend:
        _set_attention_backend(module, name, options.attention_backend)
    return module


def _quantization(name: str) -> dict[str, Any]:
    try:
        methods = importlib.import_module("torchao.quantization")
    except ImportError:
        raise CheckpointError("--quantize needs torchao; run `pip install torchao`") from None
    return {"quantization_config": diffusers.TorchAoConfig(getattr(methods, QUANTIZATIONS[name])())}


def _set_attention_backend(module: Any, name: str, backend: str) -> None:
    # Diffusers passes over processors that cannot take one, and says nothing.
    processors = (getattr(layer, "processor", None) for layer in module.modules())
    if not any(hasattr(processor, "_attention_backend") for processor in processors):
        raise CheckpointError(f"--attention-backend: diffusers has no choice for this {name}")
    try:
        module.set_attention_backend(backend)
    except (ValueError, RuntimeError) as error:
        raise CheckpointError(f"--attention-backend: {one_line(error)}") from None


def _hollow(checkpoint: Checkpoint, name: str, dtype: torch.dtype) -> Any:
    """The component on the meta device, where its class, config and dtype still answer."""
    cls, folder = _class_of(checkpoint, name), checkpoint.folder / name
    with init_empty_weights(include_buffers=False):
        if issubclass(cls, ModelMixin):
            module = cls.from_config(cls.load_config(folder))
        else:
            module = cls(cls.config_class.from_pretrained(folder))
    torch.nn.Module.to(module, dtype=dtype)
    if stage_of(name) != DECODER:
        return torch.nn.Module.to(module, device="meta").eval()
    # A VAE keeps its few buffers, because pipelines read its latent statistics outside `decode`.
    buffers = dict(module.named_buffers())
    for file in weight_files(folder):
        with safe_open(file, "pt") as weights:
            for key in buffers.keys() & set(weights.keys()):
                buffers[key].copy_(weights.get_tensor(key))
    return module.eval()


def _pipeline_class(checkpoint: Checkpoint) -> Any:
    if checkpoint.pipeline_module is None:
        return getattr(diffusers, checkpoint.pipeline)
    return get_class_from_dynamic_module(
        checkpoint.folder,
        module_file=f"{checkpoint.pipeline_module}.py",
        class_name=checkpoint.pipeline,
        trust_remote_code=checkpoint.trust_remote_code,
    )


def _class_of(checkpoint: Checkpoint, name: str) -> Any:
    component = checkpoint.components[name]
    return get_class_obj_and_candidates(
        component.library,
        component.class_name,
        ALL_IMPORTABLE_CLASSES,
        pipelines,
        is_pipeline_module=hasattr(pipelines, component.library),
        component_name=name,
        cache_dir=str(checkpoint.folder),
        trust_remote_code=checkpoint.trust_remote_code,
    )[0]
