"""Serve HTTP, and leave the work to the engines at a broker."""

from contextlib import closing

from engine.config.front_end import FrontEndConfig
from engine.http.server import listen, serving
from engine.store.folder import StateFolder
from launch.banner import front_end_banner
from launch.flags import Parser
from launch.process import as_a_server, default_state_dir, interrupt_once, stay


def main(argv: list[str] | None = None) -> None:
    parser = Parser("frontend", __doc__)
    parser.add_settings(FrontEndConfig)
    config = parser.settings(FrontEndConfig, parser.parse(argv))
    if not config.broker:
        parser.error("--broker: is needed, like amqp://USER:PASSWORD@HOST")
    with as_a_server(config.log_format):
        serve(config)


def serve(config: FrontEndConfig) -> None:
    from engine.broker.frontend.front_end import FrontEnd

    listener = listen(config)
    port, front = listener.getsockname()[1], FrontEnd(config)
    interrupt_once(then=front.hurry)
    with (
        closing(StateFolder(config.state_dir or default_state_dir(port))) as folder,
        front.opened(folder),
        serving(front, config, listener),
        front.running(),
    ):
        print(front_end_banner(config, port, front.connection.where, folder.path), flush=True)
        stay(front)


if __name__ == "__main__":
    main()
