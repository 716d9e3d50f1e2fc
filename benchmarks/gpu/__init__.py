"""The first hour on a GPU in one command, without Ray."""

from benchmarks.gpu.command import main

__all__ = ["main"]
