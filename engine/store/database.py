"""What the job store needs of a database."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from typing import Any


class Database(ABC):
    """A database whose constructor migrates it. Only one thread uses it at a time."""

    error: type[Exception]

    @abstractmethod
    def execute(self, sql: str, *values: object) -> list[Any]:
        """Run `sql`, which has a ? for each value. Give rows whose columns are found by name."""

    @abstractmethod
    def change(self, sql: str, *values: object) -> int:
        """Run `sql` and give how many rows it changed. `RETURNING` would need SQLite 3.35."""

    @abstractmethod
    def transaction(self) -> AbstractContextManager[object]: ...

    def delete(self, sql: str) -> None:
        """Run a DELETE. It needs disk space, because it is logged before it frees anything."""
        self.execute(sql)

    def lock(self) -> None:  # noqa: B027
        """Until this transaction ends, keep out any other process's that calls this too."""

    @abstractmethod
    def scrub(self) -> list[str]:
        """Remove what deleted rows have left in its files. Say where copies may remain."""

    @abstractmethod
    def close(self) -> None: ...
