"""An engine's settings, with their defaults and help texts. The command line is built from them."""

import os
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from dispatch.cluster.sizing import Rules
from dispatch.scheduling.health import PING_SECONDS
from dispatch.scheduling.queues import Order
from engine.config.front_end import BaseUrl, FrontEndConfig, JobSettings, must_match
from engine.config.model import ModelConfig, ModelSettings
from engine.errors import JobError, invalid
from engine.validation import refuse_unknown, validated
from stages import demo

MODEL_NAME = re.compile(r"[\w.-]{1,200}")
_OF_THE_FIRST_MODEL = {
    "base_model",
    "revision",
    "variant",
    "controlnet",
    "component",
    "ip_adapter",
    "image_encoder",
}
_NOT_FOR_ADMINS = {"trust_remote_code", "compile_dir", "allow_pickle"}
"""Each of these settings could let whoever has the admin key run code."""


class Config(JobSettings, ModelSettings):
    """An engine's settings. Those that concern a model apply unless `models` overrides them."""

    model: tuple[str, ...] = Field(
        (), description="[NAME=]FOLDER_OR_HUB_ID, the first as the default; without it, a toy"
    )
    models: dict[str, dict[str, Any]] = Field(
        {}, description='NAME={"SETTING": VALUE}, or a [models.NAME] table in the file'
    )
    idle_timeout: float = Field(300, gt=0, description="seconds until an idle elastic worker stops")
    reserve: int = Field(0, ge=0, description="denoisers of the busiest model that stay longer")
    reserve_timeout: float = Field(3600, gt=0, description="seconds until those stop")
    no_prewarm: bool = Field(False, description="start a sleeping pool only once work waits for it")
    standby: int | None = Field(
        None, ge=0, description="most spare processes; without it 3, and on a cluster none"
    )
    memory_budget: float | None = Field(
        None, gt=0, description="most GB of weights on one device; without it, from its memory"
    )

    executor: Literal["ray", "local"] = Field(
        "ray", description="ray, or local: the same pools as threads of one process"
    )
    ray_address: str | None = Field(
        None, description="HOST:PORT of a Ray head, or auto; without it, a private Ray is started"
    )
    no_fork: bool = Field(False, description="let each worker of a private Ray do its own imports")
    ping_interval: float = Field(
        PING_SECONDS, ge=0.1, description="seconds between a worker's heartbeats; it may miss two"
    )
    stall_timeout: float | None = Field(
        None,
        gt=0,
        description="seconds without progress before a worker is replaced; "
        "without it, from the step times seen",
    )
    start_timeout: float = Field(
        3600, gt=0, description="seconds that a worker gets to download, to load and to warm up"
    )

    order: Order = Field(
        Order.OLDEST, description="among equal priorities: oldest or shortest first"
    )
    timeline_file: Path | None = Field(None, description="a file to log every hand-out to, as JSON")
    otlp_endpoint: BaseUrl | None = Field(
        None, description="http://HOST:4318 of an OpenTelemetry collector, to send traces to"
    )

    c2pa_cert: Path | None = Field(None, description="a PEM chain, to sign outputs for C2PA with")
    c2pa_key: Path | None = Field(None, description="the PEM file of its private key")
    c2pa_timestamp_url: BaseUrl | None = Field(
        None, description="an RFC 3161 authority, so that signatures outlast the certificate"
    )

    @field_validator("model", mode="before")
    @classmethod
    def _one_or_several(cls, value: Any) -> Any:
        several = [value] if isinstance(value, str | os.PathLike) else value or ()
        if not isinstance(several, list | tuple):
            return several
        if "" in several:
            raise ValueError("must not be empty")
        return [os.fspath(one) if isinstance(one, os.PathLike) else one for one in several]

    @model_validator(mode="after")
    def _is_sound(self) -> Self:
        for name, count in Counter(model.name for model in self.served).items():
            if count > 1:
                raise ValueError(f"two models are called {name!r}; give them as NAME=PATH")
        if self.ray_address and self.executor == "local":
            raise ValueError("--ray-address needs --executor ray")
        if bool(self.c2pa_cert) != bool(self.c2pa_key):
            raise ValueError("--c2pa-cert and --c2pa-key go together")
        if self.c2pa_timestamp_url and not self.c2pa_cert:
            raise ValueError("--c2pa-timestamp-url needs a --c2pa-cert")
        for model in self.served:
            if setting := self._needing_ray(model):
                raise ValueError(f"--{setting.replace('_', '-')} needs --executor ray")
        return self

    _a_heads_address = must_match(
        "ray_address",
        r"auto|([\w.-]+|\[[\w:]+\]):\d{1,5}",
        "must be auto, or the head's HOST:PORT, whose port is usually 6379",
    )

    @property
    def served(self) -> list[ModelConfig]:
        sources = [_name_and_source(text) for text in self.model]
        sources += [(name, "") for name in self.models if name not in dict(sources)]
        served: list[ModelConfig] = []
        for name, source in sources or [("demo", str(demo.CHECKPOINT))]:
            own = {**self.models.get(name, {}), **({"model": source} if source else {})}
            try:
                served.append(self._model(name, own, _OF_THE_FIRST_MODEL if served else set()))
            except JobError as error:
                raise ValueError(f"models.{name}.{error}") from None
        return served

    def added_model(self, name: str, settings: Mapping[str, Any]) -> ModelConfig:
        """Build the settings of a model that an admin adds, or raise `JobError`."""
        if not (MODEL_NAME.fullmatch(name) or name in {model.name for model in self.served}):
            raise invalid("name", "must be up to 200 letters, digits and . _ -")
        if name == "default":
            raise invalid("name", "this one always means the first model")
        for key in _NOT_FOR_ADMINS.intersection(map(_spelled, settings)):
            raise invalid(key, "can only be given when the server starts")
        model = self._model(name, settings, {*_OF_THE_FIRST_MODEL, "trust_remote_code"})
        if setting := self._needing_ray(model):
            raise invalid(setting, "needs --executor ray")
        return model

    @property
    def rules(self) -> Rules:
        return Rules(self.idle_timeout, self.reserve, self.reserve_timeout, not self.no_prewarm)

    @property
    def standby_processes(self) -> int:
        """How many spare processes to keep.

        The local executor needs none. On a cluster they would stop Ray from giving nodes back.
        """
        usual = 0 if self.ray_address else 3
        return 0 if self.executor == "local" else usual if self.standby is None else self.standby

    def _needing_ray(self, model: ModelConfig) -> str | None:
        """Name a setting of the model that the local executor cannot honour."""
        names = ("gpus_per_denoiser", "parallel") if self.executor == "local" else ()
        return next((name for name in names if getattr(model, name) != 1), None)

    def _model(self, name: str, table: Mapping[str, Any], not_shared: set[str]) -> ModelConfig:
        own = {_spelled(key): value for key, value in table.items()}
        if not (source := own.pop("model", None)) or not isinstance(source, str | os.PathLike):
            raise invalid("model", "must be given, as a folder or a hub id")
        refuse_unknown(own, ModelSettings)
        if self.default and isinstance(own.get("default"), dict):
            own["default"] = self.default | own["default"]
        given = (self.model_fields_set & ModelSettings.model_fields.keys()) - not_shared
        settings = {key: getattr(self, key) for key in given} | own
        return validated(ModelConfig, {"name": name, "source": os.fspath(source), **settings})


class ServerConfig(FrontEndConfig, Config):
    no_http: bool = Field(False, description="only take jobs from the --broker")

    @model_validator(mode="after")
    def _has_a_way_in(self) -> Self:
        if self.no_http and not self.broker:
            raise ValueError("--no-http needs a --broker to take jobs from")
        return self


def _spelled(key: str) -> str:
    return key.lower().replace("-", "_")


def _name_and_source(text: str) -> tuple[str, str]:
    name, _, source = text.partition("=")
    if source and MODEL_NAME.fullmatch(name):
        return name, source
    folder = Path(text).expanduser()
    return Path(os.path.abspath(folder)).name if folder.exists() else text, text
