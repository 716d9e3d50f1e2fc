"""Which of a component's weight files are loaded: the plain ones, or a variant such as fp16."""

import re
from collections.abc import Iterable
from pathlib import PurePath

_SHARD = re.compile(r"-\d+-of-\d+")
_PREFERRED = (None, "fp16", "bf16")


def variant_of(file: PurePath) -> str | None:
    """`model.fp16.safetensors` and `model.fp16-00001-of-00002.safetensors` are both fp16."""
    return _SHARD.sub("", file.stem).partition(".")[2] or None


def choose_variant(files: Iterable[PurePath], asked: str | None = None) -> str | None:
    """None stands for the plain files, and also where there is no telling which one is meant."""
    present = {variant_of(file) for file in files if file.suffix == ".safetensors"}
    only = present if len(present) == 1 else ()
    return next((name for name in (asked, *_PREFERRED, *only) if name in present), None)
