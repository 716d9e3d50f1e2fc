"""What outlives the process: a state folder with a SQLite database and the output files."""

from engine.store.jobs import JobStore, StoreError
from engine.store.rows import Entry, Row

__all__ = ["Entry", "JobStore", "Row", "StoreError"]
