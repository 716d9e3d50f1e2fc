"""Finding a checkpoint and reading what is in it, without loading a weight."""

import functools
import os
import re
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from stages.checkpoint import hub
from stages.checkpoint.components import Component, FileChoice, Parts, Place, find_components
from stages.checkpoint.index import MODULAR, Index, IndexEntry, has_index, has_standard_pipeline
from stages.checkpoint.replacing import Replacement, Source, find_replacement
from stages.checkpoint.single_file import SingleFile, is_single_file, lender_of
from stages.checkpoint.weight_files import PICKLES
from stages.errors import CheckpointError

ENCODER, DENOISER, DECODER = STAGES = ("encoder", "denoiser", "decoder")

_USUAL_FILES = FileChoice()
_LOADED_COMPONENTS = """
import sys, diffusers
from stages.runtime.private import components_taken
print(*components_taken(getattr(diffusers, sys.argv[1])))
"""


def stage_of(component: str) -> str:
    """Name the stage that holds a component, by the names that diffusers uses in every family."""
    if re.search(r"transformer|unet|controlnet", component):
        return DENOISER
    if re.search(r"vae|movq|vqgan|vocoder|safety_checker", component):
        return DECODER
    return ENCODER


@dataclass(frozen=True)
class Checkpoint:
    """Describes a model's files on this machine: its pipeline class and its components.

    It holds no weights and never changes, so any thread may use it, and it can be sent to workers.
    """

    folder: Path
    pipeline: str
    pipeline_module: str | None
    """This names the checkpoint's own Python file that defines the pipeline, if it has one."""
    components: Mapping[str, Component]
    trust_remote_code: bool
    hub_id: str | None = None
    modular: bool = False
    """This says whether `pipeline` is a `ModularPipeline`. A standard one is preferred."""
    single_file: SingleFile | None = None
    """This is the file that `folder` was converted from, if any."""
    replaced: Mapping[str, Source] = field(default_factory=dict)
    """These components come from elsewhere, in place of the model's own."""

    @classmethod
    def find(
        cls,
        model: str | os.PathLike[str],
        revision: str | None = None,
        trust_remote_code: bool = False,
        base: str | os.PathLike[str] | None = None,
        files: FileChoice = _USUAL_FILES,
        replaced: Mapping[str, Source] | None = None,
    ) -> "Checkpoint":
        """Open a folder, download a hub id, or convert a single file with the help of `base`.

        A folder that has all its components is used without touching the network.
        """
        name = os.fspath(model)
        folder, snapshot, file = Path(name).expanduser(), None, None
        if is_single_file(name):
            base = os.fspath(base) if base else None
            file, folder = SingleFile.convert(name, revision, base, files.allow_pickle)
        elif base:
            raise CheckpointError(f"--base-model is for a .safetensors file, and {name!r} is none")
        elif not folder.exists() and hub.is_hub_id(name):
            snapshot = hub.Snapshot.of(name, revision)
            if not has_standard_pipeline(folder := snapshot.folder):
                snapshot.fetch([MODULAR, "modular_config.json"])
        if not has_index(folder):
            problem = "has no model_index.json" if folder.exists() or snapshot else "not found"
            advice = "; give a diffusers folder, a .safetensors file, or a hub id like owner/name"
            advice = (snapshot.suggest_files() if snapshot else "") or advice
            raise CheckpointError(f"model {name!r} {problem}{advice}")

        index = Index.read(folder := folder.resolve(), snapshot.files if snapshot else ())
        if snapshot:
            snapshot = replace(snapshot, files=snapshot.files.difference(index.ignored_files))
        root = Place(folder, "", snapshot)
        parts = {key: (entry, _place(entry, root)) for key, entry in index.entries.items()}
        others = _replacements(replaced or {}, parts, files.allow_pickle)
        parts |= {key: (other.entry, other.place) for key, other in others.items()}
        if file and (lender := lender_of(folder, parts.keys() - others.keys())):
            linked = (key for key, (_, place) in parts.items() if place.folder.is_symlink())
            parts |= {key: (parts[key][0], Place(lender.folder, key, lender)) for key in linked}
        if _has_code(root, index, parts):
            if not trust_remote_code:
                raise CheckpointError(
                    f"model {name!r} comes with code of its own; pass --trust-remote-code to run it"
                )
            if snapshot:
                snapshot.fetch(name for name in root.names() if name.endswith(".py"))
        unloaded = _never_loaded(index, parts, folder)
        loaded = find_components({k: v for k, v in parts.items() if k not in unloaded}, files)
        components = {key: loaded.get(key) or unloaded[key] for key in parts}
        hub_id = snapshot.repo if snapshot else None
        pipeline, module, modular = index.pipeline, index.module, index.modular
        origin = hub_id, modular, file, {key: other.source for key, other in others.items()}
        return cls(folder, pipeline, module, components, trust_remote_code, *origin)

    def on_this_machine(self) -> "Checkpoint":
        """Find the same model here, which may not be the machine that first found it."""
        trusted, file = self.trust_remote_code, self.single_file
        chosen = {name: part.weights for name, part in self.components.items()}
        pickled = any(weights and weights.pickled for weights in chosen.values())
        pickled |= any(source.name.endswith(PICKLES) for source in self.replaced.values())
        files = FileChoice(allow_pickle=pickled or bool(file and file.allow_pickle), exactly=chosen)
        find = functools.partial(Checkpoint.find, files=files, replaced=self.replaced)
        try:
            found = find(self.folder, None, trusted)
            if self.hub_id and found.components != self.components:
                raise CheckpointError("the cache has other files of the same commit")
        except CheckpointError:
            if self.hub_id:
                found = find(self.hub_id, self.folder.name, trusted)
            elif file and is_single_file(file.name):
                found = find(file.name, file.revision, trusted, file.base)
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

    def usual_dtype(self, best: str) -> str:
        """Choose the dtype that a careful user would, on a device whose best dtype is `best`.

        UNets were trained for float16, which is more exact than bfloat16, while transformers
        overflow in float16. A UNet that works on pixels stays in float32 unless it is published in
        half precision.
        """
        unets = (self.components[name] for name in self.weighted(DENOISER) if "unet" in name)
        stored = {unet.contents.stored_dtype for unet in unets}
        if best == "float32" or not stored or "bfloat16" in stored:
            return best
        return "float16" if self.weighted(DECODER) or "float16" in stored else "float32"

    def weighted(self, stage: str) -> list[str]:
        """Name the components with weights that belong to a stage."""
        components = self.components.items()
        return [name for name, part in components if part.parameters and stage_of(name) == stage]

    def why_not_split(self) -> str | None:
        """Give a reason that the list of components shows. Only a probe finds other reasons."""
        if not self.weighted(DENOISER):
            return "it has no transformer or unet"
        if "scheduler" not in self.components:
            return "it has no scheduler"
        return None


