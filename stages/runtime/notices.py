"""Catching what diffusers, transformers and PEFT warn of, for the request that caused it.

None of it goes to the log, because their warnings quote prompts.
"""

import logging
import re
import warnings
from collections.abc import Collection
from contextvars import ContextVar, Token
from typing import Any

from stages.errors import one_line

MOST_NOTICES = 20
_LIBRARIES = ("diffusers", "transformers", "peft")
_IN_EVERY_REQUEST = {"prompt", "image", "width", "height", "num_inference_steps"}
OF_NO_REQUEST = re.compile(
    r"kept in float32: \[\]|CPU Autocast only supports|does not support `output_attentions"
    r"|found a `peft_config`|^Should have t[ab][<>]=t[01]"
)
"""Some pipelines warn of these at every call or at every second LoRA, though nothing is wrong."""

_listener: ContextVar["Notices | None"] = ContextVar("notices", default=None)


class Notices(list[str]):
    """Collects the warnings given within its `with` block, on that thread or greenlet only."""

    def __init__(self, arguments: Collection[str] = ()) -> None:
        self._arguments = arguments
        self._tokens: list[Token[Notices | None]] = []

    def __enter__(self) -> "Notices":
        self._tokens.append(_listener.set(self))
        return self

    def __exit__(self, *_: object) -> None:
        _listener.reset(self._tokens.pop())

    def add(self, text: str) -> None:
        if text not in self and len(self) < MOST_NOTICES and not OF_NO_REQUEST.search(text):
            self.append(text)

    def concerns_an_argument(self, text: str) -> bool:
        return bool(set(re.findall(r"\w+", text)).intersection(self._arguments) - _IN_EVERY_REQUEST)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if (notices := _listener.get()) is not None:
            # Transformers sometimes passes a category as an argument that the message cannot
            # format.
            text = record.getMessage() if "%" in str(record.msg) else str(record.msg)
            notices.add(one_line(Warning(text)))
        elif record.levelno >= logging.ERROR and logging.lastResort:
            logging.lastResort.handle(record)


_HANDLER = _Handler(logging.WARNING)


def divert_warnings() -> None:
    """Send the libraries' warnings to `Notices`.

    This changes logging for the whole process, so call it only in one that Triptych started.
    """
    if _HANDLER in logging.getLogger("peft").handlers:
        return
    for logger in map(logging.getLogger, _LIBRARIES):
        logger.setLevel(logging.WARNING)
        logger.addHandler(_HANDLER)
        logger.propagate = False
    # A warning that applied to one request must also reach the next, so none is given only once.
    logging.Logger.warning_once = logging.Logger.warning  # type: ignore[attr-defined]
    warnings.filterwarnings("always", module=rf"({'|'.join(_LIBRARIES)}|stages)\b")
    show = warnings.showwarning

    def hear(message: Any, category: type[Warning], file: str, *more: Any, **rest: Any) -> None:
        notices, text = _listener.get(), one_line(Warning(message))
        if notices is None:
            if not re.search(rf"/({'|'.join(_LIBRARIES)}|stages)/", file):
                show(message, category, file, *more, **rest)
            return
        # Most deprecations concern one library's use of another, which no request can change.
        deprecation = issubclass(category, DeprecationWarning | FutureWarning | ResourceWarning)
        if not deprecation or notices.concerns_an_argument(text):
            notices.add(text)

    warnings.showwarning = hear  # type: ignore[assignment]
