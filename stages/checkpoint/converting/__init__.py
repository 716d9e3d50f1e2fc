"""Turning single files into folders, and reading those. Only this part imports torch."""
