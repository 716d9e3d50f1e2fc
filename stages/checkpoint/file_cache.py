"""Remembering what took long to compute from a file, for as long as the file is untouched."""

import contextlib
import hashlib
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from platformdirs import user_cache_path

T = TypeVar("T")


def identity(file: Path) -> str:
    """Give a text that changes whenever the file does. It is equal for all links to one file."""
    status = file.stat()
    return f"{file.resolve()} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def remembered(file: Path, what: str, compute: Callable[[Path], T]) -> T:
    """Give `compute(file)`, cached on disk as JSON. An unusable cache only makes this slower."""
    name = hashlib.sha256(os.fsencode(identity(file))).hexdigest()[:32]
    note = user_cache_path("triptych") / "digests" / f"{name}.{what}.json"
    value: T
    with contextlib.suppress(OSError, ValueError):
        value = json.loads(note.read_bytes())
        return value
    value = compute(file)
    with contextlib.suppress(OSError):
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(json.dumps(value))
    return value
