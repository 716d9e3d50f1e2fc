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
    """These are the sizes of the call's inputs."""
    seed: int | None = None
    """This is the seed that the record was made with, or None if the seed cannot matter."""
    glimpse: Packed | None = None
    """This is an excerpt of the inputs. Another seed may use the record if its inputs match."""


@dataclass(frozen=True, eq=False)
class Cursor:
    """Everything that a run needs in order to continue a sample after `step` steps."""

    step: int
    finished: bool
    state: Packed

    @property
    def nbytes(self) -> int:
        return self.state.nbytes


@dataclass(frozen=True, eq=False)
class Work:
    """One sample between stages. It can be pickled, and continued in another process."""

    arguments: Mapping[str, Any]
    seed: int
    records: tuple[Record, ...] = ()
    cursor: Cursor | None = None
    memory_kills: int = 0
    """This counts the decoders that ran out of memory and were killed. Each shrinks the tiles."""
    recipe: Recipe = field(default_factory=Recipe)
    preview: bool = False
    """If this is set, only one frame of a video is decoded."""
    in_pieces: bool = False
    """If this is set, a long video is decoded in pieces, and only `Made.of` can read the result."""

    @property
    def step(self) -> int:
        return self.cursor.step if self.cursor else 0

    @property
    def nbytes(self) -> int:
        records = sum(record.result.nbytes for record in self.records)
        return records + (self.cursor.nbytes if self.cursor else 0)

    @property
    def finished(self) -> bool:
        """Say whether only decoding is left."""
        return self.cursor is not None and self.cursor.finished
