"""Who may call which route. A new route needs a key unless it is listed here."""

import base64
import contextlib
import ipaddress
import re
import socket
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from engine.config.front_end import FrontEndConfig
from engine.errors import JobError
from engine.http.exchange import error_response
from engine.http.keys import Caller, Keys

_NEEDS_NO_KEY = re.compile(
    r"/|/health|/live|/docs|/openapi\.json|/(files|console|static-offline-docs)/[^/]+"
)
_ADMIN = re.compile(r"/(pools|workers|models|tenants)(/.*)?", re.DOTALL)
_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9_.-]+))(?::\d+)?")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")


def _key_in(authorization: str, path: str) -> str:
    """AUTOMATIC1111's clients can only send a name and a password, of which that is the key."""
    scheme, _, value = authorization.partition(" ")
    if scheme.lower() == "basic" and path.startswith("/sdapi/"):
        with contextlib.suppress(ValueError):
            name, colon, password = base64.b64decode(value).decode().partition(":")
            return password if colon else name
    return value.strip() if scheme.lower() == "bearer" else ""


class Guard:
    """Checks each request's host, origin and key before the router sees it.

    It puts the caller's tenant into the request's state, and runs on the event loop.
    """

    def __init__(self, app: ASGIApp, config: FrontEndConfig, keys: Keys) -> None:
        self._app = app
        self._config = config
        self._keys = keys
        self._public = urlsplit((config.public_url or "").lower())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        try:
            self._check_host(headers.get("host", "").lower())
            if scope["method"] not in ("GET", "HEAD"):
                self._check_origin(headers)
            if not _NEEDS_NO_KEY.fullmatch(scope["path"]):
                scope.setdefault("state", {}).update(vars(self._identify(scope, headers)))
        except JobError as error:
            await error_response(error)(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    def _identify(self, scope: Scope, headers: Headers) -> Caller:
        caller = self._keys.identify(_key_in(headers.get("authorization", ""), scope["path"]))
        if caller is None:
            raise JobError("unauthorized", "send a valid key as `Authorization: Bearer KEY`")
        if _ADMIN.fullmatch(scope["path"]) and not caller.admin:
            raise JobError("forbidden", "this route needs the admin key (--admin-api-key)")
        return caller

    def _check_host(self, header: str) -> None:
        """Refuse unknown host names on a server without keys.

        Otherwise a web page could point its own domain at this server (DNS rebinding) and be let
        in.
        """
        parts = _HOST.fullmatch(header)
        if not parts and header:
            raise JobError("invalid_request", "the Host header is malformed")
        if not parts or self._keys.required:
            return
        host = parts[1] or parts[2]
        known = self._config.host.lower(), self._public.hostname, *self._config.allowed_host
        if is_loopback(host) or host in known:
            return
        is_address = parts[1] or re.fullmatch(r"[\d.]+", host)
        is_this_machine = is_address or host == socket.gethostname().lower()
        if is_loopback(self._config.host) or not is_this_machine:
            advice = f"pass --allowed-host {host[:253]}, set --public-url to it"
            raise JobError("forbidden", f"unknown Host; {advice}, or use --api-key")

    def _check_origin(self, headers: Headers) -> None:
        """Refuse foreign pages. CORS alone is not enough, as browsers send simple POSTs unasked."""
        origin = headers.get("origin")
        if origin is None or {origin.lower(), "*"} & set(self._config.cors_origin):
            return
        own = {headers.get("host", "").lower(), self._public.netloc} - {""}
        if origin.lower().partition("://")[2] not in own:
            raise JobError("forbidden", "pages from this origin are not allowed (--cors-origin)")
