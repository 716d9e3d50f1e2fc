"""The settings that need no model: for keeping jobs, for HTTP, and for a broker."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

import pydantic
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, SecretStr, field_validator


def _without_last_slash(url: str) -> str:
    if not re.fullmatch(r"https?://[^\s/?#]+[^\s?#]*", url):
        raise ValueError("must be like https://example.com or http://localhost:4318")
    return url.rstrip("/")


def must_match(field: str, pattern: str, problem: str) -> Any:
    """Make a validator for a field that holds a text, a secret, a tuple of texts, or None."""

    def check(value: Any) -> Any:
        for item in value if isinstance(value, tuple) else [value]:
            text = item.get_secret_value() if isinstance(item, SecretStr) else item
            if text is not None and not re.fullmatch(pattern, text):
                raise ValueError(problem)
        return value

    return field_validator(field)(check)


BaseUrl = Annotated[str, AfterValidator(_without_last_slash)]


class JobSettings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    max_queue: int = Field(256, ge=1, description="most jobs that wait for their first step")
    max_wait: float = Field(
        3600, gt=0, description="seconds that a job may wait for its first step"
    )
    max_upload_mb: int = Field(
        1024, ge=1, description="most held of bodies being read, and of waiting jobs' pictures"
    )

    state_dir: Path | None = Field(None, description="the folder for stored jobs and their outputs")
    keep_hours: float = Field(168, gt=0, description="how long finished jobs are kept")
    keep_gb: float = Field(10, gt=0, description="how much of them is kept")
    grace: float = Field(25, ge=0, description="seconds that running jobs get when stopping")
    log_prompts: bool = Field(False, description="put each job's prompt in its line of the log")
    webhook_host: tuple[str, ...] = Field((), description="HOST[:PORT] that webhooks may go to")
    webhook_secret: SecretStr | None = Field(
        None, description="whsec_ and base64; without it, one is made in the state folder"
    )

    @field_validator("webhook_secret")
    @classmethod
    def _standard(cls, secret: SecretStr | None) -> SecretStr | None:
        if secret is not None:
            check_webhook_secret(secret.get_secret_value())
        return secret

    _bare_hosts = must_match(
        "webhook_host", r"[\w.:-]+", "must be a host, or host:port, with no scheme or path"
    )

    @property
    def keep(self) -> tuple[float, float]:
        """The limits on finished jobs in the store, in seconds and in bytes."""
        return self.keep_hours * 3600, self.keep_gb * 1e9


class BrokerSettings(BaseModel):
    broker: SecretStr | None = Field(None, description="amqp[s]://USER:PASSWORD@HOST of a RabbitMQ")
    queue_name: str = Field("triptych", description="the start of every name on the broker")
    broker_secret: SecretStr | None = Field(
        None, min_length=1, description="signs messages; without it, the broker's password does"
    )
    database_url: SecretStr | None = Field(
        None, description="postgresql://… of a job store that front ends share"
    )
    output_url: str | None = Field(
        None, min_length=1, description="a folder or s3://BUCKET/PREFIX for that store's outputs"
    )
    default_model: str | None = Field(
        None, description="a front end's; without it, the first that was ever announced"
    )

    @field_validator("broker")
    @classmethod
    def _amqp(cls, url: SecretStr | None) -> SecretStr | None:
        try:
            parts = urlsplit(url.get_secret_value() if url else "")
            sound = parts.scheme in ("amqp", "amqps") and parts.hostname and parts.port != 0
        except ValueError:  # Its text would quote a part of the password.
            sound = False
        # An @ after the host means that a / ? or # in the password has cut it short.
        if url is not None and (not sound or "@" in parts.path + parts.query + parts.fragment):
            raise ValueError("must be amqp[s]://USER:PASSWORD@HOST, with the password URL-encoded")
        return url

    _fits_amqp = must_match(
        "queue_name",
        r"(?!amq$)[A-Za-z0-9_-]{1,60}",
        "must be up to 60 letters, digits and _ -, and not amq",
    )
    _postgres = must_match(
        "database_url",
        r"(?s)postgres(ql)?://.*",
        "must be like postgresql://USER:PASSWORD@HOST/DATABASE",
    )


class FrontEndConfig(BrokerSettings, JobSettings):
    host: str = Field("127.0.0.1", min_length=1, description="the address to listen on")
    port: int = Field(8000, ge=0, le=65535, description="0 takes any free port")
    max_body_mb: int = Field(64, ge=1, description="the largest request body")
    max_file_mb: int = Field(4096, ge=1, description="the largest file that /uploads takes")
    max_lora_mb: int = Field(4096, ge=1, description="the largest LoRA that can be uploaded")
    public_url: BaseUrl | None = Field(
        None, description="where clients reach the server, for links"
    )
    api_key: tuple[SecretStr, ...] = Field((), description="a bearer key, with jobs of its own")
    admin_api_key: tuple[SecretStr, ...] = Field((), description="a key for the admin routes")
    keys_file: Path | None = Field(None, description="a TOML file of tenants and their keys")
    cors_origin: tuple[str, ...] = Field((), description="an origin whose pages may call the API")
    allowed_host: tuple[str, ...] = Field(
        (), description="a further name that clients may reach a server without keys by"
    )
    alive_file: Path | None = Field(None, description="a file that is touched while /live is 200")
    log_format: Literal["text", "json"] = Field("text", description="text or json")
    allow_no_key: bool = Field(False, description="listen beyond loopback without any key")

    @field_validator("api_key", "admin_api_key")
    @classmethod
    def _fit_a_header(cls, keys: tuple[SecretStr, ...]) -> tuple[SecretStr, ...]:
        for key in keys:
            check_key(key.get_secret_value())
        return keys

    @field_validator("allowed_host")
    @classmethod
    def _without_ports(cls, hosts: tuple[str, ...]) -> tuple[str, ...]:
        names = [re.fullmatch(r"(?:https?://)?([\w.-]+)(?::\d+)?/?", h.lower()) for h in hosts]
        if not all(names):
            raise ValueError("must be a name like host.docker.internal")
        return tuple(name[1] for name in names if name)

    @field_validator("cors_origin")
    @classmethod
    def _as_browsers_send_them(cls, origins: tuple[str, ...]) -> tuple[str, ...]:
        origins = tuple(origin.rstrip("/").lower() for origin in origins)
        if not all(re.fullmatch(r"\*|[a-z-]+://[^\s/]+", origin) for origin in origins):
            raise ValueError("must be like https://app.example.com, or *")
        return origins

    @pydantic.model_validator(mode="after")
    def _shares_all_or_nothing(self) -> Self:
        if bool(self.database_url) != bool(self.output_url):
            raise ValueError("--database-url and --output-url go together")
        if self.database_url and not self.broker:
            raise ValueError("--database-url is for front ends, and needs a --broker")
        if self.database_url and self.webhook_host and not self.webhook_secret:
            raise ValueError("front ends that share a store need a --webhook-secret to share too")
        return self


def check_key(key: str) -> str:
    if not re.fullmatch(r"[!-~]+", key):
        raise ValueError("a key must be printable ASCII without spaces, and not empty")
    return key


def check_webhook_secret(secret: str) -> str:
    base64 = r"(?:[A-Za-z0-9+/]{4}){5,}(?:[A-Za-z0-9+/]{3}=|[A-Za-z0-9+/]{2}==)?"
    if not re.fullmatch(f"whsec_{base64}", secret):
        raise ValueError("must be whsec_ followed by the output of `openssl rand -base64 32`")
    return secret
