"""Loading a pipeline with the weights of some stages only."""

import fcntl
import importlib
import json
import re
import shutil
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import diffusers
import torch
from accelerate import init_empty_weights
from diffusers import ConfigMixin, DiffusionPipeline, ModelMixin, pipelines
from diffusers.models.model_loading_utils import load_state_dict
from diffusers.pipelines import pipeline_loading_utils
from diffusers.utils import HF_MODULES_CACHE
from diffusers.utils.dynamic_modules_utils import get_class_from_dynamic_module

from stages.checkpoint import DECODER, DENOISER, ENCODER, Checkpoint, stage_of
from stages.checkpoint.converting.filling import unfilled
from stages.errors import CannotSplit, CheckpointError
from stages.model.component_cache import ComponentCache
from stages.model.placing import Placer
from stages.model.quantizers import load_component, require_quantizers
from stages.options import Options
from stages.runtime import packages
from stages.runtime.devices import best_dtype
from stages.runtime.private import buffers_of, components_taken, parameters_of

_MOST_LOOSE_VALUES = 2**16
_FLOAT32_VAE = re.compile(r'subfolder="vae",\s*(torch_)?dtype=torch\.float32')


@packages.explained()
def choose_dtypes(checkpoint: Checkpoint, options: Options, device: torch.device) -> dict[str, str]:
    """Choose a dtype for each component, and under `controlnet` one for added ControlNets.

    A VAE stays in float32 if diffusers' own example for the pipeline loads it that way. The example
    is the only sign that the VAE needs it, and that the pipeline converts the latents for it.
    """
    usual = checkpoint.usual_dtype(options.best_dtype or best_dtype(device))
    example = "" if checkpoint.modular else _pipeline_class(checkpoint).__call__.__doc__
    exceptions = {"vae": "float32"} if _FLOAT32_VAE.search(example or "") else {}
    names = (*checkpoint.components, "controlnet")
    return {name: options.dtype_of(name, exceptions.get(name, usual)) for name in names}


@packages.explained()
def load_pipeline(
    checkpoint: Checkpoint,
    stages: Collection[str],
    device: torch.device,
    options: Options,
    component_cache: ComponentCache,
    keys: Mapping[str, str],
    placer: Placer,
) -> Any:
    """Load the stock pipeline, with meta modules for the components of other stages."""
    require_quantizers(checkpoint, options)
    dtypes = choose_dtypes(checkpoint, options, device)

    def load(name: str, dtype: torch.dtype) -> Any:
        cls, quantize = class_of(checkpoint, name), options.quantization_of(name)
        with placer.loading(bool(quantize)) as place:
            return load_component(cls, checkpoint.components[name], dtype, place, quantize)

    def module(name: str) -> Any:
        dtype = getattr(torch, dtypes[name])
        if name not in keys or not placer.is_plain:
            return build(name, dtype)
        return component_cache.module((name, keys[name], dtype), lambda: build(name, dtype))

    def build(name: str, dtype: torch.dtype) -> Any:
        if stage_of(name) in stages:
            return load(name, dtype)
        codes = stage_of(name) == DECODER and hasattr(class_of(checkpoint, name), "encode")
        if codes and ENCODER in stages:
            return encoding_half(name, load(name, dtype))
        return _meta_module(checkpoint, name, dtype, device)

    return assemble(checkpoint, module)


def assemble(checkpoint: Checkpoint, module: Callable[[str], Any]) -> Any:
    """Build the stock pipeline, with `module(name)` for each component that has weights."""
    weighted = [name for name, part in checkpoint.components.items() if part.parameters]
    if checkpoint.modular:
        return _modular_pipeline(checkpoint, {name: module(name) for name in weighted})
    # The pipeline's own class loads it, as `DiffusionPipeline` would reload an optional component.
    cls = _pipeline_class(checkpoint)
    # The class may be a placeholder, whose `from_pretrained` names the package that is missing.
    taken = components_taken(cls) if issubclass(cls, DiffusionPipeline) else ()
    modules = {name: module(name) for name in weighted if name in taken}
    keywords = {"use_safetensors": True, "trust_remote_code": checkpoint.trust_remote_code}
    with _remote_code_lock(checkpoint):
        pipeline = cls.from_pretrained(checkpoint.folder, **keywords, **modules)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def import_classes(checkpoint: Checkpoint) -> None:
    """Import the model's classes now. The libraries import each one only when it is first named."""
    if not checkpoint.trust_remote_code:
        for name in checkpoint.components:
            class_of(checkpoint, name)
        getattr(diffusers, checkpoint.pipeline)


def _modular_pipeline(checkpoint: Checkpoint, modules: dict[str, Any]) -> Any:
    """This avoids `load_components`, which follows stale paths and continues after a failure."""
    folder, trusted = str(checkpoint.folder), checkpoint.trust_remote_code
    with _remote_code_lock(checkpoint):
        pipeline = diffusers.ModularPipeline.from_pretrained(folder, trust_remote_code=trusted)
    others = {
        name: class_of(checkpoint, name).from_pretrained(part.folder)
        for name, part in checkpoint.components.items()
        if name not in modules
    }
    pipeline.register_components(**modules, **others)
    return pipeline


