"""Which work runs on which worker, and what happens to it when a worker fails."""
