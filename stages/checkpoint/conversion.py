"""Writing a single-file checkpoint as a diffusers folder.

As a process it takes `FILE FOLDER BASE [--allow-pickle]`.
"""

import functools
import json
import pickle
import re
import sys
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from diffusers import pipelines
from diffusers.loaders import single_file, single_file_utils
from safetensors.torch import load_file

from stages.checkpoint import hub
from stages.checkpoint.checkpoint import DENOISER, stage_of
from stages.checkpoint.components import FileChoice, Place, find_components
from stages.checkpoint.index import STANDARD, Index, IndexEntry
from stages.checkpoint.single_file import check_names
from stages.checkpoint.weight_files import PICKLES
from stages.errors import CheckpointError, one_line
from stages.runtime import packages

Tensors = Mapping[str, torch.Tensor]


def convert(file: Path, folder: Path, base: str | None, allow_pickle: bool = False) -> None:
    """Save the components that the file has, one at a time, and link to the base for the rest."""
    tensors = _unpickle(file) if file.suffix in PICKLES else load_file(file)
    if not base:
        base = single_file_utils.fetch_diffusers_config(tensors)["pretrained_model_name_or_path"]
    snapshot = None if Path(base).is_absolute() else _snapshot(base)
    source = snapshot.folder if snapshot else Path(base)
    advice = "name the one that it is based on with --base-model"
    unfit = f"{file} does not fit the model {base}; {advice}"
    if not (source / STANDARD).is_file():
        raise CheckpointError(unfit)

    index, entries = json.loads((source / STANDARD).read_bytes()), Index.read(source).entries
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
            module.save_pretrained(folder / name)
            del module
        elif stage_of(name) == DENOISER:
            raise CheckpointError(f"{unfit} (it has no {name})")
        else:
            borrowed.append(name)

    if snapshot:
        parts = {name: (entries[name], Place(source, name, snapshot)) for name in borrowed}
        find_components(parts, FileChoice(allow_pickle=allow_pickle))
    for part in (*(source / name for name in borrowed), *source.glob("*.py")):
        (folder / part.name).symlink_to(part)
    (folder / STANDARD).write_text(json.dumps(index, indent=2))


def _unpickle(file: Path) -> Tensors:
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
    tensors = {name: value for name, value in saved.items() if isinstance(value, torch.Tensor)}
    check_names(file, tensors)
    return tensors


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
    stored = _sizes_by_dtype(tensors)
    # Diffusers casts a component to one dtype. The widest would double a denoiser's memory.
    if stage_of(name) == DENOISER:
        own = {k: t for k, t in tensors.items() if k.startswith(single_file_utils.LDM_UNET_KEY)}
        [(dtype, _)] = _sizes_by_dtype(own or tensors).most_common(1)
    else:
        dtype = functools.reduce(torch.promote_types, stored)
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
    for narrower in (other for other in stored if other.itemsize < dtype.itemsize):
        if all(weight.to(narrower).to(dtype).equal(weight) for weight in module.parameters()):
            return torch.nn.Module.to(module, narrower)
    return module


def _sizes_by_dtype(tensors: Tensors) -> Counter[torch.dtype]:
    """Eight-bit floats count as float16, which holds them exactly and can be computed with."""
    sizes: Counter[torch.dtype] = Counter()
    for tensor in tensors.values():
        if tensor.is_floating_point():
            sizes[torch.float16 if tensor.itemsize == 1 else tensor.dtype] += tensor.numel()
    return sizes


if __name__ == "__main__":
    file, folder, base, *flags = sys.argv[1:]
    try:
        convert(Path(file), Path(folder), base or None, "--allow-pickle" in flags)
    except CheckpointError as error:
        print(error)
        sys.exit(1)
    except Exception as error:
        print(f"cannot convert {file} into {folder}: {one_line(error)}")
        sys.exit(1)
