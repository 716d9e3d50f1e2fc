"""A single-file checkpoint, as a diffusers folder in the user's cache.

It is converted once, so that each worker can then load its own stage and nothing else.
"""

import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from platformdirs import user_cache_path

from stages import hub
from stages.errors import CheckpointError
from stages.index import STANDARD
from stages.recipe import digest_of
from stages.weight_files import PICKLES, shapes_in

_QUANTIZED = ("scale_weight", "weight_scale", "absmax")


@dataclass(frozen=True)
class SingleFile:
    """Enough to find the same file from another machine."""

    name: str
    """An absolute path, or `owner/name/path` on the hub."""
    revision: str | None
    base: str | None
    """The folder or hub id that gives configs and missing parts. None lets diffusers infer it."""

    @classmethod
    def convert(
        cls, name: str, revision: str | None, base: str | None
    ) -> tuple["SingleFile", Path]:
        file = Path(name).expanduser().absolute()
        on_hub = None if file.exists() else hub.parse_file(name)
        _check_format(Path(on_hub[1]) if on_hub else file)
        base = _find_base(base) if base else None
        if on_hub:
            repo, path, in_address = on_hub
            snapshot = hub.Snapshot.of_file(repo, path, revision or in_address)
            file, found = snapshot.folder / path, cls(f"{repo}/{path}", snapshot.folder.name, base)
        else:
            found = cls(str(file), None, base)
        _check_content(file)
        try:
            return found, _converted(file, base)
        except OSError as error:
            raise CheckpointError(
                f"cannot convert {file} in {_cache()}: {error}; set XDG_CACHE_HOME to another place"
            ) from None


def is_single_file(name: str) -> bool:
    path = Path(name).expanduser()
    return path.is_file() or (not path.exists() and hub.parse_file(name) is not None)


def _check_format(file: Path) -> None:
    if file.suffix in PICKLES:
        raise CheckpointError(f"{file} is a pickle, which could run code; use a .safetensors file")
    if file.suffix != ".safetensors":
        raise CheckpointError(f"{file} is not a .safetensors file; give one, or a diffusers folder")


def _check_content(file: Path) -> None:
    names = shapes_in(file)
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


def _converted(file: Path, base: str | None) -> Path:
    _cache().mkdir(parents=True, exist_ok=True)
    folder = _cache() / f"{_digest(file)[:32]}-{_base_digest(base)[:8]}"
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        # The parts that come from the base model are links, and it may be gone.
        if folder.is_dir() and all(part.exists() for part in folder.iterdir()):
            return folder
        partial = folder.with_suffix(".partial")
        for stale in (folder, partial):
            shutil.rmtree(stale, ignore_errors=True)
        try:
            _convert_apart(file, partial, base)
            return partial.rename(folder)
        finally:
            shutil.rmtree(partial, ignore_errors=True)


def _convert_apart(file: Path, folder: Path, base: str | None) -> None:
    """In a process of its own, which takes torch and the weights with it when it ends."""
    print(f"converting {file.name} into {folder.parent}, this time only", file=sys.stderr)
    command = [sys.executable, "-m", "stages.conversion", str(file), str(folder), base or ""]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
    if done.returncode:
        ended = f"converting {file} ended with status {done.returncode}; is there enough memory?"
        raise CheckpointError(done.stdout.strip().rpartition("\n")[2] or ended)


def _digest(file: Path) -> str:
    """Reading gigabytes takes a while, so it is remembered for as long as the file is untouched."""
    status = file.stat()
    identity = f"{file.resolve()} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
    note = _cache() / f"{hashlib.sha256(os.fsencode(identity)).hexdigest()[:32]}.sha256"
    if note.exists() and len(digest := note.read_text()) == 64:
        return digest
    note.write_text(digest := digest_of(file))
    return digest


def _base_digest(base: str | None) -> str:
    digest = hashlib.sha256(os.fsencode(base or ""))
    if base and (folder := Path(base)).is_absolute():
        for config in (folder / STANDARD, *sorted(folder.glob("*/config.json"))):
            digest.update(config.read_bytes())
    return digest.hexdigest()
