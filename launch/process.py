"""What every command that runs an engine does for its process: logging and signals."""

import gc
import logging
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from platformdirs import user_state_path
from pythonjsonlogger.json import JsonFormatter

from engine.errors import StartError
from engine.service import SIGNAL_SECONDS, Service
from launch.flags import fail
from stages.runtime.process import collect_seldom

EXIT_SECONDS = 10
_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_EXTRAS = {"psycopg": "postgres", "opentelemetry": "otel"}
"""For each optional module, the extra that installs it."""
_EXTRAS |= dict.fromkeys(("aio_pika", "aiormq", "yarl"), "broker")


def show_log(format: str = "text") -> None:
    handler = logging.StreamHandler()
    as_json = JsonFormatter("%(levelname)s %(name)s %(message)s", timestamp=True)
    as_text = logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S")
    handler.setFormatter(as_json if format == "json" else as_text)
    logging.basicConfig(handlers=[handler])
    logging.getLogger("engine").setLevel(logging.INFO)


def default_state_dir(port: int | None) -> Path:
    """Return a folder per port, so a restart finds its jobs and a second server has its own."""
    return user_state_path("triptych") / str(port or "engine")


@contextmanager
def as_a_server(log_format: str) -> Iterator[None]:
    """Show the log, and treat a signal as a normal end."""
    show_log(log_format)
    with failing_in_one_line(), suppress(KeyboardInterrupt):
        yield


@contextmanager
def failing_in_one_line() -> Iterator[None]:
    """Exit with a one-line message if an engine or a front end cannot start."""
    try:
        yield
    except StartError as error:
        fail(error)
    except ModuleNotFoundError as error:
        if not (extra := _EXTRAS.get(str(error.name).partition(".")[0])):
            raise
        fail(f"this needs the extra {extra}: pip install '.[{extra}]' in Triptych's folder")


def stay(*services: Service) -> None:
    """Block until a signal arrives or one of the services crashes."""
    # A collection stops the event loop, and need not look at what the start has made.
    gc.freeze()
    collect_seldom()
    while not (crashed := next((s for s in services if s.crashed.is_set()), None)):
        services[0].crashed.wait(SIGNAL_SECONDS)
    # Stopping Ray waits for processes that may be frozen, so a timer ends this process, and they
    # die with it.
    last_resort = threading.Timer(EXIT_SECONDS, os._exit, [1])
    last_resort.daemon = True
    last_resort.start()
    fail(f"the coordinator failed: {crashed.failure}; its jobs are stored")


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
