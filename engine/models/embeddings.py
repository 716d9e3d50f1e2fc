"""The textual inversions that prompts can name, from flags and from a folder. Methods block."""

import functools
import os
from pathlib import Path

from engine.config.model import ModelConfig
from engine.errors import StartError, invalid
from stages.checkpoint.weight_files import PICKLES
from stages.recipe import Embedding, digest_of, whole_words

MOST_BYTES = 16 * 2**20
"""An embedding has a few hundred kilobytes at most, so a file beyond this is something else."""


class Embeddings:
    """Finds one model's embeddings. If names clash, `--embedding` wins over `--embedding-dir`."""

    def __init__(self, config: ModelConfig) -> None:
        self._allow_pickle = config.allow_pickle
        self._folder = config.embedding_dir and _located(config.embedding_dir)
        if self._folder and not self._folder.is_dir():
            raise StartError(f"--embedding-dir: {config.embedding_dir} is not a folder")
        self._flagged = {name: _located(path) for name, path in config.named("embedding")}
        for name, file in self._flagged.items():
            if problem := self._problem(file):
                raise StartError(f"--embedding {name}: {file} {problem}")

    def __bool__(self) -> bool:
        return bool(self._folder or self._flagged)

    def files(self) -> dict[str, Path]:
        entries = sorted(self._folder.glob("[!.]*")) if self._folder else ()
        suffixes = (*PICKLES, ".safetensors")
        found = {f.stem: f for suffix in suffixes for f in entries if f.suffix.lower() == suffix}
        return found | self._flagged

    def named_in(self, text: str) -> list[Embedding]:
        files = {name.lower(): (name, file) for name, file in self.files().items()}
        said = {word.lower() for word in whole_words(files).findall(text)} if files else set()
        found = []
        for name, file in map(files.__getitem__, sorted(said)):
            if problem := self._problem(file):
                raise invalid("prompt", f"the embedding {name!r} {problem}")
            stamp = file.stat()
            found.append(Embedding(name, file, _digest(file, stamp.st_size, stamp.st_ctime_ns)))
        return found

    def _problem(self, file: Path) -> str | None:
        if not (file.is_file() and os.access(file, os.R_OK)):
            return "is not a file that can be read"
        if file.suffix.lower() != ".safetensors" and not self._allow_pickle:
            return "is a pickle, which needs --allow-pickle"
        return "is too large for an embedding" if file.stat().st_size > MOST_BYTES else None


def _located(path: str | Path) -> Path:
    return Path(os.path.expanduser(path)).absolute()


@functools.lru_cache(4096)
def _digest(file: Path, *_stamp: int) -> str:
    return digest_of(file)
