"""Turning uploaded files into a pipeline's inputs, and what it makes into files."""
