"""The ways to run workers: as Ray actors, or as threads of this process."""
