"""Finding a checkpoint and reading what is in it, without loading a weight."""

import json
import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from stages.errors import CheckpointError, one_line
from stages.variants import choose_variant, variant_of

ENCODER, DENOISER, DECODER = STAGES = ("encoder", "denoiser", "decoder")

INDEX, MODULAR_INDEX = "model_index.json", "modular_model_index.json"

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_PICKLES = (".bin", ".ckpt", ".pt", ".pth")


def stage_of(component: str) -> str:
    """The stage that holds a component, by the names that diffusers gives them in every family."""
    if re.search(r"transformer|unet|controlnet", component):
        return DENOISER
    if re.search(r"vae|movq|vqgan|vocoder|safety_checker", component):
        return DECODER
    return ENCODER


@dataclass(frozen=True)
class Component:
    library: str
    class_name: str
    parameters: int
    """0 for a component without weights, such as a scheduler or a tokenizer."""
    variant: str | None
    folder: Path = field(compare=False)
    """Where its config and weights are. A modular pipeline's can be in another repository."""


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    pipeline: str
    pipeline_module: str | None
    """The checkpoint's own Python file that defines the pipeline, if diffusers does not."""
    components: Mapping[str, Component]
    trust_remote_code: bool
    hub_id: str | None = None
    modular: bool = False
    """Whether `pipeline` is a `ModularPipeline`, for want of a standard one."""

    @classmethod
    def find(
        cls,
        model: str | os.PathLike[str],
        revision: str | None = None,
        trust_remote_code: bool = False,
    ) -> "Checkpoint":
        """Open a folder, or download a hub id. A folder is used without touching the network."""
        name = os.fspath(model)
        folder, hub_id = Path(name).expanduser(), None
        if not folder.exists() and _HUB_ID.fullmatch(name):
            folder, hub_id = _download(name, revision, trust_remote_code), name
        if not _has_index(folder):
            problem = "is not a folder with a model_index.json" if folder.exists() else "not found"
            raise CheckpointError(
                f"model {name!r} {problem}; give a diffusers folder, or a hub id like owner/name"
            )
        folder = folder.resolve()
        modular = _is_modular(folder)
        file = folder / (MODULAR_INDEX if modular else INDEX)
        try:
            index = json.loads(file.read_bytes())
            named = index["_class_name"]
            module, pipeline = (None, named) if isinstance(named, str) else named
        except (ValueError, TypeError, KeyError) as error:
            raise CheckpointError(f"{file} is damaged: {error!r}") from None

        entries = {k: v for k, v in index.items() if not k.startswith("_") and isinstance(v, list)}
        found = {key: _component(folder, key, entry) for key, entry in entries.items()}
        components = {key: component for key, component in found.items() if component}
        own_code = module or any(
            (component.folder / f"{component.library}.py").exists()
            for component in components.values()
        )
        if own_code and not trust_remote_code:
            raise CheckpointError(
                f"model {name!r} comes with code of its own; pass --trust-remote-code to run it"
            )
        return cls(folder, pipeline, module, components, trust_remote_code, hub_id, modular)

    def on_this_machine(self) -> "Checkpoint":
        """The same model, on a machine that may be another than the one that found it."""
        if _has_index(self.folder):
            found = Checkpoint.find(self.folder, None, self.trust_remote_code)
        elif self.hub_id:
            # The hub's cache names a folder after its commit.
            found = Checkpoint.find(self.hub_id, self.folder.name, self.trust_remote_code)
        else:
            raise CheckpointError(
                f"this machine has no model at {self.folder}; copy it there, or serve a hub id"
            )
        if (found.pipeline, found.components) != (self.pipeline, self.components):
            raise CheckpointError(f"this machine has another model at {found.folder}")
        return found

    def weighted(self, stage: str) -> list[str]:
        """The components with weights that belong to a stage."""
        components = self.components.items()
        return [name for name, part in components if part.parameters and stage_of(name) == stage]

    def why_not_split(self) -> str | None:
        """A reason that shows in the list of components alone. Others show only in a trial."""
        if not self.weighted(DENOISER):
            return "it has no transformer or unet"
        if "scheduler" not in self.components:
            return "it has no scheduler"
        return None


def _has_index(folder: Path) -> bool:
    return (folder / INDEX).is_file() or (folder / MODULAR_INDEX).is_file()


def _is_modular(folder: Path) -> bool:
    if not (folder / MODULAR_INDEX).is_file():
        return False
    try:
        return "Modular" in json.loads((folder / INDEX).read_bytes())["_class_name"]
    except (OSError, ValueError, TypeError, KeyError):
        return True


def _component(root: Path, key: str, entry: list[Any]) -> Component | None:
    """An entry is a library and a class. In a modular index, where to load it from comes third."""
    named, folder, asked = entry, root / key, None
    if len(entry) == 3 and isinstance(spec := entry[2], dict):
        source = spec.get("pretrained_model_name_or_path") or spec.get("repo")
        if not source:
            return None
        named, asked = spec.get("type_hint") or entry[:2], spec.get("variant")
        # A saved index holds the path that it was saved to, which a copy has left behind.
        subfolder = spec.get("subfolder") or ""
        folder = root / (subfolder or key)
        if not folder.is_dir():
            folder = Path(source, subfolder)
    if len(named) != 2 or not all(isinstance(part, str) for part in named):
        return None
    parameters = _count_parameters(folder, asked)
    variant = choose_variant(folder.iterdir(), asked)
    return Component(named[0], named[1], parameters, variant, folder)


def weight_files(folder: Path, variant: str | None = None) -> list[Path]:
    """The files that are loaded: `variant` if there, else the plain ones, else fp16 or the only."""
    files = sorted(folder.glob("*.safetensors"))
    chosen = choose_variant(files, variant)
    return [file for file in files if variant_of(file) == chosen]


def _count_parameters(folder: Path, variant: str | None) -> int:
    if not folder.is_dir():
        raise CheckpointError(f"{folder} is missing, though model_index.json lists it")
    files = weight_files(folder, variant)
    if not files and (folder / "config.json").exists():
        pickled = any(file.suffix in _PICKLES for file in folder.iterdir())
        advice = "; its pickled weights could run code, so convert them" if pickled else ""
        raise CheckpointError(f"{folder} has no safetensors weights{advice}")
    total = 0
    for file in files:
        try:
            with safe_open(file, "numpy") as weights:
                names = weights.keys()
                total += sum(math.prod(weights.get_slice(name).get_shape()) for name in names)
        except (SafetensorError, OSError) as error:
            raise CheckpointError(f"{file} is damaged or incomplete: {error}") from None
    return total


def _download(name: str, revision: str | None, trust_remote_code: bool) -> Path:
    from diffusers import DiffusionPipeline

    try:
        return Path(
            DiffusionPipeline.download(
                name, revision=revision, use_safetensors=True, trust_remote_code=trust_remote_code
            )
        )
    except Exception as error:
        raise CheckpointError(
            f"model {name!r} is not a folder here, and the hub did not give it (a gated model "
            f"needs HF_TOKEN): {one_line(error.__cause__ or error)}"
        ) from error
