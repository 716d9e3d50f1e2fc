"""A single file of a model or of a component, as a diffusers folder in the user's cache.

It is converted once, so that each worker can then load its own stage and nothing else.
"""

import fcntl
import hashlib
import importlib.util
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from platformdirs import user_cache_path

from stages.checkpoint import hub
from stages.checkpoint.file_cache import remembered
from stages.checkpoint.index import STANDARD, IndexEntry
from stages.checkpoint.weight_files import PICKLES, refuse_pointer, tensors_in, weight_sets
from stages.errors import CheckpointError
from stages.recipe import digest_of

GGUF = ".gguf"
LENDER = "base_model.json"
"""In a converted folder, it has the repository and the commit that the links lead into."""


@dataclass(frozen=True)
class SingleFile:
    """A single-file checkpoint, described well enough to find it again from another machine."""

    name: str
    """This is an absolute path, or `owner/name/path` on the hub."""
    revision: str | None
    base: str | None
    """This folder or hub id gives configs and missing parts. With None, diffusers infers it."""
    allow_pickle: bool = field(default=False, compare=False)

    @classmethod
    def convert(
        cls, name: str, revision: str | None, base: str | None, allow_pickle: bool = False
    ) -> tuple["SingleFile", Path]:
        base = _find_base(base) if base else None
        file, name, revision = _find_file(name, revision, allow_pickle)
        folder = _converted(file, _base_digest(base), ["model", base or ""])
        return cls(name, revision, base, allow_pickle), folder


def converted_component(
    name: str,
    revision: str | None,
    component: str,
    entry: IndexEntry,
    config_folder: Path,
    allow_pickle: bool,
) -> tuple[tuple[str, str | None], Path]:
    """Give the file's full name and revision, and a folder in which it has this config."""
    file, name, revision = _find_file(name, revision, allow_pickle)
    config = entry.class_name.encode() + (config_folder / "config.json").read_bytes()
    task = ["component", component, entry.library, entry.class_name, str(config_folder)]
    return (name, revision), _converted(file, hashlib.sha256(config).hexdigest(), task)


def lender_of(folder: Path, needed: Collection[str]) -> hub.Snapshot | None:
    """Give the base model of a converted folder, if the hub must be asked for what it borrows."""
    if not (note := folder / LENDER).exists():
        return None
    if all(_has_its_weights(folder / name) for name in needed):
        return None
    return hub.Snapshot.of(*json.loads(note.read_bytes()))


def _has_its_weights(part: Path) -> bool:
    sets = weight_sets(os.listdir(part), "")
    whole = (all((part / name).exists() for name in found.files(part)) for found in sets)
    return any(whole) or not (part / "config.json").exists()


def _find_file(name: str, revision: str | None, allow_pickle: bool) -> tuple[Path, str, str | None]:
    """Give the file, and the name and revision by which another machine finds it."""
    file = Path(name).expanduser().absolute()
    on_hub = None if file.exists() else hub.parse_file(name)
    _check_format(Path(on_hub[1]) if on_hub else file, allow_pickle)
    if not on_hub:
        return file, str(file), None
    repo, path, in_address = on_hub
    snapshot = hub.Snapshot.of_file(repo, path, revision or in_address)
    return snapshot.folder / path, f"{repo}/{path}", snapshot.folder.name


def size_on_hub(name: str) -> int | None:
    """Give the bytes of a single file that would have to be downloaded, and otherwise None."""
    if Path(name).expanduser().exists() or not (on_hub := hub.parse_file(name)):
        return None
    repo, path, revision = on_hub
    snapshot = hub.Snapshot.of(repo, revision)
    if (snapshot.folder / path).exists():
        return None
    if path not in snapshot.files:
        raise CheckpointError(f"{repo} has no file {path}{snapshot.suggest_files()}")
    return snapshot.size_of(path)


def is_single_file(name: str) -> bool:
    path = Path(name).expanduser()
    return path.is_file() or (not path.exists() and hub.parse_file(name) is not None)


