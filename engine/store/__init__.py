"""What outlives the process: jobs in a database, and their output files."""

from engine.store.jobs import JobStore, StoreError
from engine.store.rows import Entry, Row

__all__ = ["Entry", "JobStore", "Row", "StoreError"]
