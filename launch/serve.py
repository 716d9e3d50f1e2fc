"""Start the pools and the HTTP server."""

import socket
from contextlib import ExitStack

from engine.config import ServerConfig
from engine.http.server import listen, serving
from launch.banner import banner
from launch.flags import Parser
from launch.process import as_a_server, default_state_dir, interrupt_once, stay


def main(argv: list[str] | None = None) -> None:
    parser = Parser("serve", __doc__)
    parser.add_settings(ServerConfig)
    config = parser.settings(ServerConfig, parser.parse(argv))
    with as_a_server(config.log_format):
        serve(config)


def serve(config: ServerConfig) -> None:
    listener = None if config.no_http else listen(config)
    port = listener.getsockname()[1] if listener else None
    config = config.model_copy(update={"state_dir": config.state_dir or default_state_dir(port)})
    if config.broker or not listener:
        return _serve_with_broker(config, listener, port)
    # This import comes late, so that a mistake in the flags is reported at once.
    from engine import Engine

    engine = Engine(config=config)
    interrupt_once(then=engine.hurry)
    with engine.opened(), serving(engine, config, listener), engine.running():
        print(banner(config, port, engine.status()), flush=True)
        stay(engine)


def _serve_with_broker(
    config: ServerConfig, listener: socket.socket | None, port: int | None
) -> None:
    """Serve with a broker.

    Requests to this server go through it too, so any engine can take them.
    """
    from engine.broker.consumer.engine import BrokerEngine
    from engine.broker.frontend.front_end import FrontEnd

    default = config.default_model or config.served[0].name
    engine = BrokerEngine(config=config)
    front = FrontEnd(config.model_copy(update={"default_model": default}))

    def hurry() -> None:
        engine.hurry()
        front.hurry()

    interrupt_once(then=hurry)
    with engine.opened(), ExitStack() as stack:
        if listener:
            stack.enter_context(front.opened(engine.folder))
            stack.enter_context(serving(front, config, listener))
            stack.enter_context(front.running())
        else:
            engine.show_life(config.alive_file)
        stack.enter_context(engine.running())
        if listener:
            # Both grace periods run side by side.
            stack.callback(front.wind_down)
            front.wait(front.report())
        print(banner(config, port, engine.status()), flush=True)
        stay(engine, front)


if __name__ == "__main__":
    main()
