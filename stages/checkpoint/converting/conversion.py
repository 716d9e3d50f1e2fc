"""Writing a single file as a diffusers folder: that of a whole model, or of one component.

As a process it takes the arguments of `convert`, as one JSON list.
"""

import functools
import importlib
import json
import pickle
import re
import sys
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from diffusers import ModelMixin, pipelines
from diffusers.loaders import single_file, single_file_utils
from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES

from stages.checkpoint import hub
from stages.checkpoint.checkpoint import DENOISER, stage_of
from stages.checkpoint.components import FileChoice, Place, find_components
from stages.checkpoint.converting import quantized_files
from stages.checkpoint.converting.filling import filled, unfilled
from stages.checkpoint.index import STANDARD, Index, IndexEntry
from stages.checkpoint.single_file import GGUF, LENDER, check_names
from stages.checkpoint.weight_files import PICKLES
from stages.errors import CheckpointError, one_line
from stages.runtime import packages

Tensors = Mapping[str, torch.Tensor]


_DENOISER_PREFIX = "model.diffusion_model."


def convert(file: Path, folder: Path, task: list[str]) -> None:
    """`task` is `model` and the base, or `component` and its name, library, class and folder."""
    architecture = None
    if file.suffix.lower() == GGUF:
        tensors, architecture = quantized_files.read_gguf(file)
    else:
        tensors = (_unpickle if file.suffix in PICKLES else quantized_files.read_safetensors)(file)
    check_names(file, tensors)
    if task[0] == "model":
        return _convert_model(file, _as_diffusers_expects(tensors), folder, task[1])
    name, library, class_name, configs = task[1:]
    try:
        with packages.explained():
            cls = getattr(importlib.import_module(library), class_name)
            if architecture and library == "transformers":
                empty = unfilled(cls, Path(configs))
                tensors = quantized_files.from_llama_cpp(tensors, architecture, empty)
            _save(_component(tensors, name, cls, Path(configs)), folder)
    except (CheckpointError, OSError):
        raise
    except Exception as error:
        problem = f"the file lacks {error}" if isinstance(error, KeyError) else one_line(error)
        raise CheckpointError(
            f"{file} is made for another architecture than this model's {class_name}: {problem}"
        ) from error


def _convert_model(file: Path, tensors: Tensors, folder: Path, base: str) -> None:
    """Save the components that the file has, one at a time, and link to the base for the rest."""
    if not base:
        base = single_file_utils.fetch_diffusers_config(tensors)["pretrained_model_name_or_path"]
    snapshot = None if Path(base).is_absolute() else _snapshot(base)
    source = snapshot.folder if snapshot else Path(base)
    advice = "name the one that it is based on with --base-model"
    unfit = f"{file} does not fit the model {base}; {advice}"
    if not (source / STANDARD).is_file():
        raise CheckpointError(unfit)

    index, entries = json.loads((source / STANDARD).read_bytes()), Index.read(source).entries
    _refuse_twins(file, entries)
    folder.mkdir()
    borrowed = []
    for name, entry in entries.items():
        if name in single_file.SINGLE_FILE_OPTIONAL_COMPONENTS:
            index[name] = [None, None]
            continue
        try:
            with packages.explained():
                module = _extract(tensors, name, entry, source)
        except CheckpointError:
            raise
        except Exception as error:
            raise CheckpointError(f"{unfit} ({name}: {one_line(error)})") from error
        if module is not None:
            _save(module, folder / name)
            del module
        elif stage_of(name) == DENOISER:
            raise CheckpointError(f"{unfit} (it has no {name})")
        else:
            borrowed.append(name)

    if snapshot:
        parts = {name: (entries[name], Place(source, name, snapshot)) for name in borrowed}
        # Their weights are downloaded when they are needed, since `--component` may replace them.
        find_components(parts, FileChoice(allow_pickle=True, configs_only=True))
        (folder / LENDER).write_text(json.dumps([snapshot.repo, snapshot.folder.name]))
    for part in (*(source / name for name in borrowed), *source.glob("*.py")):
        (folder / part.name).symlink_to(part)
    (folder / STANDARD).write_text(json.dumps(index, indent=2))


def _refuse_twins(file: Path, entries: Mapping[str, IndexEntry]) -> None:
    """Each denoiser of one class would be filled with the same tensors."""
    classes = {name: e.class_name for name, e in entries.items() if stage_of(name) == DENOISER}
    if len(set(classes.values())) < len(classes):
        flags = " ".join(f"--component {name}=FILE" for name in classes)
        raise CheckpointError(
            f"{file} has one denoiser, and its model has several; serve the base model with {flags}"
        )


