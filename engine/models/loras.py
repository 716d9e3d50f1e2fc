"""The LoRAs that requests can name: from flags, from a folder, and those that an admin added.

Added ones are kept in the state folder, in a folder for the model's name, as `DIGEST.safetensors`
beside an `index.json` of `{"version": 1, "loras": {NAME: DIGEST}}`. Every method may block.
"""

import functools
import hashlib
import json
import os
import re
import secrets
import threading
from collections.abc import Collection
from pathlib import Path

from safetensors import SafetensorError, safe_open

from engine.config.model import ModelConfig
from engine.errors import JobError, StartError, invalid
from engine.store.folder import read_versioned, write_durably
from engine.validation import suggest
from stages.checkpoint.lora_formats import (
    LOHA,
    LOKR,
    LORA,
    kinds_in,
    require_base_unchanged,
    require_plain,
    settings_in,
)
from stages.recipe import Lora, digest_of

INDEX_VERSION = 1
SUFFIX = ".safetensors"


class Loras:
    """Owns the LoRA files of one model. Other threads than the event loop's call its methods.

    A lock guards its changes. If names clash, an added LoRA wins over `--lora`, and that wins over
    `--lora-dir`.
    """

    def __init__(self, config: ModelConfig, state: Path) -> None:
        model = hashlib.sha256(config.name.encode()).hexdigest()[:16]
        self._folder = state / "loras" / model
        self._index = self._folder / "index.json"
        self._lora_dir = config.lora_dir and _located(config.lora_dir)
        self._lock = threading.Lock()
        if self._lora_dir and not self._lora_dir.is_dir():
            raise StartError(f"--lora-dir: {config.lora_dir} is not a folder")
        self._flagged = {name: _flagged_file(name, path) for name, path in config.named("lora")}
        self._added = read_versioned(self._index, INDEX_VERSION, "loras")
        for partial in self._folder.glob("*.part"):
            partial.unlink()

    def follow(self, other: "Loras") -> None:
        """Take over the added LoRAs of the model that this one's replaces."""
        self._added = other._added

    def files(self) -> dict[str, Path]:
        entries = self._lora_dir.glob("[!.]*") if self._lora_dir else ()
        found = {e.stem if e == file else e.name: file for e in entries if (file := _file_in(e))}
        added = {name: self._folder / f"{digest}{SUFFIX}" for name, digest in self._added.items()}
        return found | self._flagged | added

    def find(self, name: str) -> Lora:
        files = self.files()
        if name not in files:
            raise no_such_lora(name, files)
        try:
            return Lora(name, files[name], _identify(files[name]))
        except ValueError as error:
            raise invalid("lora", f"{name!r} {error}") from None

    def new_file(self) -> Path:
        """Give a path to write an upload to, before it is passed to `add`."""
        self._folder.mkdir(0o700, parents=True, exist_ok=True)
        return self._folder / f"{secrets.token_hex(16)}.part"

    def examine(self, name: str, file: Path) -> Lora:
        """Check a file that has not been added yet."""
        try:
            return Lora(name, file, _identify(file))
        except ValueError as error:
            raise invalid(None, f"the file {error}") from None

    def add(self, name: str, file: Path) -> str:
        digest = self.examine(name, file).digest
        with file.open("rb") as written:
            os.fsync(written.fileno())
        with self._lock:
            file.replace(self._folder / f"{digest}{SUFFIX}")
            self._write_index({**self._added, name: digest})
        return digest

    def remove(self, name: str) -> None:
        with self._lock:
            if name in self._added:
                return self._write_index({n: d for n, d in self._added.items() if n != name})
        if name in self.files():
            raise invalid(None, "this LoRA comes from --lora or --lora-dir; remove it there")
        raise JobError("not_found", "there is no LoRA with this name")

    def sweep(self, in_use: Collection[str]) -> None:
        """Delete the files that no name refers to any more, unless a job still needs them."""
        with self._lock:
            kept = {*self._added.values(), *in_use}
            for file in self._folder.glob(f"*{SUFFIX}"):
                if file.stem not in kept:
                    file.unlink()

    def _write_index(self, added: dict[str, str]) -> None:
        write_durably(self._index, json.dumps({"version": INDEX_VERSION, "loras": added}).encode())
        self._added = added


def examine_untrusted(file: Path) -> str:
    """Check a tenant's file, and give its digest."""
    try:
        digest = _identify(file)
        with safe_open(file, "numpy") as weights:
            require_plain(weights.keys(), settings_in(weights.metadata()))
    except ValueError as error:
        raise invalid(None, f"the file {error}") from None
    return digest


def no_such_lora(name: str, known: Collection[str]) -> JobError:
    return invalid("lora", f"there is none called {name[:100]!r}{suggest(name, known)}")


def check_name(name: str) -> None:
    if not re.fullmatch(r"\w[\w .()+@-]{0,199}", name):
        raise invalid("name", "must be up to 200 letters, digits, spaces and . _ - + @ ( )")


def _located(path: str | Path) -> Path:
    """Make a path absolute. `Path.expanduser` would raise for a user who does not exist."""
    return Path(os.path.expanduser(path)).absolute()


def _flagged_file(name: str, path: str) -> Path:
    if not (file := _file_in(_located(path))):
        raise StartError(f"--lora {name}: {path} is neither a {SUFFIX} file nor a folder with one")
    try:
        _identify(file)
    except ValueError as error:
        raise StartError(f"--lora {name}: {path} {error}") from None
    return file


def _file_in(entry: Path) -> Path | None:
    """Give the entry if it is a safetensors file, or the only such file if it is a folder.

    `save_lora_weights` leaves a folder like that.
    """
    candidates = entry.glob("[!.]*") if entry.is_dir() else [entry]
    files = [file for file in candidates if file.suffix.lower() == SUFFIX]
    return files[0] if len(files) == 1 else None


def _identify(file: Path) -> str:
    try:
        found = file.stat()
        return _digest(file, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns)
    except OSError as error:
        raise ValueError(f"cannot be read: {error.strerror or 'it is not a file'}") from None
    except SafetensorError as error:
        raise ValueError(f"is not a whole safetensors file: {error}") from None


@functools.lru_cache(65536)
def _digest(file: Path, *_stamp: int) -> str:
    """Check and hash the file. `_stamp` only keeps a changed file from hitting the cache."""
    with safe_open(file, "numpy") as weights:
        names = weights.keys()
        require_base_unchanged(settings_in(weights.metadata()))
    if (kinds := kinds_in(names)) and not kinds & {LORA, LOKR, LOHA}:
        raise ValueError(f"holds {min(kinds)} weights; only LoRA, DoRA, LoKr and LoHa are served")
    if not (kinds or any("lora" in name.lower() for name in names)):
        raise ValueError("holds no LoRA weights; a whole model goes to --model")
    return digest_of(file)
