"""Who a bearer key belongs to. Only digests of keys are kept."""

import hashlib
import hmac
from dataclasses import dataclass

from pydantic import SecretStr

from dispatch.admission.admission import Tenant
from engine.config.front_end import FrontEndConfig
from engine.config.keys_file import KeysFile, digest_of_key


@dataclass(frozen=True)
class Caller:
    tenant: Tenant
    admin: bool = False


class Keys:
    """Finds the caller among the flags' keys and the keys file's. It runs on the event loop."""

    def __init__(self, config: FrontEndConfig) -> None:
        self.required = bool(config.api_key or config.keys_file)
        self.file = KeysFile(config.keys_file)
        self._anonymous = Caller(Tenant(), admin=not config.admin_api_key)
        self._fixed = [_own_tenant(key, admin=False) for key in config.api_key]
        self._fixed += [_own_tenant(key, admin=True) for key in config.admin_api_key]

    def identify(self, key: str) -> Caller | None:
        presented, found = digest_of_key(key), None if self.required else self._anonymous
        # Every entry is compared, each in constant time. The admin's keys come last, so they win if
        # a key is listed twice.
        for account in self.file.accounts().values():
            for digest in account.digests:
                if hmac.compare_digest(digest, presented):
                    found = Caller(account.tenant)
        for digest, caller in self._fixed:
            if hmac.compare_digest(digest, presented):
                found = caller
        return found


def _own_tenant(secret: SecretStr, admin: bool) -> tuple[bytes, Caller]:
    key = secret.get_secret_value()
    # The tenant's name is stored with its jobs, so a slow hash makes the key hard to guess from it.
    name = hashlib.scrypt(key.encode(), salt=b"triptych", n=2**14, r=8, p=1, dklen=16).hex()
    return digest_of_key(key), Caller(Tenant(f"key:{name}"), admin)
