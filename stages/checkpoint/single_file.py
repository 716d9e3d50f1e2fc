"""A single-file checkpoint, as a diffusers folder in the user's cache.

It is converted once, so that each worker can then load its own stage and nothing else.
"""

import fcntl
import hashlib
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
from stages.checkpoint.index import STANDARD
from stages.checkpoint.weight_files import PICKLES, tensors_in
from stages.errors import CheckpointError
from stages.recipe import digest_of

_QUANTIZED = ("scale_weight", "weight_scale", "absmax")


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
        file = Path(name).expanduser().absolute()
        on_hub = None if file.exists() else hub.parse_file(name)
        _check_format(Path(on_hub[1]) if on_hub else file, allow_pickle)
        base = _find_base(base) if base else None
        if on_hub:
            repo, path, in_address = on_hub
            snapshot = hub.Snapshot.of_file(repo, path, revision or in_address)
            file, name, revision = snapshot.folder / path, f"{repo}/{path}", snapshot.folder.name
        else:
            name, revision = str(file), None
        # A pickle's names are known only to the process that converts it.
        if file.suffix not in PICKLES:
            check_names(file, tensors_in(file))
        try:
            return cls(name, revision, base, allow_pickle), _converted(file, base, allow_pickle)
        except OSError as error:
            raise CheckpointError(
                f"cannot convert {file} in {_cache()}: {error}; set XDG_CACHE_HOME to another place"
            ) from None


def is_single_file(name: str) -> bool:
    path = Path(name).expanduser()
    return path.is_file() or (not path.exists() and hub.parse_file(name) is not None)


def _check_format(file: Path, allow_pickle: bool) -> None:
    if file.suffix in PICKLES and not allow_pickle:
        raise CheckpointError(
            f"{file} is a pickle, which could run code; use a .safetensors file, or pass "
            "--allow-pickle to load it with torch's weights_only"
        )
    if file.suffix not in (".safetensors", *PICKLES):
        raise CheckpointError(f"{file} is not a .safetensors file; give one, or a diffusers folder")


def check_names(file: Path, names: Collection[str]) -> None:
    """Refuse a file whose tensors' names show that it is no plain model."""
    if any("lora" in name and name.endswith(("lora_A.weight", "down.weight")) for name in names):
        raise CheckpointError(f"{file} is a LoRA; serve its base model, with --lora NAME={file}")
    # Diffusers would drop the scales, and make noise.
    if any(name.endswith(_QUANTIZED) for name in names):
        raise CheckpointError(f"{file} is quantized; use the unquantized file, with --quantize")


def _find_base(base: str) -> str:
    folder = Path(base).expanduser()
    if (folder / STANDARD).is_file():
        return str(folder.resolve())
    if folder.exists() or not hub.is_hub_id(base):
        raise CheckpointError(f"--base-model {base!r} is no folder with a {STANDARD}, nor a hub id")
    return base


def _cache() -> Path:
    return user_cache_path("triptych").absolute() / "converted"


def _converted(file: Path, base: str | None, allow_pickle: bool) -> Path:
    _cache().mkdir(parents=True, exist_ok=True)
    folder = _cache() / f"{remembered(file, 'sha256', digest_of)[:32]}-{_base_digest(base)[:8]}"
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        # The parts that come from the base model are links, and it may be gone.
        if folder.is_dir() and all(part.exists() for part in folder.iterdir()):
            return folder
        partial = folder.with_suffix(".partial")
        for stale in (folder, partial):
            shutil.rmtree(stale, ignore_errors=True)
        try:
            _convert_apart(file, partial, base, allow_pickle)
            return partial.rename(folder)
        finally:
            shutil.rmtree(partial, ignore_errors=True)


def _convert_apart(file: Path, folder: Path, base: str | None, allow_pickle: bool) -> None:
    """Convert in another process, so that torch and the weights leave memory when it ends."""
    print(f"converting {file.name} into {folder.parent}, this time only", file=sys.stderr)
    arguments = [str(file), str(folder), base or "", *(["--allow-pickle"] if allow_pickle else [])]
    command = [sys.executable, "-m", "stages.checkpoint.conversion", *arguments]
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
