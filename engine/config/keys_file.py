"""The tenants of `--keys-file`. Only digests of their keys are kept."""

import hashlib
import logging
import re
import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from dispatch.admission.admission import Tenant
from dispatch.admission.quota import Quota
from engine.config.front_end import check_key, check_webhook_secret
from engine.errors import StartError

log = logging.getLogger(__name__)

_PREFIX = "tenant:"
_OF_A_BARE_KEY = re.compile(r"(key:[0-9a-f]{32})?")


class _TenantTable(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    keys: list[Annotated[str, AfterValidator(check_key)]]
    max_priority: int = 0
    max_queued: int | None = Field(None, ge=1)
    models: frozenset[str] | None = None
    adapters: frozenset[str] | None = None
    max_outputs_per_day: int | None = Field(None, ge=0)
    max_device_seconds_per_day: float | None = Field(None, ge=0)
    max_requests_per_minute: int | None = Field(None, ge=1)
    own_loras: int = Field(0, ge=0)
    webhook_secrets: list[Annotated[str, AfterValidator(check_webhook_secret)]] = []


class _Tables(BaseModel):
    model_config = ConfigDict(extra="forbid")

    tenants: dict[str, _TenantTable] = {}


@dataclass(frozen=True)
class Account:
    tenant: Tenant
    digests: frozenset[bytes]
    webhook_secrets: tuple[str, ...] = field(repr=False)


class KeysFile:
    """Owns the file's accounts, and reads them again when it changes. It runs on the event loop."""

    def __init__(self, path: Path | None) -> None:
        self._path = path and path.expanduser()
        self._stamp = self._stamp_now()
        try:
            self._accounts = _read(self._path) if self._path else {}
        except ValueError as error:
            raise StartError(str(error)) from None

    def accounts(self) -> dict[str, Account]:
        """Give them by the names that are stored with their jobs."""
        if self._path and (stamp := self._stamp_now()) != self._stamp:
            self._stamp = stamp
            try:
                self._accounts = _read(self._path)
            except ValueError as error:
                log.error("%s; the keys from before stay in force", error)
        return self._accounts

    def _stamp_now(self) -> tuple[int, ...] | None:
        try:
            found = self._path.stat() if self._path else None
        except OSError:
            return None
        return found and (found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns)


def stored_name(shown: str) -> str:
    """A tenant is shown by its name in the file, or as `key:…` if it is an `--api-key`."""
    return shown if _OF_A_BARE_KEY.fullmatch(shown) else _PREFIX + shown


def shown_name(stored: str) -> str:
    return stored.removeprefix(_PREFIX)


def digest_of_key(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()


def _read(file: Path) -> dict[str, Account]:
    try:
        tenants = _Tables.model_validate(tomllib.loads(file.read_text("utf-8-sig"))).tenants
    except ValidationError as error:
        # The error's own text is not used, because it quotes the input, which may be a key.
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        raise ValueError(f"--keys-file {file}: {where}: {first['msg']}") from None
    except (OSError, ValueError) as error:
        raise ValueError(f"--keys-file {file}: {error}") from None

    accounts, taken = dict[str, Account](), set[bytes]()
    for name, table in tenants.items():
        digests = frozenset(map(_digest_in, table.keys))
        if digests & taken:
            raise ValueError(f"--keys-file {file}: a key of {name} is also another tenant's")
        taken |= digests
        limits = table.max_priority, table.max_queued, table.models, table.adapters
        quota = Quota(**table.model_dump(include={*vars(Quota())}))
        tenant = Tenant(_PREFIX + name, *limits, quota, table.own_loras)
        accounts[tenant.name] = Account(tenant, digests, tuple(table.webhook_secrets))
    return accounts


def _digest_in(key: str) -> bytes:
    hashed = re.fullmatch(r"sha256:([0-9a-fA-F]{64})", key)
    return bytes.fromhex(hashed[1]) if hashed else digest_of_key(key)
