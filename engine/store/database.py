"""What the job store needs of a database."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from typing import Any


class Database(ABC):
    """It is migrated once it is made. One thread uses it at a time."""

    error: type[Exception]

    @abstractmethod
    def execute(self, sql: str, *values: object) -> list[Any]:
        """`sql` has a ? for each value. A row's columns are found by name."""

    @abstractmethod
    def change(self, sql: str, *values: object) -> int:
        """Give how many rows it changed. `RETURNING` would need SQLite 3.35."""

    @abstractmethod
    def transaction(self) -> AbstractContextManager[object]: ...

    def spare_room(self) -> AbstractContextManager[object]:
        """For deleting rows, which has to be written down before it frees anything."""
        return nullcontext()

    @abstractmethod
    def close(self) -> None: ...
