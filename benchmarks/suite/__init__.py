"""Triptych beside its alternatives and beside itself, in one command."""