def _place(entry: IndexEntry, root: Place) -> Place:
    """Diffusers looks beside the index for a component that has no folder."""
    if elsewhere := entry.elsewhere:
        if not Path(elsewhere).exists() and hub.is_hub_id(elsewhere):
            snapshot = hub.Snapshot.of(elsewhere, entry.revision, first="config.json")
            return Place(snapshot.folder, entry.subfolder, snapshot)
        return Place(Path(elsewhere).absolute(), entry.subfolder)
    own = replace(root, subfolder=entry.subfolder)
    return root if not own.names() and root.holds(entry) else own


def _replacements(
    sources: Mapping[str, Source], parts: Parts, allow_pickle: bool
) -> dict[str, Replacement]:
    found, alone = {}, len(set(map(stage_of, sources))) == 1
    for name, source in sources.items():
        try:
            if name not in parts:
                raise CheckpointError(f"the model has only {', '.join(sorted(parts))}")
            found[name] = find_replacement(name, source, *parts[name], allow_pickle, alone)
        except CheckpointError as error:
            raise CheckpointError(f"--component {name}: {error}") from error
    return found


def _never_loaded(index: Index, parts: Parts, folder: Path) -> dict[str, Component]:
    """Find the listed components that have no files, and that the pipeline does not load.

    Only the pipeline's class can tell. Another process asks it, so that this one imports no torch.
    """
    absent = {name: entry for name, (entry, place) in parts.items() if not place.names()}
    if not absent or index.modular or index.module:
        return {}
    command = [sys.executable, "-c", _LOADED_COMPONENTS, index.pipeline]
    answer = subprocess.run(command, capture_output=True, text=True, check=False)
    return {
        name: Component(entry.library, entry.class_name, folder)
        for name, entry in absent.items()
        if not answer.returncode and name not in answer.stdout.split()
    }


def _has_code(root: Place, index: Index, parts: Parts) -> bool:
    own = any(f"{entry.library}.py" in place.names() for entry, place in parts.values())
    return own or bool(index.module) or (index.modular and "modular_config.json" in root.names())
