"""A checkpoint's list of its components, in the standard form or the modular one."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stages.errors import CheckpointError

STANDARD, MODULAR = "model_index.json", "modular_model_index.json"

_Lists = Mapping[str, list[Any]]


@dataclass(frozen=True)
class IndexEntry:
    library: str
    class_name: str
    subfolder: str
    elsewhere: str | None = None
    """This is the folder or hub id that has the subfolder, if it is not beside the index."""
    revision: str | None = None
    variant: str | None = None


@dataclass(frozen=True)
class Index:
    pipeline: str
    module: str | None
    entries: Mapping[str, IndexEntry]
    modular: bool
    ignored_files: tuple[str, ...] = ()
    """These are the paths in the repository that diffusers does not download."""

    @classmethod
    def read(cls, folder: Path, on_hub: Iterable[str] = ()) -> "Index":
        """`on_hub` has the paths of the files that may not be downloaded yet."""
        modular = _is_modular(folder)
        file = folder / (MODULAR if modular else STANDARD)
        try:
            index = json.loads(file.read_bytes())
            named = index["_class_name"]
            module, pipeline = (None, named) if isinstance(named, str) else named
            lists = {k: v for k, v in index.items() if isinstance(v, list) and k[:1] != "_"}
            remote = {path.rpartition("/")[0] for path in on_hub}
            entries = (
                _modular_entries(lists, folder, remote) if modular else _standard_entries(lists)
            )
            ignored = tuple(index.get("_ignore_files", ()))
        except (ValueError, TypeError, KeyError) as error:
            raise CheckpointError(f"{file} is damaged: {error!r}") from None
        return cls(pipeline, module, entries, modular, ignored)


def has_index(folder: Path) -> bool:
    return (folder / STANDARD).is_file() or (folder / MODULAR).is_file()


def has_standard_pipeline(folder: Path) -> bool:
    try:
        return "Modular" not in json.loads((folder / STANDARD).read_bytes())["_class_name"]
    except (OSError, ValueError, TypeError, KeyError):
        return False


def _is_modular(folder: Path) -> bool:
    """If a checkpoint has both forms, the standard one wins, because people know that pipeline."""
    return (folder / MODULAR).is_file() and not has_standard_pipeline(folder)


def _standard_entries(lists: _Lists) -> dict[str, IndexEntry]:
    return {name: IndexEntry(v[0], v[1], name) for name, v in lists.items() if _is_class(v)}


def _modular_entries(lists: _Lists, folder: Path, remote: set[str]) -> dict[str, IndexEntry]:
    specs = {k: v[2] for k, v in lists.items() if len(v) == 3 and isinstance(v[2], dict)}
    sources = {k: s.get("pretrained_model_name_or_path") or s.get("repo") for k, s in specs.items()}
    entries = {}
    for key, spec in specs.items():
        # The hint can be a base class or an Auto class. The pair before it is what was saved.
        named = lists[key][:2] if _is_class(lists[key][:2]) else spec.get("type_hint") or []
        if not (sources[key] and _is_class(named)):
            continue
        # An index names the place that it was saved to, which is out of date once it is copied.
        subfolder = spec.get("subfolder") or ""
        beside = subfolder or key
        exists = beside in remote or (folder / beside).is_dir()
        here = exists and sources.get(beside, sources[key]) == sources[key]
        place = (beside, None, None) if here else (subfolder, sources[key], spec.get("revision"))
        entries[key] = IndexEntry(named[0], named[1], *place, spec.get("variant"))
    return entries


def _is_class(value: list[Any]) -> bool:
    return len(value) == 2 and all(isinstance(part, str) for part in value)
