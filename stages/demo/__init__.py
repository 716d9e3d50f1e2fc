"""The built-in toy model, which draws one coloured shape on a plain background."""

from pathlib import Path

CHECKPOINT = Path(__file__).parent / "checkpoint"
