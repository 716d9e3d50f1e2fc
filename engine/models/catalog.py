"""The models of one engine: from the settings, and those that an admin added.

Added ones are kept in the state folder's `models.json`, as
`{"version": 1, "models": {NAME: SETTINGS}}`. One that has replaced a model of the settings has that
one's source among its own settings, as `instead_of`.
"""

import asyncio
import json
import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dispatch.messages import Stage
from engine.config import Config
from engine.config.model import ModelConfig
from engine.errors import JobError, StartError
from engine.models.embeddings import Embeddings
from engine.models.loras import Loras
from engine.requests.catalog import Catalog, ListedModel, State
from engine.runtime.deployment import Deployment
from engine.store.folder import read_versioned, write_durably
from stages.probe.results import Interface
from stages.recipe import Embedding, Lora

log = logging.getLogger(__name__)

VERSION = 1


@dataclass(eq=False)
class ServedModel(ListedModel):
    loras: Loras = field(kw_only=True)
    embeddings: Embeddings = field(kw_only=True)
    deployment: Deployment | None = None
    replacement: "ServedModel | None" = None
    """It is loading, to take this one's place."""

    @property
    def interface(self) -> Interface | None:
        return self.deployment.probe_results.interface if self.deployment else None

    @property
    def has_previews(self) -> bool:
        return bool(self.deployment and Stage.DECODER in self.deployment.route)

    async def lora_names(self) -> list[str]:
        return sorted(await asyncio.to_thread(self.loras.files))

    async def find_lora(self, name: str) -> Lora:
        return await asyncio.to_thread(self.loras.find, name)

    async def embedding_names(self) -> list[str]:
        return sorted(await asyncio.to_thread(self.embeddings.files)) if self.embeddings else []

    async def find_embeddings(self, text: str) -> list[Embedding]:
        return await asyncio.to_thread(self.embeddings.named_in, text) if self.embeddings else []


class LocalCatalog(Catalog[ServedModel]):
    """Owns this engine's list of models, and `models.json`. It runs on the event loop.

    The first model is the default. A name in the settings hides an added model of the same name,
    unless that has replaced the very source which the settings still give.
    """

    def __init__(self, config: Config, state: Path) -> None:
        self._state = state
        self._file = state / "models.json"
        self._served = {model.name: self.prepare(model) for model in config.served}
        self._given = {
            m.name: "@".join(filter(None, (m.source, m.revision))) for m in config.served
        }
        self.added: dict[str, dict[str, Any]] = read_versioned(self._file, VERSION, "models")
        for name, settings in self.added.items():
            given = self._given.get(name)
            if given in (None, settings.get("instead_of")):
                self._served[name] = model = self._restore(config, name)
                if given:
                    log.info("%s replaced %s, as %s says", model.config.source, given, self._file)

    @property
    def default(self) -> ServedModel:
        return next(iter(self))

    def prepare(self, config: ModelConfig) -> ServedModel:
        return ServedModel(config, loras=Loras(config, self._state), embeddings=Embeddings(config))

    def put(self, model: ServedModel) -> None:
        self._served[model.name] = model

    def pop(self, model: ServedModel) -> None:
        del self._served[model.name]

    def to_remember(self, name: str, settings: dict[str, Any]) -> dict[str, Any]:
        return settings | ({"instead_of": self._given[name]} if name in self._given else {})

    def remember(self, added: dict[str, dict[str, Any]]) -> None:
        """Save the added models. This blocks on the disk, so it is called on another thread."""
        write_durably(self._file, json.dumps({"version": VERSION, "models": added}).encode())
        self.added = added

    def _restore(self, config: Config, name: str) -> ServedModel:
        try:
            own = {key: value for key, value in self.added[name].items() if key != "instead_of"}
            return self.prepare(config.added_model(name, own))
        except (JobError, StartError) as error:
            settings = {"name": name, "source": self.added[name]["model"]}
            bare = self.prepare(ModelConfig.model_validate(settings))
            bare.state, bare.error = State.FAILED, str(error)
            return bare
