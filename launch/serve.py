"""Start the pools and the HTTP server."""

import contextlib

from engine import Engine, StartError
from engine.config import ServerConfig
from engine.http.app import create_app
from engine.http.server import listen, serving
from launch.banner import banner
from launch.flags import Parser, fail
from launch.process import interrupt_once, show_log


def main(argv: list[str] | None = None) -> None:
    parser = Parser("serve", __doc__)
    parser.add_settings(ServerConfig)
    config = parser.settings(ServerConfig, parser.parse(argv))
    show_log()
    interrupt_once()
    try:
        with contextlib.suppress(KeyboardInterrupt):
            serve(config)
    except StartError as error:
        fail(error)


def serve(config: ServerConfig) -> None:
    listener = listen(config.host, config.port)
    host = f"[{config.host}]" if ":" in config.host else config.host
    url = f"http://{host}:{listener.getsockname()[1]}"
    engine = Engine(config=config)
    with serving(create_app(engine, config), listener), engine:
        print(banner(url, engine.status(), is_demo=config.model is None), flush=True)
        engine.crashed.wait()
        fail("the coordinator failed")


if __name__ == "__main__":
    main()
