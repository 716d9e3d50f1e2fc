"""Finding a checkpoint and reading what is in it, without loading a weight."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from stages import hub
from stages.errors import CheckpointError
from stages.index import Entry, Index, has_index
from stages.single_file import SingleFile, is_single_file
from stages.weight_files import checked_weights, count_parameters, variant_of
from stages.weight_files import weight_files as weight_files

ENCODER, DENOISER, DECODER = STAGES = ("encoder", "denoiser", "decoder")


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
    single_file: SingleFile | None = None
    """What `folder` was converted from."""

    @classmethod
    def find(
        cls,
        model: str | os.PathLike[str],
        revision: str | None = None,
        trust_remote_code: bool = False,
        base: str | os.PathLike[str] | None = None,
    ) -> "Checkpoint":
        """Open a folder, download a hub id, or convert a single file with the help of `base`.

        A folder that has all its components is used without touching the network.
        """
        name = os.fspath(model)
        folder, snapshot, file = Path(name).expanduser(), None, None
        if is_single_file(name):
            file, folder = SingleFile.convert(name, revision, os.fspath(base) if base else None)
        elif base:
            raise CheckpointError(f"--base-model is for a .safetensors file, and {name!r} is none")
        elif not folder.exists() and hub.is_hub_id(name):
            snapshot = hub.Snapshot.of(name, revision)
            folder = snapshot.folder
        if not has_index(folder):
            problem = "has no model_index.json" if folder.exists() or snapshot else "not found"
            advice = "; give a diffusers folder, a .safetensors file, or a hub id like owner/name"
            advice = (snapshot.suggest_files() if snapshot else "") or advice
            raise CheckpointError(f"model {name!r} {problem}{advice}")

        folder = folder.resolve()
        index = Index.read(folder)
        places = {key: _place(entry, snapshot, folder) for key, entry in index.entries.items()}
        if not trust_remote_code and _has_code(folder, index, places):
            raise CheckpointError(
                f"model {name!r} comes with code of its own; pass --trust-remote-code to run it"
            )
        components = {key: _component(entry, *places[key]) for key, entry in index.entries.items()}
        hub_id = snapshot.repo if snapshot else None
        pipeline, module, modular = index.pipeline, index.module, index.modular
        return cls(folder, pipeline, module, components, trust_remote_code, hub_id, modular, file)

    def on_this_machine(self) -> "Checkpoint":
        """The same model, on a machine that may be another than the one that found it."""
        trusted = self.trust_remote_code
        try:
            found = Checkpoint.find(self.folder, None, trusted)
        except CheckpointError:
            if self.hub_id:
                found = Checkpoint.find(self.hub_id, self.folder.name, trusted)
            elif (file := self.single_file) and is_single_file(file.name):
                found = Checkpoint.find(file.name, file.revision, trusted, file.base)
            elif has_index(self.folder):
                raise
            else:
                raise CheckpointError(
                    f"this machine has no model at {file.name if file else self.folder}; copy it "
                    "there, or serve a hub id"
                ) from None
        # A converted folder is named after the file's content.
        other_file = self.single_file and found.folder.name != self.folder.name
        if other_file or (found.pipeline, found.components) != (self.pipeline, self.components):
            where = found.single_file.name if found.single_file else found.folder
            raise CheckpointError(f"this machine has another model at {where}")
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


_Place = tuple[Path, hub.Snapshot | None]
"""A component's folder, and where to download it from."""


def _place(entry: Entry, snapshot: hub.Snapshot | None, folder: Path) -> _Place:
    if entry.elsewhere:
        snapshot, folder = None, Path(entry.elsewhere)
        if not folder.exists() and hub.is_hub_id(entry.elsewhere):
            snapshot = hub.Snapshot.of(entry.elsewhere, entry.revision)
            folder = snapshot.folder
    return folder.absolute() / entry.subfolder, snapshot


def _has_code(folder: Path, index: Index, places: Mapping[str, _Place]) -> bool:
    files = [places[key][0] / f"{entry.library}.py" for key, entry in index.entries.items()]
    if index.modular:
        files.append(folder / "modular_config.json")
    return bool(index.module) or any(file.exists() for file in files)


def _component(entry: Entry, folder: Path, snapshot: hub.Snapshot | None) -> Component:
    if snapshot:
        snapshot.add({entry.subfolder: entry.variant})
    if not folder.is_dir():
        raise CheckpointError(f"{folder} is missing, though the model's index lists it")
    files = checked_weights(folder, entry.variant)
    variant = variant_of(files[0]) if files else None
    return Component(entry.library, entry.class_name, count_parameters(files), variant, folder)
