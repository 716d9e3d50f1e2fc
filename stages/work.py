"""What moves between stages. It holds NumPy bytes and no tensors, so it crosses Ray uncopied."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from stages.recipe import Recipe


@dataclass(frozen=True, eq=False)
class Packed:
    """A deep copy of any value: a pickle, with the bytes of its tensors kept beside it."""

    pickled: bytes
    buffers: tuple[np.ndarray, ...]

    @property
    def nbytes(self) -> int:
        return len(self.pickled) + sum(buffer.nbytes for buffer in self.buffers)


@dataclass(frozen=True, eq=False)
class Record:
    """The result of one encoding call, to be replayed where the encoder is absent."""

    source: str
    result: Packed
    warnings: tuple[str, ...] = ()
    outline: tuple[Any, ...] = ()
    """The sizes of the call's inputs."""
    seed: int | None = None
    """The seed that it was made with, if that could matter."""
    glimpse: Packed | None = None
    """Part of the call's inputs. Another seed can use the record if it comes to the same ones."""


@dataclass(frozen=True, eq=False)
class Cursor:
    """Everything needed to continue after so many steps."""

    step: int
    finished: bool
    state: Packed


@dataclass(frozen=True, eq=False)
class Work:
    """One sample on its way. It can be pickled, and continued in another process."""

    arguments: Mapping[str, Any]
    seed: int
    records: tuple[Record, ...] = ()
    cursor: Cursor | None = None
    memory_kills: int = 0
    """How many decoders were killed for lack of memory under it. Each makes its tiles smaller."""
    recipe: Recipe = field(default_factory=Recipe)
    preview: bool = False
    """Whether one frame of a video is enough."""

    @property
    def step(self) -> int:
        return self.cursor.step if self.cursor else 0

    @property
    def nbytes(self) -> int:
        records = sum(record.result.nbytes for record in self.records)
        return records + (self.cursor.state.nbytes if self.cursor else 0)

    @property
    def finished(self) -> bool:
        """Whether only decoding is left."""
        return self.cursor is not None and self.cursor.finished
