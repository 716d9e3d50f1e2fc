"""The models that requests can name: from the settings, and those that an admin added.

Added ones are kept in the state folder's `models.json`, as
`{"version": 1, "models": {NAME: SETTINGS}}`.
"""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any

from engine.config import Config
from engine.deployment import Deployment
from engine.errors import JobError, StartError
from engine.loras import Loras
from engine.model_config import ModelConfig
from engine.request import Request, suggest
from engine.store.folder import read_versioned, write_durably
from stages.findings import Interface

VERSION = 1
DEFAULT_NAMES = re.compile(r"default|dall-e-\d|(gpt-image|chatgpt-image|sora)-[\w.-]+")


class State(StrEnum):
    LOADING = "loading"
    READY = "ready"
    FAILED = "failed"
    REMOVING = "removing"


@dataclass(eq=False)
class Served:
    config: ModelConfig
    loras: Loras
    state: State = State.LOADING
    error: str | None = None
    deployment: Deployment | None = None

    @property
    def name(self) -> str:
        return self.config.name

    @property
    def interface(self) -> Interface | None:
        return self.deployment.findings.interface if self.deployment else None

    def require_ready(self) -> Interface:
        if self.state is State.READY and self.interface:
            return self.interface
        if self.state is State.LOADING:
            raise JobError("unavailable", f"the model {self.name!r} is loading", retry_after=5)
        problem = f"failed to load: {self.error}" if self.error else "is being removed"
        raise JobError("unavailable", f"the model {self.name!r} {problem}")


class Catalog:
    """The first model is the default. A name in the settings hides one that was added."""

    def __init__(self, config: Config, state: Path) -> None:
        self._state = state
        self._file = state / "models.json"
        self._served = {model.name: self.prepare(model) for model in config.served}
        self.added: dict[str, dict[str, Any]] = read_versioned(self._file, VERSION, "models")
        for name in [name for name in self.added if name not in self._served]:
            self._served[name] = self._restore(config, name)

    def __iter__(self) -> Iterator[Served]:
        return iter(list(self._served.values()))

    @property
    def default(self) -> Served:
        return next(iter(self._served.values()))

    def get(self, name: str) -> Served | None:
        return self._served.get(name)

    def find(self, asked: str | None) -> Served:
        """By its name, by one of the default's, or by its folder or hub id."""
        if asked in self._served:
            return self._served[asked]
        if asked is None or DEFAULT_NAMES.fullmatch(asked):
            return self.default
        if found := next((model for model in self if model.config.source == asked), None):
            return found
        hint = suggest(asked, self._served) or "; /v1/models lists them"
        raise JobError("model_not_found", f"model: there is none by this name{hint}", "model")

    def named_in(self, fields: Any) -> Served:
        """For fields that are not checked yet. A `model` that is no text is refused later."""
        asked = fields.get("model") if isinstance(fields, Mapping) else None
        return self.find(asked if isinstance(asked, str) else None)

    def parse(self, fields: Any) -> Request:
        return Request.parse(fields, self.named_in(fields).config.default)

    def prepare(self, config: ModelConfig) -> Served:
        return Served(config, Loras(config, self._state))

    def put(self, model: Served) -> None:
        self._served[model.name] = model

    def pop(self, model: Served) -> None:
        del self._served[model.name]

    def remember(self, added: dict[str, dict[str, Any]]) -> None:
        """It blocks."""
        write_durably(self._file, json.dumps({"version": VERSION, "models": added}).encode())
        self.added = added

    def _restore(self, config: Config, name: str) -> Served:
        try:
            return self.prepare(config.added_model(name, self.added[name]))
        except (JobError, StartError) as error:
            settings = {"name": name, "source": self.added[name]["model"]}
            bare = self.prepare(ModelConfig.model_validate(settings))
            bare.state, bare.error = State.FAILED, str(error)
            return bare