def _component(tensors: Tensors, name: str, cls: Any, configs: Path) -> Any:
    """The file has the component under its library's names, or under those of its first authors."""
    if stage_of(name) == DENOISER:
        tensors = _as_diffusers_expects(tensors, alone=True)
    dtype = _exact_dtype(tensors)
    if not issubclass(cls, ModelMixin):
        in_a_model = single_file_utils.is_clip_model_in_single_file(cls, tensors)
        if in_a_model or ("T5" in cls.__name__ and single_file_utils.is_t5_in_single_file(tensors)):
            entry = IndexEntry("transformers", cls.__name__, "")
            return _extract(tensors, configs.name, entry, configs.parent)
    elif not dict(unfilled(cls, configs).named_parameters()).keys() <= tensors.keys():
        known = (SINGLE_FILE_LOADABLE_CLASSES.get(base.__name__) for base in cls.__mro__)
        if converter := next(filter(None, known), None):
            config = cls.load_config(configs)
            tensors = converter["checkpoint_mapping_fn"](checkpoint=dict(tensors), config=config)
    return filled(cls, configs, tensors, dtype)


def _as_diffusers_expects(tensors: Tensors, alone: bool = False) -> Tensors:
    """Files differ in whether a denoiser's names have a prefix. Only a UNet's converter needs it.

    With `alone`, other components' tensors are left out.
    """
    if any(name.startswith("input_blocks.") for name in tensors):
        return {_DENOISER_PREFIX + name: tensor for name, tensor in tensors.items()}
    own = {name: tensor for name, tensor in tensors.items() if name.startswith(_DENOISER_PREFIX)}
    if not own or (len(own) < len(tensors) and not alone):
        return tensors
    if any(name.startswith(f"{_DENOISER_PREFIX}input_blocks.") for name in own):
        return own
    return {name.removeprefix(_DENOISER_PREFIX): tensor for name, tensor in own.items()}


def _save(module: Any, folder: Path) -> None:
    if quantized_files.is_quantized(dict(module.named_parameters())):
        quantized_files.save_quantized(module, folder)
    else:
        module.save_pretrained(folder)


def _unpickle(file: Path) -> dict[str, torch.Tensor]:
    try:
        saved = torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        found = re.search(r"GLOBAL (\S+)", str(error))
        raise CheckpointError(
            f"{file} holds more than tensors{f', such as {found[1]}' if found else ''}, or is "
            "damaged, so torch's weights_only refuses it; use a .safetensors file"
        ) from None
    # Training checkpoints keep the weights beside the optimizer's state.
    while "state_dict" in saved:
        saved = saved["state_dict"]
    return {name: value for name, value in saved.items() if isinstance(value, torch.Tensor)}


def _snapshot(base: str) -> hub.Snapshot:
    try:
        snapshot = hub.Snapshot.of(base)
        snapshot.fetch_matching("*/config.json")
        snapshot.fetch_matching("*.py")
        return snapshot
    except CheckpointError as error:
        raise CheckpointError(
            f"a single file needs a base model's configs, which --base-model can give: {error}"
        ) from error


def _extract(tensors: Tensors, name: str, entry: IndexEntry, configs: Path) -> Any:
    """Load the component as `from_single_file` does, or give None if the file does not have it."""
    if not (configs / name / "config.json").exists():
        return None
    # Diffusers casts a component to one dtype. The widest would double a denoiser's memory.
    if stage_of(name) == DENOISER and not quantized_files.is_quantized(tensors):
        own = {k: t for k, t in tensors.items() if k.startswith(single_file_utils.LDM_UNET_KEY)}
        [(dtype, _)] = _sizes_by_dtype(own or tensors).most_common(1)
    else:
        dtype = _exact_dtype(tensors)
    try:
        module = single_file.load_single_file_sub_model(
            entry.library,
            entry.class_name,
            name,
            dict(tensors),
            pipelines,
            hasattr(pipelines, entry.library),
            str(configs),
            torch_dtype=dtype,
        )
    except single_file_utils.SingleFileComponentError:
        return None
    except NotImplementedError as error:
        # Diffusers raises this when it tries to move a weight that it never filled in.
        raise ValueError("the file lacks some of its weights") from error
    if hasattr(module, "tie_weights"):
        module.tie_weights()
    if lacking := [key for key, weight in module.named_parameters() if weight.is_meta]:
        raise ValueError(f"the file lacks {lacking[0]}")
    if quantized_files.is_quantized(dict(module.named_parameters())):
        return module
    for narrower in (
        other for other in _sizes_by_dtype(tensors) if other.itemsize < dtype.itemsize
    ):
        if all(weight.to(narrower).to(dtype).equal(weight) for weight in module.parameters()):
            return torch.nn.Module.to(module, narrower)
    return module


def _exact_dtype(tensors: Tensors) -> torch.dtype:
    return functools.reduce(torch.promote_types, _sizes_by_dtype(tensors))


def _sizes_by_dtype(tensors: Tensors) -> Counter[torch.dtype]:
    """Quantized weights count as float32, and other 8-bit floats as float16, which holds them."""
    sizes: Counter[torch.dtype] = Counter()
    for tensor in tensors.values():
        if tensor.is_floating_point():
            sizes[torch.float16 if tensor.itemsize == 1 else tensor.dtype] += tensor.numel()
    return sizes


if __name__ == "__main__":
    file, folder, task = json.loads(sys.argv[1])
    try:
        convert(Path(file), Path(folder), task)
    except CheckpointError as error:
        print(error)
        sys.exit(1)
    except Exception as error:
        print(f"cannot convert {file} into {folder}: {one_line(error)}")
        sys.exit(1)
