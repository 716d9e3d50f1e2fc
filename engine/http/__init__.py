"""The HTTP API: a thin translation to and from `Engine`."""
