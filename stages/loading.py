"""Loading a pipeline with the weights of some stages only."""

import importlib
import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import diffusers
import torch
from accelerate import init_empty_weights
from diffusers import ConfigMixin, ModelMixin, pipelines
from diffusers.pipelines.pipeline_loading_utils import (
    ALL_IMPORTABLE_CLASSES,
    get_class_obj_and_candidates,
)
from diffusers.utils.dynamic_modules_utils import get_class_from_dynamic_module
from safetensors import safe_open

from stages import packages
from stages.checkpoint import DECODER, DENOISER, ENCODER, Checkpoint, stage_of, weight_files
from stages.errors import CannotSplit, CheckpointError, one_line
from stages.layout import lay_out_for_processor
from stages.options import QUANTIZATIONS, Options
from stages.shelf import Shelf


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    # With its index, as tensors report it.
    return torch.empty(0, device=name).device


def automatic_dtype(device: torch.device) -> str:
    if device.type != "cuda":
        return "float32"
    return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"


@packages.explained()
def load_pipeline(
    checkpoint: Checkpoint,
    stages: Collection[str],
    device: torch.device,
    options: Options,
    shelf: Shelf,
    digests: Mapping[str, str],
) -> Any:
    """The stock pipeline, in which other stages' components are there but weigh nothing."""

    def module(name: str) -> Any:
        dtype = getattr(torch, options.dtype_of(name, automatic_dtype(device)))
        if name not in digests:
            return build(name, dtype)
        return shelf.module((name, digests[name], dtype), lambda: build(name, dtype))

    def build(name: str, dtype: torch.dtype) -> Any:
        if stage_of(name) in stages:
            return _load(checkpoint, name, dtype, device, options)
        codes = stage_of(name) == DECODER and hasattr(_class_of(checkpoint, name), "encode")
        if codes and ENCODER in stages:
            return encoding_half(name, _load(checkpoint, name, dtype, device, options))
        return _hollow(checkpoint, name, dtype, device)

    modules = {
        name: module(name) for name, part in checkpoint.components.items() if part.parameters
    }
    if checkpoint.modular:
        return _modular_pipeline(checkpoint, modules)
    # Through its own class: `DiffusionPipeline` would load an optional component anew.
    pipeline = _pipeline_class(checkpoint).from_pretrained(
        checkpoint.folder,
        use_safetensors=True,
        trust_remote_code=checkpoint.trust_remote_code,
        **modules,
    )
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def import_classes(checkpoint: Checkpoint) -> None:
    """Diffusers and transformers import each model's code only when it is first named."""
    if not checkpoint.trust_remote_code:
        for name in checkpoint.components:
            _class_of(checkpoint, name)
        getattr(diffusers, checkpoint.pipeline)


def _modular_pipeline(checkpoint: Checkpoint, modules: dict[str, Any]) -> Any:
    """Not with `load_components`, which follows stale paths and carries on after a failure."""
    pipeline = diffusers.ModularPipeline.from_pretrained(
        str(checkpoint.folder), trust_remote_code=checkpoint.trust_remote_code
    )
    others = {
        name: _class_of(checkpoint, name).from_pretrained(part.folder)
        for name, part in checkpoint.components.items()
        if name not in modules
    }
    pipeline.register_components(**modules, **others)
    return pipeline


def _load(
    checkpoint: Checkpoint, name: str, dtype: torch.dtype, device: torch.device, options: Options
) -> Any:
    component, denoises = checkpoint.components[name], stage_of(name) == DENOISER
    module = _class_of(checkpoint, name).from_pretrained(
        str(component.folder),
        variant=component.variant,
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


def _hollow(checkpoint: Checkpoint, name: str, dtype: torch.dtype, device: torch.device) -> Any:
    """The component on the meta device, where its class, config and dtype still answer."""
    component = checkpoint.components[name]
    cls, folder = _class_of(checkpoint, name), component.folder
    with init_empty_weights(include_buffers=False):
        if issubclass(cls, ModelMixin) and not issubclass(cls, ConfigMixin):
            module = cls(_members(folder))
        elif issubclass(cls, ModelMixin):
            module = cls.from_config(cls.load_config(folder))
        else:
            module = cls(cls.config_class.from_pretrained(folder))
    torch.nn.Module.to(module, dtype=dtype)
    if stage_of(name) == DENOISER:
        return hollow_out(name, torch.nn.Module.to(module, device="meta")).eval()
    # The others keep their few buffers: pipelines read a VAE's latent statistics, for one.
    buffers = dict(module.named_buffers())
    unread = buffers.keys() & module.state_dict().keys()
    for file in weight_files(folder, component.variant) if unread else ():
        with safe_open(file, "pt") as weights:
            for key in unread.intersection(weights.keys()):
                buffers[key].copy_(weights.get_tensor(key))
                unread.remove(key)
    for key, buffer in buffers.items():
        # One that is saved under another name must not pass for loaded.
        lost = key in unread and stage_of(name) == ENCODER
        layer, _, own = key.rpartition(".")
        module.get_submodule(layer)._buffers[own] = buffer.to("meta" if lost else device)
    return hollow_out(name, module).eval()


def _members(folder: Path) -> list[Any]:
    """A wrapper of several models has no config, and keeps them in `name`, `name_1` and so on."""
    members: list[Any] = []
    place = folder
    while place.is_dir():
        config = json.loads((place / "config.json").read_bytes())
        members.append(getattr(diffusers, config["_class_name"]).from_config(config))
        place = folder.with_name(f"{folder.name}_{len(members)}")
    return members


def encoding_half(name: str, autoencoder: Any) -> Any:
    """Every autoencoder in diffusers calls its other half `decoder`. One that does not is kept."""
    if isinstance(decoder := getattr(autoencoder, "decoder", None), torch.nn.Module):
        hollow_out(f"{name}.decoder", decoder)
    return autoencoder


def hollow_out(name: str, module: torch.nn.Module) -> Any:
    """Drop the weights, and make each layer say so: given none, some return unset memory."""

    def refuse(*_: Any) -> None:
        raise CannotSplit(f"it uses another stage's weights: those of {name}")

    for layer in module.modules():
        weights = dict(layer.named_parameters(recurse=False, remove_duplicate=False))
        for key, weight in weights.items():
            layer._parameters[key] = torch.nn.Parameter(weight.to("meta"), requires_grad=False)
        if weights:
            layer.register_forward_pre_hook(refuse)
    return module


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
    cls = get_class_obj_and_candidates(
        component.library,
        component.class_name,
        ALL_IMPORTABLE_CLASSES,
        pipelines,
        is_pipeline_module=hasattr(pipelines, component.library),
        component_name=name,
        cache_dir=str(checkpoint.folder),
        trust_remote_code=checkpoint.trust_remote_code,
    )[0]
    if not component.parameters or issubclass(cls, torch.nn.Module):
        return cls
    # A modular index may say `AutoModel`, which leaves the class to the component's own config.
    config = json.loads((component.folder / "config.json").read_bytes())
    named = config.get("_class_name") or config["architectures"][0]
    return getattr(importlib.import_module(component.library), named)
