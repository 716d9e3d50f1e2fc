"""Finding the component that `--component` puts in place of a model's own."""

import json
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from stages.checkpoint import hub
from stages.checkpoint.components import Place
from stages.checkpoint.index import IndexEntry
from stages.checkpoint.single_file import converted_component, is_single_file
from stages.errors import CheckpointError

CONFIG = "config.json"
_WIDTHS = (
    *("latent_channels", "z_dim", "d_model", "hidden_size", "projection_dim"),
    *("cross_attention_dim", "joint_attention_dim", "pooled_projection_dim", "text_dim"),
)
"""These settings give the shapes of the tensors that one component hands to another."""


class Source(NamedTuple):
    name: str
    """This is a folder, a file, a hub id, or a hub id with a path after it."""
    revision: str | None = None


class Replacement(NamedTuple):
    entry: IndexEntry
    place: Place
    source: Source
    """It finds the same files again on another machine."""


def find_replacement(
    name: str, source: Source, entry: IndexEntry, own: Place, allow_pickle: bool, alone: bool
) -> Replacement:
    """`entry` and `own` are the model's own. If it is not replaced `alone`, widths may differ."""
    if (config := _config_in(own)) is None:
        raise CheckpointError("only a component with weights can be replaced")
    if is_single_file(source.name):
        found, folder = converted_component(*source, name, entry, own.folder, allow_pickle)
        return Replacement(replace(entry, variant=None), Place(folder), Source(*found))
    root = _root_of(source)
    for place in (root, replace(root, subfolder=str(PurePosixPath(root.subfolder, name)))):
        if (other := _config_in(place)) is not None:
            cls = _class_for(entry, config, other)
            _require_equal(config, other, _WIDTHS if alone else ())
            pinned = Source(source.name, root.snapshot.folder.name if root.snapshot else None)
            return Replacement(IndexEntry(entry.library, cls, ""), place, pinned)
    raise CheckpointError(f"{source.name} has no {CONFIG}, and no {name}/{CONFIG}")


def _root_of(source: Source) -> Place:
    if (folder := Path(source.name).expanduser()).is_dir():
        return Place(folder.resolve())
    parts = source.name.split("/")
    if not hub.is_hub_id(repo := "/".join(parts[:2])) or ".." in parts:
        raise CheckpointError(
            f"{source.name} not found; give a folder, a hub id, or a .safetensors or .gguf file"
        )
    snapshot = hub.Snapshot.of(repo, source.revision, first=CONFIG)
    return Place(snapshot.folder, "/".join(parts[2:]), snapshot)


def _config_in(place: Place) -> dict[str, Any] | None:
    if place.snapshot:
        place.snapshot.fetch([str(PurePosixPath(place.subfolder, CONFIG))])
    try:
        return dict(json.loads((place.folder / CONFIG).read_bytes()))
    except FileNotFoundError:
        return None
    except (OSError, ValueError, TypeError) as error:
        raise CheckpointError(f"{place.folder / CONFIG} is damaged: {error!r}") from None


def _class_for(entry: IndexEntry, own: dict[str, Any], other: dict[str, Any]) -> str:
    """An encoder can be a part of a published model, and a VAE can be of another class."""
    if entry.library == "transformers":
        wanted, found = own.get("model_type", ""), other.get("model_type")
        if found and wanted.startswith(found):
            return entry.class_name
    else:
        wanted, found = own.get("_class_name", entry.class_name), other.get("_class_name")
        if found == wanted:
            return entry.class_name
        if found and "Autoencoder" in wanted and "Autoencoder" in found:
            return str(found)
    found = found or other.get("model_type") or other.get("_class_name") or "of no known class"
    raise CheckpointError(f"it is made for another architecture: it is {found}, not {wanted}")


def _require_equal(own: dict[str, Any], other: dict[str, Any], keys: Collection[str]) -> None:
    for key in (key for key in keys if key in own and other.get(key, own[key]) != own[key]):
        raise CheckpointError(
            f"it is made for another architecture: its {key} is {other[key]}, not {own[key]}"
        )
