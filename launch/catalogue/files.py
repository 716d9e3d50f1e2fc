"""The files that a row names: its pictures, and its outputs."""

import functools
import os
import re
import unicodedata
from pathlib import Path, PurePosixPath
from typing import Any

from engine.errors import invalid
from stages.media.rendering import CONTENT_TYPES

FORMATS = {".jpg": "jpeg", **{f".{name}": name for name in CONTENT_TYPES}}


def find_picture(folder: Path, field: str, value: Any) -> Any:
    """Give the file that a cell names, from the table's `folder`. Leave base64 as it is."""
    if not isinstance(value, str) or re.fullmatch(r"data:.*|[\w+/=\s-]{64,}", value, re.DOTALL):
        return value
    if re.match(r"https?://", value, re.IGNORECASE):
        raise invalid(field, "must be a file beside the table; addresses are not fetched")
    path = folder
    # Windows and macOS ignore letter case and the form of accents, so their tables may too.
    for part in PurePosixPath(os.path.expanduser(value.strip('"').replace("\\", "/"))).parts:
        if os.path.exists(path / part):
            path /= part
        elif len(alike := _names_in(path).get(folded(part), [])) == 1:
            path /= alike[0]
        else:
            problem = f"it could be {' or '.join(alike)}" if alike else "there is no such file"
            raise invalid(field, f"{value[:200]!r} in {folder}: {problem}")
    if not (path.is_file() and os.access(path, os.R_OK)):
        raise invalid(field, f"{path} is not a file that can be read")
    return path


def output_name(value: Any) -> tuple[str, str]:
    """Give the stem in a `filename`, with its folders, and its suffix if that is a format's."""
    path = PurePosixPath(str(value).replace("\\", "/"))
    is_plain = not re.search(r"[\x00-\x1f:]", str(path)) and len(path.name.encode()) <= 200
    if path.is_absolute() or not (path.parts and is_plain) or any(p[0] == "." for p in path.parts):
        problem = "must be a name of up to 200 bytes within the output folder, like shoes/red.png"
        raise invalid("filename", problem)
    suffix = path.suffix if path.suffix.lower() in FORMATS else ""
    return str(path).removesuffix(suffix), suffix


def folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


@functools.cache
def _names_in(folder: Path) -> dict[str, list[str]]:
    names: dict[str, list[str]] = {}
    for name in sorted(os.listdir(folder)) if folder.is_dir() else ():
        names.setdefault(folded(name), []).append(name)
    return names