def empty_module(checkpoint: Checkpoint, name: str, dtype: torch.dtype) -> Any:
    """Build the component from its config, with its parameters on the meta device."""
    cls, folder = class_of(checkpoint, name), checkpoint.components[name].folder
    if issubclass(cls, ModelMixin) and not issubclass(cls, ConfigMixin):
        with init_empty_weights(include_buffers=False):
            module = cls(_members(folder))
    else:
        module = unfilled(cls, folder)
    return torch.nn.Module.to(module, dtype=dtype).eval()


def _meta_module(
    checkpoint: Checkpoint, name: str, dtype: torch.dtype, device: torch.device
) -> Any:
    """Build the component without weights. A pipeline can still read its config and dtype."""
    module = empty_module(checkpoint, name, dtype)
    if stage_of(name) == DENOISER:
        return drop_weights(name, torch.nn.Module.to(module, device="meta"))
    # Other components keep their few buffers, since pipelines read a VAE's latent statistics. So do
    # the small weights that belong to no layer, such as the embedding of an empty prompt.
    for key, weight in list(module.named_parameters(recurse=False)):
        if weight.numel() <= _MOST_LOOSE_VALUES and weight.ndim:
            del parameters_of(module)[key]
            buffers_of(module)[key] = torch.empty(weight.shape, dtype=weight.dtype)
    buffers = dict(module.named_buffers())
    unread = buffers.keys() & module.state_dict().keys()
    for file in checkpoint.components[name].paths if unread else ():
        # The file is only mapped, so no more than these buffers is read.
        weights = load_state_dict(str(file))
        for key in unread & weights.keys():
            buffers[key].copy_(weights[key])
            unread.remove(key)
    for key, buffer in buffers.items():
        # An encoder's buffer that is saved under another name was not read, and must not look
        # loaded.
        lost = key in unread and stage_of(name) == ENCODER
        layer, _, own = key.rpartition(".")
        buffers_of(module.get_submodule(layer))[own] = buffer.to("meta" if lost else device)
    return drop_weights(name, module)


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
    """Drop the weights of the `decoder`. An autoencoder without that attribute is kept whole.

    Every autoencoder in diffusers uses that name.
    """
    if isinstance(decoder := getattr(autoencoder, "decoder", None), torch.nn.Module):
        drop_weights(f"{name}.decoder", decoder)
    return autoencoder


def drop_weights(name: str, module: torch.nn.Module) -> Any:
    """Drop the weights, and make each layer raise if called. Some would return unset memory."""

    def refuse(*_: Any) -> None:
        raise CannotSplit(f"it uses another stage's weights: those of {name}")

    for layer in module.modules():
        weights = dict(layer.named_parameters(recurse=False, remove_duplicate=False))
        for key, weight in weights.items():
            parameters_of(layer)[key] = torch.nn.Parameter(weight.to("meta"), requires_grad=False)
        if weights:
            layer.register_forward_pre_hook(refuse)
    return module


def _pipeline_class(checkpoint: Checkpoint) -> Any:
    if checkpoint.pipeline_module is None:
        if not hasattr(diffusers, checkpoint.pipeline):
            raise CheckpointError(
                f"diffusers {diffusers.__version__} has no {checkpoint.pipeline}; the model may "
                "need a newer one"
            )
        return getattr(diffusers, checkpoint.pipeline)
    with _remote_code_lock(checkpoint):
        return get_class_from_dynamic_module(
            checkpoint.folder,
            module_file=f"{checkpoint.pipeline_module}.py",
            class_name=checkpoint.pipeline,
            trust_remote_code=checkpoint.trust_remote_code,
        )


@contextmanager
def _remote_code_lock(checkpoint: Checkpoint) -> Iterator[None]:
    """Let only one process at a time import a model's own code.

    At every import, diffusers copies that code into a folder that all processes share. A worker
    could otherwise read half a file, or another model's file of the same name.
    """
    if not checkpoint.trust_remote_code:
        yield
        return
    Path(HF_MODULES_CACHE).mkdir(parents=True, exist_ok=True)
    with Path(HF_MODULES_CACHE, "triptych.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        # Python's bytecode cache confuses files of one size that were written in the same second.
        shutil.rmtree(Path(HF_MODULES_CACHE, "diffusers_modules/local/__pycache__"), True)
        yield


def class_of(checkpoint: Checkpoint, name: str) -> Any:
    component = checkpoint.components[name]
    with _remote_code_lock(checkpoint):
        cls = pipeline_loading_utils.get_class_obj_and_candidates(
            component.library,
            component.class_name,
            pipeline_loading_utils.ALL_IMPORTABLE_CLASSES,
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
