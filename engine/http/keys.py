"""Who a bearer key belongs to. Only digests of keys are kept."""

import hashlib
import hmac
import logging
import re
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, SecretStr, ValidationError

from dispatch.admission.admission import Tenant
from engine.config.front_end import FrontEndConfig, check_key
from engine.errors import StartError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Caller:
    tenant: Tenant
    admin: bool = False


class _TenantTable(BaseModel):
    model_config = ConfigDict(extra="forbid")

    keys: list[Annotated[str, AfterValidator(check_key)]]
    max_priority: int = 0
    max_queued: int | None = Field(None, ge=1)
    models: frozenset[str] | None = None
    adapters: frozenset[str] | None = None


class _KeysFile(BaseModel):
    model_config = ConfigDict(extra="forbid")

    tenants: dict[str, _TenantTable] = {}


class Keys:
    """Owns the table from keys to callers, and reloads the keys file when it changes.

    It runs on the event loop.
    """

    def __init__(self, config: FrontEndConfig) -> None:
        self.required = bool(config.api_key or config.keys_file)
        self._anonymous = Caller(Tenant(), admin=not config.admin_api_key)
        self._fixed = [_own_tenant(key, admin=False) for key in config.api_key]
        self._fixed += [_own_tenant(key, admin=True) for key in config.admin_api_key]
        self._file = config.keys_file and config.keys_file.expanduser()
        self._stamp = self._stamp_of_file()
        try:
            self._from_file = _read(self._file) if self._file else []
        except ValueError as error:
            raise StartError(str(error)) from None

    def identify(self, key: str) -> Caller | None:
        self._reload()
        presented, found = _digest(key), None if self.required else self._anonymous
        # Every entry is compared, each in constant time. The admin's keys come last, so they win if
        # a key is listed twice.
        for digest, caller in (*self._from_file, *self._fixed):
            if hmac.compare_digest(digest, presented):
                found = caller
        return found

    def _reload(self) -> None:
        stamp = self._stamp_of_file()
        if self._file and stamp != self._stamp:
            self._stamp = stamp
            try:
                self._from_file = _read(self._file)
            except ValueError as error:
                log.error("%s; the keys from before stay in force", error)

    def _stamp_of_file(self) -> tuple[int, ...] | None:
        try:
            found = self._file.stat() if self._file else None
        except OSError:
            return None
        return found and (found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns)


def _own_tenant(secret: SecretStr, admin: bool) -> tuple[bytes, Caller]:
    key = secret.get_secret_value()
    # The tenant's name is stored with its jobs, so a slow hash makes the key hard to guess from it.
    name = hashlib.scrypt(key.encode(), salt=b"triptych", n=2**14, r=8, p=1, dklen=16).hex()
    return _digest(key), Caller(Tenant(f"key:{name}"), admin)


def _read(file: Path) -> list[tuple[bytes, Caller]]:
    try:
        tenants = _KeysFile.model_validate(tomllib.loads(file.read_text("utf-8-sig"))).tenants
    except ValidationError as error:
        # The error's own text is not used, because it quotes the input, which may be a key.
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        raise ValueError(f"--keys-file {file}: {where}: {first['msg']}") from None
    except (OSError, ValueError) as error:
        raise ValueError(f"--keys-file {file}: {error}") from None

    callers: dict[bytes, Caller] = {}
    for name, table in tenants.items():
        limits = table.max_priority, table.max_queued, table.models, table.adapters
        caller = Caller(Tenant(f"tenant:{name}", *limits))
        for key in table.keys:
            hashed = re.fullmatch(r"sha256:([0-9a-fA-F]{64})", key)
            digest = bytes.fromhex(hashed[1]) if hashed else _digest(key)
            if callers.setdefault(digest, caller) is not caller:
                raise ValueError(f"--keys-file {file}: a key of {name} is also another tenant's")
    return list(callers.items())


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()
