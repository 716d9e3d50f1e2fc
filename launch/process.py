"""What every command that runs an engine does for its process: logging and signals."""

import logging
import signal

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def show_log() -> None:
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("engine").setLevel(logging.INFO)


def interrupt_once() -> None:
    """Turn SIGINT or SIGTERM into one KeyboardInterrupt. A second must not cut the clean-up short."""

    def interrupt(*_: object) -> None:
        for number in _SIGNALS:
            signal.signal(number, lambda *_: None)
        raise KeyboardInterrupt

    for number in _SIGNALS:
        signal.signal(number, interrupt)
