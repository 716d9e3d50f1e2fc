"""The commands. Each parses its flags, builds a config and calls the engine."""

import sys
from types import TracebackType

_usual_hook = sys.excepthook


def _quiet_on_ctrl_c(
    kind: type[BaseException], error: BaseException, trace: TracebackType | None
) -> None:
    """Print no traceback for a Ctrl-C during imports, even if a library wrapped it in an error."""
    cause: BaseException | None = error
    while cause and not isinstance(cause, KeyboardInterrupt):
        cause = cause.__context__
    if cause is None:
        _usual_hook(kind, error, trace)


sys.excepthook = _quiet_on_ctrl_c
