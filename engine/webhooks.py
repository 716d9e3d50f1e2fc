"""Posting finished jobs, signed as the Standard Webhooks specification says."""

import asyncio
import base64
import hashlib
import hmac
import json
import logging
import secrets
import time
from collections.abc import Collection
from pathlib import Path

import httpx

from engine.errors import invalid
from engine.store import Row
from engine.store.folder import write_durably

log = logging.getLogger(__name__)

RETRY_SECONDS = (1, 2, 4, 15, 60, 300, 1800)
TIMEOUT_SECONDS = 10
LONGEST_SECONDS = sum(RETRY_SECONDS) + (len(RETRY_SECONDS) + 1) * TIMEOUT_SECONDS


class Webhooks:
    def __init__(self, hosts: Collection[str], secret: str | None, folder: Path) -> None:
        self._hosts = {host.lower() for host in hosts}
        if not hosts:
            return
        if secret is None:
            file = folder / "webhook-secret"
            if not file.exists():
                write_durably(file, b"whsec_" + base64.b64encode(secrets.token_bytes(32)))
            secret = file.read_text()
            log.info("webhooks are signed with the secret in %s", file)
        self._key = base64.b64decode(secret.removeprefix("whsec_"))
        self._tls = httpx.create_ssl_context()
        self._connections = asyncio.Semaphore(64)

    def check(self, text: str) -> None:
        """Parsed by the library that will send it, so that the two cannot disagree on the host."""
        try:
            url = httpx.URL(text)
            if url.scheme not in ("http", "https") or url.userinfo or (url.port or 0) > 65535:
                raise httpx.InvalidURL("")
        except (httpx.InvalidURL, ValueError):
            raise invalid("webhook_url", "must be an http or https URL with no password") from None
        port = url.port or {"http": 80, "https": 443}[url.scheme]
        if not self._hosts & {url.host, f"{url.host}:{port}"}:
            raise invalid("webhook_url", "its host is not allowed on this server (--webhook-host)")

    async def deliver(self, row: Row) -> None:
        """Return once the receiver has answered 2xx, or has had all its chances."""
        url = row.entry.request["webhook_url"]
        body = json.dumps(row.job.as_json(row.entry.base_url)).encode()
        # The same for every try, also after a restart, so that a receiver can drop repeats.
        message_id = "msg_" + hashlib.sha256(repr(row.entry).encode()).hexdigest()[:32]
        for delay in (0, *RETRY_SECONDS):
            await asyncio.sleep(delay)
            try:
                async with self._connections, asyncio.timeout(TIMEOUT_SECONDS):
                    if await self._post(url, message_id, body):
                        return
            except (httpx.HTTPError, httpx.InvalidURL, TimeoutError):
                continue
        log.warning("gave up on the webhook of job %s", row.job.id)

    async def _post(self, url: str, message_id: str, body: bytes) -> bool:
        timestamp = str(int(time.time()))
        digest = hmac.digest(self._key, f"{message_id}.{timestamp}.".encode() + body, "sha256")
        headers = {
            "content-type": "application/json",
            "webhook-id": message_id,
            "webhook-timestamp": timestamp,
            "webhook-signature": f"v1,{base64.b64encode(digest).decode()}",
        }
        # A client each, so that no cookie passes between tenants. The answer's body is not read.
        client = httpx.AsyncClient(verify=self._tls, timeout=None, trust_env=False)
        async with client, client.stream("POST", url, content=body, headers=headers) as answer:
            return answer.is_success
