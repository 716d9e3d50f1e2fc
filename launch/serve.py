"""Start the pools and the HTTP server."""

import contextlib
import os
from pathlib import Path

from engine import Engine, StartError
from engine.config import ServerConfig
from engine.engine import SIGNAL_SECONDS
from engine.http.server import listen, serving
from launch.banner import banner
from launch.flags import Parser, fail
from launch.process import interrupt_once, show_log


def main(argv: list[str] | None = None) -> None:
    parser = Parser("serve", __doc__)
    parser.add_settings(ServerConfig)
    config = parser.settings(ServerConfig, parser.parse(argv))
    show_log()
    try:
        with contextlib.suppress(KeyboardInterrupt):
            serve(config)
    except StartError as error:
        fail(error)


def serve(config: ServerConfig) -> None:
    listener = listen(config)
    port = listener.getsockname()[1]
    if config.state_dir is None:
        # One for each port, so that a restart finds its jobs and a second server has its own.
        home = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state")
        config = config.model_copy(update={"state_dir": home / "triptych" / str(port)})
    engine = Engine(config=config)
    interrupt_once(then=engine.hurry)
    with engine.opened(), serving(engine, config, listener), engine.running():
        print(banner(config, port, engine.status()), flush=True)
        while not engine.crashed.wait(SIGNAL_SECONDS):
            pass
        fail(f"the coordinator failed: {engine.failure}; its jobs are stored")


if __name__ == "__main__":
    main()
