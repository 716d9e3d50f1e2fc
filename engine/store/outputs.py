"""Outputs and uploads, in a folder or in any file system of fsspec. Every method blocks."""

import contextlib
import logging
import os
import re
import shutil
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from engine.errors import StartError
from engine.store.folder import write_durably
from stages.errors import one_line
from stages.media.files import Content, LocalFile, opened

log = logging.getLogger(__name__)
T = TypeVar("T")

FILE_NAME = re.compile(r"[0-9a-f]{32}\.[a-z0-9]+")

RESERVE_BYTES = 64 * 2**20
"""New jobs are refused below this much free disk, which leaves room to finish accepted ones."""


class Outputs(ABC):
    """A place for output files. Any thread may call it, and every failure is an `OSError`."""

    block = 1
    """The space that a file takes is a multiple of this many bytes."""

    @abstractmethod
    def write(self, name: str, data: Content) -> None: ...

    @abstractmethod
    def fetch(self, name: str) -> LocalFile | None:
        """Give a local path of the file, which stays valid while the caller holds the result."""

    @abstractmethod
    def remove(self, names: Iterable[str]) -> None: ...

    def place_of(self, name: str) -> LocalFile:
        return LocalFile("")

    @property
    def full(self) -> bool:
        return False


class Folder(Outputs):
    def __init__(self, path: Path) -> None:
        self._path = path
        self.block = os.statvfs(path).f_frsize

    def write(self, name: str, data: Content) -> None:
        self._within(lambda path: write_durably(path / name, data))

    def fetch(self, name: str) -> LocalFile | None:
        return self.place_of(name) if (self._path / name).is_file() else None

    def place_of(self, name: str) -> LocalFile:
        return LocalFile(str(self._path / name))

    def remove(self, names: Iterable[str]) -> None:
        for name in names:
            (self._path / name).unlink(missing_ok=True)

    @property
    def full(self) -> bool:
        return self._within(shutil.disk_usage).free < RESERVE_BYTES

    def sweep(self, kept: Collection[str]) -> None:
        """Remove half-written files. Whole ones may be all that is left of a lost database."""
        found = [file.name for file in self._path.iterdir() if file.name not in kept]
        self.remove(n for n in found if n.endswith(".part") and FILE_NAME.fullmatch(n[:-5]))
        if orphans := [name for name in found if FILE_NAME.fullmatch(name)]:
            log.warning(
                "%s has %d outputs that no stored job names, such as %s. The database may be lost "
                "or older than they are. They stay, and do not count toward --keep-gb",
                *(self._path, len(orphans), min(orphans)),
            )

    def _within(self, use: Callable[[Path], T]) -> T:
        """Use the folder, and create it again if somebody has removed it to make room."""
        try:
            return use(self._path)
        except FileNotFoundError:
            self._path.mkdir(0o700, exist_ok=True)
            return use(self._path)


class Bucket(Outputs):
    """Outputs in a remote file system, such as S3. It can also read a range of a file."""

    def __init__(self, url: str) -> None:
        import fsspec

        with _as_os_error():
            self._files, self._prefix = fsspec.url_to_fs(url, use_listings_cache=False)

    def write(self, name: str, data: Content) -> None:
        with _as_os_error():
            if isinstance(data, bytes):
                self._files.pipe_file(f"{self._prefix}/{name}", data)
                return
            with opened(data) as source, self._open(name, "wb") as file:
                shutil.copyfileobj(source, file)

    def fetch(self, name: str) -> LocalFile | None:
        with contextlib.suppress(FileNotFoundError), _as_os_error():
            copy = LocalFile.temporary(Path(tempfile.gettempdir()))
            with self._open(name, "rb") as source, open(copy, "wb") as file:
                shutil.copyfileobj(source, file)
            return copy
        return None

    def size(self, name: str) -> int | None:
        with contextlib.suppress(FileNotFoundError), _as_os_error():
            return int(self._files.size(f"{self._prefix}/{name}"))
        return None

    def read(self, name: str, start: int, end: int) -> bytes:
        with _as_os_error():
            return bytes(self._files.cat_file(f"{self._prefix}/{name}", start=start, end=end))

    def remove(self, names: Iterable[str]) -> None:
        paths = [f"{self._prefix}/{name}" for name in names]
        # On S3, `rm` is a single request. Other file systems stop at the first file that is already
        # gone, so the files are then removed one by one.
        if len(paths) > 1:
            with contextlib.suppress(FileNotFoundError), _as_os_error():
                self._files.rm(paths)
                return
        for path in paths:
            with contextlib.suppress(FileNotFoundError), _as_os_error():
                self._files.rm_file(path)

    def _open(self, name: str, mode: str) -> Any:
        """Only one block is in memory at a time. S3 takes none that is smaller."""
        return self._files.open(f"{self._prefix}/{name}", mode, block_size=5 * 2**20)


def shared_outputs(url: str) -> Outputs:
    """Open the place that `--output-url` names. Raise `StartError` if it cannot be written."""
    probe = f"{os.urandom(16).hex()}.probe"
    try:
        url = re.sub(r"^(file|local)://", "", url)
        if "://" in url:
            outputs: Outputs = Bucket(url)
        else:
            (path := Path(url).expanduser().absolute()).mkdir(0o700, parents=True, exist_ok=True)
            outputs = Folder(path)
        outputs.write(probe, b"")
        outputs.remove([probe])
    except OSError as error:
        raise StartError(f"--output-url: {error.strerror or error}") from None
    return outputs


@contextlib.contextmanager
def _as_os_error() -> Iterator[None]:
    """Turn any error into an `OSError`, since each file system raises those of its own library."""
    try:
        yield
    except OSError:
        raise
    except Exception as error:
        raise OSError(one_line(error)) from error
