"""Posting finished jobs, signed as the Standard Webhooks specification says."""

import asyncio
import base64
import hashlib
import hmac
import itertools
import json
import logging
import random
import secrets
import time
from collections.abc import Awaitable, Callable, Collection
from email.utils import parsedate_to_datetime
from pathlib import Path

import httpx

from engine.config.keys_file import KeysFile
from engine.errors import invalid
from engine.store import Row
from engine.store.folder import write_durably

log = logging.getLogger(__name__)

RETRY_SECONDS = (1, 2, 4, 15, 60, 300, 1800, *(3600 * hours for hours in (2, 5, 10, 14, 20, 24)))
TIMEOUT_SECONDS = 10
LONGEST_SECONDS = sum(RETRY_SECONDS) + (len(RETRY_SECONDS) + 1) * TIMEOUT_SECONDS
TAKEOVER_SECONDS = 2400
"""After this long, any front end that shares the store tries too."""
JITTER = 0.1


class Webhooks:
    def __init__(
        self, hosts: Collection[str], secret: str | None, folder: Path, keys: Path | None = None
    ) -> None:
        """`secret` is for the tenants that have none of their own in the keys file."""
        self._hosts = {host.lower() for host in hosts}
        if not hosts:
            return
        if secret is None:
            file = folder / "webhook-secret"
            if not file.exists():
                write_durably(file, b"whsec_" + base64.b64encode(secrets.token_bytes(32)))
            secret = file.read_text()
            log.info("webhooks are signed with the secret in %s", file)
        self._secret, self._keys = secret, KeysFile(keys)
        self._tls = httpx.create_ssl_context()
        self._connections = asyncio.Semaphore(64)

    def check(self, text: str) -> None:
        """The library that sends the webhook parses it, so the two cannot disagree on the host."""
        try:
            url = httpx.URL(text)
            if url.scheme not in ("http", "https") or url.userinfo or (url.port or 0) > 65535:
                raise httpx.InvalidURL("")
        except (httpx.InvalidURL, ValueError):
            raise invalid("webhook_url", "must be an http or https URL with no password") from None
        port = url.port or {"http": 80, "https": 443}[url.scheme]
        if not self._hosts & {url.host, f"{url.host}:{port}"}:
            raise invalid("webhook_url", "its host is not allowed on this server (--webhook-host)")

    async def deliver(
        self, row: Row, is_settled: Callable[[Row], Awaitable[bool]] | None = None
    ) -> None:
        """Return once the receiver has answered 2xx or 410, or has had all its chances."""
        url = row.entry.request["webhook_url"]
        body = json.dumps(row.job.as_json(row.entry.base_url)).encode()
        # The id is the same for every try, also after a restart, so a receiver can drop repeats.
        message_id = "msg_" + hashlib.sha256(repr(row.entry).encode()).hexdigest()[:32]
        # After a restart, the schedule goes on from where it had come to.
        age, due = time.time() - (row.ended_at or time.time()), itertools.accumulate(RETRY_SECONDS)
        delays = [delay for delay, at in zip(RETRY_SECONDS, due, strict=True) if at > age]
        asked = 0.0
        for delay in (0, *delays):
            await asyncio.sleep(max(delay * random.uniform(1, 1 + JITTER), asked))
            if delay and is_settled and await is_settled(row):
                return
            try:
                async with self._connections, asyncio.timeout(TIMEOUT_SECONDS):
                    answer = await self._post(url, message_id, body, row.entry.id.tenant)
            except (httpx.HTTPError, httpx.InvalidURL, TimeoutError):
                asked = 0
                continue
            if answer.is_success or answer.status_code == 410:
                return
            asked = min(_seconds_in(answer.headers.get("retry-after", "")), RETRY_SECONDS[-1])
        log.warning("gave up on the webhook of job %s", row.job.id)

    async def _post(self, url: str, message_id: str, body: bytes, tenant: str) -> httpx.Response:
        timestamp = str(int(time.time()))
        # Each try has the secrets that are in force by then, and a signature for each of them.
        account = self._keys.accounts().get(tenant)
        own = (account and account.webhook_secrets) or [self._secret]
        keys = (base64.b64decode(secret.removeprefix("whsec_")) for secret in own)
        signed = f"{message_id}.{timestamp}.".encode() + body
        digests = (base64.b64encode(hmac.digest(key, signed, "sha256")).decode() for key in keys)
        headers = {
            "content-type": "application/json",
            "webhook-id": message_id,
            "webhook-timestamp": timestamp,
            "webhook-signature": " ".join(f"v1,{digest}" for digest in digests),
        }
        # Each post has its own client, so no cookie passes between tenants. No body is read.
        client = httpx.AsyncClient(verify=self._tls, timeout=None, trust_env=False)
        async with client, client.stream("POST", url, content=body, headers=headers) as answer:
            return answer


def _seconds_in(retry_after: str) -> float:
    """The header holds a number of seconds or a date."""
    try:
        if retry_after.isdecimal():
            return float(retry_after)
        return parsedate_to_datetime(retry_after).timestamp() - time.time()
    except (ValueError, OverflowError):
        return 0