def _check_format(file: Path, allow_pickle: bool) -> None:
    if file.suffix in PICKLES and not allow_pickle:
        raise CheckpointError(
            f"{file} is a pickle, which could run code; use a .safetensors file, or pass "
            "--allow-pickle to load it with torch's weights_only"
        )
    if file.suffix.lower() not in (".safetensors", GGUF, *PICKLES):
        raise CheckpointError(
            f"{file} is not a .safetensors or .gguf file; give one, or a diffusers folder"
        )
    if file.suffix.lower() == GGUF and not importlib.util.find_spec("gguf"):
        raise CheckpointError(
            f"{file} needs a package that is not installed; run `pip install gguf`"
        )


def check_names(file: Path, names: Collection[str]) -> None:
    """Refuse a file whose tensors' names show that it is no plain model."""
    if any("lora" in name and name.endswith(("lora_A.weight", "down.weight")) for name in names):
        raise CheckpointError(f"{file} is a LoRA; serve its base model, with --lora NAME={file}")
    # Diffusers would drop the scales, and make noise.
    if any(name.endswith("absmax") for name in names):
        raise CheckpointError(
            f"{file} is quantized with bitsandbytes, which is served only from a diffusers folder; "
            "use one, or an fp8, GGUF or unquantized file"
        )


def _find_base(base: str) -> str:
    folder = Path(base).expanduser()
    if (folder / STANDARD).is_file():
        return str(folder.resolve())
    if folder.exists() or not hub.is_hub_id(base):
        raise CheckpointError(f"--base-model {base!r} is no folder with a {STANDARD}, nor a hub id")
    return base


def _cache() -> Path:
    return user_cache_path("triptych").absolute() / "converted"


def _converted(file: Path, config_digest: str, task: list[str]) -> Path:
    """`task` is for `stages.checkpoint.converting.conversion`."""
    refuse_pointer(file)
    # The names in other formats are known only to the process that converts them.
    header = tensors_in(file) if file.suffix.lower() == ".safetensors" else {}
    check_names(file, header)
    # Without this mark, a folder of the same file holds widened weights.
    mark = "-fp8" * any(dtype.startswith("F8") for dtype, _ in header.values())
    try:
        _cache().mkdir(parents=True, exist_ok=True)
        name = f"{remembered(file, 'sha256', digest_of)[:32]}-{config_digest[:8]}{mark}"
        return _convert_once(file, _cache() / name, task)
    except OSError as error:
        raise CheckpointError(
            f"cannot convert {file} in {_cache()}: {error}; set XDG_CACHE_HOME to another place"
        ) from None


def _convert_once(file: Path, folder: Path, task: list[str]) -> Path:
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        # The parts that come from the base model are links, and it may be gone.
        if folder.is_dir() and all(part.exists() for part in folder.iterdir()):
            return folder
        partial = folder.with_suffix(".partial")
        for stale in (folder, partial):
            shutil.rmtree(stale, ignore_errors=True)
        try:
            _convert_apart(file, partial, task)
            return partial.rename(folder)
        finally:
            shutil.rmtree(partial, ignore_errors=True)


def _convert_apart(file: Path, folder: Path, task: list[str]) -> None:
    """Convert in another process, so that torch and the weights leave memory when it ends."""
    print(f"converting {file.name} into {folder.parent}, this time only", file=sys.stderr)
    arguments = json.dumps([str(file), str(folder), task])
    command = [sys.executable, "-m", "stages.checkpoint.converting.conversion", arguments]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
    if done.returncode:
        ended = f"converting {file} ended with status {done.returncode}; is there enough memory?"
        raise CheckpointError(done.stdout.strip().rpartition("\n")[2] or ended)


def _base_digest(base: str | None) -> str:
    digest = hashlib.sha256(os.fsencode(base or ""))
    if base and (folder := Path(base)).is_absolute():
        for config in (folder / STANDARD, *sorted(folder.glob("*/config.json"))):
            digest.update(config.read_bytes())
    return digest.hexdigest()
