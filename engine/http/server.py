"""Listening for HTTP."""

import asyncio
import socket
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn

from engine.config.front_end import FrontEndConfig
from engine.errors import StartError
from engine.http.app import create_app
from engine.http.connections import ListeningSocket, Protocol, raise_descriptor_limit
from engine.http.guard import is_loopback
from engine.http.keys import Keys
from engine.service import Service

KEEP_ALIVE_SECONDS = 75
"""Load balancers reuse a connection for 60 s, and answer 502 if it closes under them."""

# Connections inherit these from the listening socket.
_TCP_OPTIONS = {
    # Without this, an answer's body waits 40 ms behind its headers.
    "TCP_NODELAY": 1,
    # The kernel would otherwise hold megabytes for a client that has stopped reading.
    "TCP_NOTSENT_LOWAT": 16384,
    # The kernel would also keep that connection for ever. The value is in milliseconds.
    "TCP_USER_TIMEOUT": 120_000,
}


def listen(config: FrontEndConfig) -> socket.socket:
    """Open the port. This comes first, so that a port in use is reported before anything loads."""
    host, port = config.host, config.port
    if not (is_loopback(host) or config.api_key or config.keys_file or config.allow_no_key):
        raise StartError(f"--host {host} is open to others: give --api-key, or --allow-no-key")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        reason = str(error.strerror).partition(" (while")[0]
        problem = f"cannot listen on {host}:{port}: {reason}; see --host and --port"
        raise StartError(problem) from None
    for name, value in _TCP_OPTIONS.items():
        if hasattr(socket, name):
            listener.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    raise_descriptor_limit()
    return ListeningSocket(fileno=listener.detach())


@contextmanager
def serving(service: Service, config: FrontEndConfig, listener: socket.socket) -> Iterator[None]:
    """Serve on an open service's event loop, which leaves signals to the main thread."""
    app = create_app(service, config, Keys(config))
    settings = uvicorn.Config(
        app,
        log_config=None,
        access_log=False,
        lifespan="off",
        http=Protocol,
        ws="none",
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=3,
    )
    server = uvicorn.Server(settings)

    async def start() -> asyncio.Task[None]:
        return asyncio.create_task(server.serve([listener]))

    async def stop() -> None:
        server.should_exit = True
        await task

    service.show_life(config.alive_file)
    task = service.wait(start())
    try:
        yield
    finally:
        service.wait(stop())
