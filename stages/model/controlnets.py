"""Loading the ControlNets that requests can name."""

from pathlib import Path
from typing import Any

import diffusers
import torch
from accelerate import init_empty_weights

from stages.checkpoint import hub
from stages.checkpoint.components import FileChoice, Place, find_components
from stages.checkpoint.index import IndexEntry
from stages.errors import CheckpointError, one_line


def load_controlnet(source: str, dtype: str, device: torch.device | None, pickle: bool) -> Any:
    """From a folder or a hub id. Without a device it has no weights, as on other stages."""
    torch_dtype = getattr(torch, dtype)
    try:
        place = Place(Path(source))
        if not place.folder.exists() and hub.is_hub_id(source):
            snapshot = hub.Snapshot.of(source, first="config.json")
            place = Place(snapshot.folder, "", snapshot)
        config = diffusers.ControlNetModel.load_config(place.folder)
        cls = getattr(diffusers, config["_class_name"])
        if device is None:
            with init_empty_weights():
                return torch.nn.Module.to(cls.from_config(config), dtype=torch_dtype).eval()
        parts = {"controlnet": (IndexEntry("diffusers", cls.__name__, ""), place)}
        [found] = find_components(parts, FileChoice(allow_pickle=pickle, dtype=dtype)).values()
        return cls.from_pretrained(found.folder, dtype=torch_dtype, **found.file_options).to(device)
    except (OSError, ValueError, KeyError, AttributeError) as error:
        raise CheckpointError(
            f"--controlnet {source}: give a diffusers folder or its hub id: {one_line(error)}"
        ) from None
