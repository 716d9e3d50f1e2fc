"""Telling whether two checkpoints have the same component, by what is in it."""

import hashlib
import json
import secrets
import threading
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from stages.checkpoint.checkpoint import Checkpoint, stage_of
from stages.checkpoint.components import Component
from stages.checkpoint.file_cache import identity, remembered
from stages.checkpoint.weight_files import PICKLES, WEIGHTS
from stages.recipe import digest_of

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


@dataclass(frozen=True)
class _Seen:
    component: Component
    settings: str
    """This is a digest of everything in the component but its tensors."""
    identities: tuple[str, ...]
    key: str


class ComponentKeys:
    """Gives components that have the same content the same key. Any thread may ask.

    Tensors are read only when two components agree in everything else and lie in different files,
    so a server with one model reads none.
    """

    def __init__(self) -> None:
        self._seen: list[_Seen] = []
        self._lock = threading.Lock()

    def of(self, checkpoint: Checkpoint, stages: Collection[str]) -> dict[str, str]:
        """Give a key for each component but schedulers and guiders, which are never shared."""
        with self._lock:
            return {
                name: self._key(part)
                for name, part in checkpoint.components.items()
                if stage_of(name) in stages and "scheduler" not in name and "guider" not in name
            }

    def _key(self, component: Component) -> str:
        settings, identities = _settings_digest(component), _identities(component)
        alike = [seen for seen in self._seen if seen.settings == settings]
        if same := next((seen for seen in alike if seen.identities == identities), None):
            return same.key
        equal = (seen.key for seen in alike if _has_equal_tensors(seen, component))
        key = next(equal, None) or secrets.token_hex(16)
        self._seen.append(_Seen(component, settings, identities, key))
        return key


def _identities(component: Component) -> tuple[str, ...]:
    return tuple(map(identity, component.paths))


def _has_equal_tensors(seen: _Seen, component: Component) -> bool:
    # Files that have changed or gone no longer tell what the workers have loaded from them.
    with suppress(OSError):
        untouched = _identities(seen.component) == seen.identities
        return untouched and _tensors(seen.component) == _tensors(component)
    return False


def _settings_digest(component: Component) -> str:
    """Digest the settings, but not where it was saved, by which version or in how many shards."""
    parts: dict[str, object] = {"": (component.library, component.class_name, component.parameters)}
    for file in component.folder.glob("[!.]*"):
        if file.is_file() and file.suffix not in WEIGHTS and ".index." not in file.name:
            parts[file.name] = _settings(file)
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def _settings(file: Path) -> object:
    if not file.name.endswith("config.json"):
        return digest_of(file)
    return json.loads(
        file.read_bytes(),
        object_hook=lambda table: {k: v for k, v in table.items() if k not in _ABOUT_THE_SAVING},
    )


def _tensors(component: Component) -> dict[str, str]:
    files = (remembered(file, "tensors", _tensor_digests) for file in component.paths)
    return {name: digest for file in files for name, digest in file.items()}


def _tensor_digests(file: Path) -> dict[str, str]:
    """Digest each tensor's raw bytes, since safetensors cannot give bfloat16 without torch."""
    if file.suffix in PICKLES:
        return {file.name: digest_of(file)}
    content = np.memmap(file, mode="r")
    start = 8 + int.from_bytes(content[:8].tobytes(), "little")
    header = json.loads(content[8:start].tobytes())
    header.pop("__metadata__", None)

    def describe(name: str) -> str:
        first, last = header[name]["data_offsets"]
        values = hashlib.sha256(content[start + first : start + last].data).hexdigest()
        return f"{header[name]['dtype']} {header[name]['shape']} {values}"

    with ThreadPoolExecutor() as threads:
        return dict(zip(header, threads.map(describe, header), strict=True))
