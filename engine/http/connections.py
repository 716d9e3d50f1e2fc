"""Refusing connections when file descriptors run out, and dropping clients that do not read."""

import asyncio
import contextlib
import json
import logging
import math
import resource
import socket
import time

from uvicorn.protocols.http.auto import AutoHTTPProtocol

from engine.errors import JobError

log = logging.getLogger(__name__)

SPARE_DESCRIPTORS = 128
"""These are kept for the store, the outputs and Ray, so that running jobs can finish."""
_PROBLEM = "the server has too many connections open; its `ulimit -n` is the limit"
_BODY = json.dumps({"error": JobError("unavailable", _PROBLEM).as_json()}).encode()
_REFUSAL = (
    b"HTTP/1.1 503 Service Unavailable\r\nconnection: close\r\nretry-after: 1\r\n"
    b"content-type: application/json\r\ncontent-length: %d\r\n\r\n%b" % (len(_BODY), _BODY)
)


class ListeningSocket(socket.socket):
    """A listening socket that answers 503 when few file descriptors are left.

    If they ran out, asyncio would leave clients hanging, and log a traceback for each.
    """

    _complained_at = -math.inf

    def accept(self) -> tuple[socket.socket, object]:
        connection, address = super().accept()
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        # The kernel gives out the lowest number that is free.
        if connection.fileno() < limit - min(SPARE_DESCRIPTORS, limit // 4):
            return connection, address
        with connection, contextlib.suppress(OSError):
            connection.send(_REFUSAL, socket.MSG_DONTWAIT)
            # Closing with a request unread would reset the connection, and lose the answer.
            connection.recv(2**16, socket.MSG_DONTWAIT)
        if time.monotonic() - self._complained_at > 60:
            self._complained_at = time.monotonic()
            log.warning("refusing connections, as only %d files may be open (ulimit -n)", limit)
        raise ConnectionAbortedError


class Protocol(AutoHTTPProtocol):  # type: ignore[misc, valid-type]
    """ASGI has no way to drop a connection, so each request's state is given its transport."""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.app_state: dict[str, object] = {**self.app_state, "transport": transport}
        super().connection_made(transport)


def raise_descriptor_limit() -> None:
    """Raise the soft limit. The usual 1,024 only protects programs that call `select`."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 2**16)), hard))
