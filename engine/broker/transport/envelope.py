"""The signed envelope of a message: one line of JSON, and then the message's data."""

import hashlib
import hmac
import json
from collections.abc import Collection
from typing import TypeVar

from pydantic import ValidationError

from engine.broker.transport.messages import Message
from engine.validation import describe

VERSION = 1

M = TypeVar("M", bound=Message)


class Malformed(Exception):
    """A message cannot be trusted or read. The text quotes at most a field's name from it."""


class Envelope:
    """Packs, signs and unpacks messages. It holds only the key, so any thread may use it."""

    def __init__(self, secret: str, queue_name: str) -> None:
        # The key is slow to derive on purpose. The secret may be a password, and anyone who has a
        # signature can test guesses against it.
        salt = f"triptych:{queue_name}".encode()
        self._key = hashlib.scrypt(secret.encode(), salt=salt, n=2**14, r=8, p=1, dklen=32)

    def sign(self, body: bytes) -> str:
        return hmac.digest(self._key, body, "sha256").hex()

    def pack(self, message: Message) -> bytes:
        fields = {"version": VERSION, "type": message.type, **message.model_dump()}
        return b"\n".join((json.dumps(fields).encode(), message.data))

    def unpack(self, body: bytes, signature: object, kinds: Collection[type[M]]) -> M:
        if not hmac.compare_digest(self.sign(body).encode(), str(signature).lower().encode()):
            raise Malformed("its signature is missing or wrong")
        line, _, data = body.partition(b"\n")
        try:
            fields = json.loads(line)
        except (ValueError, RecursionError):
            raise Malformed("its first line is not JSON") from None
        if not isinstance(fields, dict) or fields.get("version") != VERSION:
            raise Malformed(f"version: must be {VERSION}")
        if not (kind := next((kind for kind in kinds if kind.type == fields.get("type")), None)):
            raise Malformed(f"type: must be {' or '.join(kind.type for kind in kinds)}")
        try:
            return kind.model_validate({**fields, "data": data})
        except ValidationError as error:
            raise Malformed(": ".join(describe(error))) from None
