"""Saying which package to install, when a model needs one that Triptych does not."""

import importlib.util
import re
from collections.abc import Iterator
from contextlib import contextmanager

from stages.errors import CheckpointError

_OPTIONAL = ("sentencepiece", "ftfy", "torchvision", "tiktoken", "cosmos_guardrail")
"""When one of these is missing, libraries raise many kinds of error with their own wording."""
_ON_PYPI = {"bs4": "beautifulsoup4", "cv2": "opencv-python", "opencv": "opencv-python"}


@contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, CheckpointError) or not (package := _missing(error)):
            raise
        raise CheckpointError(
            f"this model needs a package that is not installed; run `pip install {package}`"
        ) from error


def _missing(error: BaseException) -> str | None:
    text = str(error).lower()
    names = [name for name in _OPTIONAL if re.search(rf"\b{name}\b", text)]
    if isinstance(error, ImportError):
        names += re.findall(r"(?:no module named '|requires the )(\w+)(?:'| library)", text)
    # Diffusers imports this name only if torchvision is installed, but uses it in any case.
    if isinstance(error, NameError) and error.name == "transforms":
        names.append("torchvision")
    for name in names:
        if not importlib.util.find_spec(name):
            return _ON_PYPI.get(name, name)
    return _missing(error.__cause__) if error.__cause__ else None
