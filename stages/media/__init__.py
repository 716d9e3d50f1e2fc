"""Turning uploaded files into pictures, and a model's pixels into files."""
