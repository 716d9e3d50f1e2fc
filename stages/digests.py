"""Telling whether two checkpoints have the same component, by what is in it."""

import hashlib
import json
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from stages.checkpoint import Checkpoint, Component, stage_of
from stages.weight_files import WEIGHTS, weight_files

_ABOUT_THE_SAVING = {
    "_diffusers_version",
    "_name_or_path",
    "is_local",
    "local_files_only",
    "name_or_path",
    "special_tokens_map_file",
    "tokenizer_file",
    "transformers_version",
}


def digests(checkpoint: Checkpoint, stages: Collection[str]) -> dict[str, str]:
    """By component. Schedulers and guiders are left out: every model keeps its own."""
    return {
        name: _digest(part)
        for name, part in checkpoint.components.items()
        if stage_of(name) in stages and not any(word in name for word in ("scheduler", "guider"))
    }


def _digest(component: Component) -> str:
    """Where it was saved, by which version and in how many shards makes no difference."""
    parts: dict[str, object] = {"": (component.library, component.class_name)}
    for file in component.folder.glob("[!.]*"):
        if file.is_file() and file.suffix not in WEIGHTS and ".index." not in file.name:
            parts[file.name] = _settings(file)
    for file in weight_files(component.folder, component.variant):
        parts |= _tensors(file)
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def _settings(file: Path) -> object:
    if not file.name.endswith("config.json"):
        return hashlib.sha256(file.read_bytes()).hexdigest()
    return json.loads(
        file.read_bytes(),
        object_hook=lambda table: {k: v for k, v in table.items() if k not in _ABOUT_THE_SAVING},
    )


def _tensors(file: Path) -> dict[str, object]:
    """Read as bytes, since safetensors cannot give bfloat16 without torch."""
    content = np.memmap(file, mode="r")
    start = 8 + int.from_bytes(content[:8].tobytes(), "little")
    header = json.loads(content[8:start].tobytes())
    header.pop("__metadata__", None)

    def describe(name: str) -> object:
        first, last = header[name]["data_offsets"]
        values = hashlib.sha256(content[start + first : start + last].data).hexdigest()
        return header[name]["dtype"], header[name]["shape"], values

    with ThreadPoolExecutor() as threads:
        return dict(zip(header, threads.map(describe, header), strict=True))
