"""Measurements of Triptych beside stock diffusers."""
