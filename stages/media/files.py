"""A file's content, which is either in memory or, if it is large, on a disk."""

import io
import os
import secrets
import tempfile
import weakref
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, Self

PIECE_BYTES = 2**19
"""A large file is moved in pieces of this size, which a private Ray sends past its object store."""


@dataclass(frozen=True)
class LocalFile(os.PathLike[str]):
    """Only the path is pickled. A temporary file lasts as long as the object that made it."""

    path: str

    @classmethod
    def temporary(cls, folder: Path) -> Self:
        """Make an empty file, which other processes of this machine can open too."""
        folder.mkdir(0o700, exist_ok=True)
        (path := folder / secrets.token_hex(16)).touch(0o600)
        weakref.finalize(file := cls(str(path)), path.unlink, missing_ok=True)
        return file

    @classmethod
    def anonymous(cls) -> Self:
        """Make an empty file for this process alone. Nothing is left of it if that is killed."""
        handle = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(file := cls(f"/proc/self/fd/{handle.fileno()}"), handle.close)
        return file

    def __fspath__(self) -> str:
        return self.path

    @property
    def size(self) -> int:
        return os.path.getsize(self.path)

    def read(self, start: int = 0, length: int = -1) -> bytes:
        with open(self.path, "rb") as file:
            file.seek(start)
            return file.read(length)

    def write(self, start: int, piece: bytes | bytearray | memoryview) -> None:
        with open(self.path, "r+b") as file:
            file.seek(start)
            file.write(piece)


Content = bytes | LocalFile


@dataclass(frozen=True)
class SentFile:
    """A file that came with a request. It has no data on a stage that needs only its sizes."""

    data: Content = field(repr=False)


def opened(content: Content) -> BinaryIO:
    return io.BytesIO(content) if isinstance(content, bytes) else open(content, "rb")
