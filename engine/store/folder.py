"""The state folder: who holds it, and how files in it are written."""

import fcntl
import json
import os
import shutil
from pathlib import Path
from typing import Any

from engine.errors import StartError
from stages.media.files import Content, opened


class StateFolder:
    """Owns the lock that keeps a second server out of the state folder."""

    def __init__(self, path: Path) -> None:
        self.path = path.expanduser().absolute()
        self.outputs = self.path / "outputs"
        self.spool = self.path / "spool"
        """Large files wait here on their way to the store, or to a worker."""
        try:
            self.path.mkdir(0o700, parents=True, exist_ok=True)
            self.outputs.mkdir(0o700, exist_ok=True)
            self._lock = (self.path / "lock").open("a")
        except OSError as error:
            raise StartError(f"--state-dir {path}: {error.strerror}") from None
        try:
            # The kernel releases this lock however the process ends.
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._lock.close()
            problem = f"another server is using {path}; choose another --state-dir"
            raise StartError(problem) from None
        shutil.rmtree(self.spool, ignore_errors=True)

    def close(self) -> None:
        self._lock.close()


def read_versioned(path: Path, version: int, key: str) -> dict[str, Any]:
    """Give the table under `key` in a JSON file, or an empty one if there is no file yet."""
    if not path.exists():
        return {}
    try:
        content = json.loads(path.read_bytes())
        if content["version"] > version:
            raise StartError(f"{path} was written by a newer Triptych; upgrade to it")
        return dict(content[key])
    except (ValueError, KeyError, TypeError) as error:
        raise StartError(f"{path} is damaged: {error!r}") from None


def write_durably(path: Path, data: Content) -> None:
    """Write a file atomically, and flush it to the disk. A failure leaves no partial file."""
    partial = path.with_name(path.name + ".part")
    try:
        with open(partial, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            with opened(data) as source:
                shutil.copyfileobj(source, file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except BaseException:
        partial.unlink(missing_ok=True)
        raise
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)
