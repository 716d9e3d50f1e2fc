"""What every command that runs an engine does for its process: logging and signals."""

import logging
import signal
from collections.abc import Callable

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def show_log() -> None:
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("engine").setLevel(logging.INFO)


def interrupt_once(then: Callable[[], None]) -> None:
    """Make the first SIGINT or SIGTERM a KeyboardInterrupt, and have later ones call `then`.

    A second exception would cut the clean-up short, and leave processes behind.
    """

    def interrupt(*_: object) -> None:
        for number in _SIGNALS:
            signal.signal(number, lambda *_: then())
        raise KeyboardInterrupt

    for number in _SIGNALS:
        signal.signal(number, interrupt)
