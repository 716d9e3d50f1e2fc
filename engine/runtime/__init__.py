"""Carrying out the decisions of `dispatch` on the workers of an executor."""
