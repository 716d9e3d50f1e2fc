"""The models of one engine: from the settings, and those that an admin added.

Added ones are kept in the state folder's `models.json`, as
`{"version": 1, "models": {NAME: SETTINGS}}`.
"""

import asyncio
import json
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

VERSION = 1


@dataclass(eq=False)
class ServedModel(ListedModel):
    loras: Loras = field(kw_only=True)
    embeddings: Embeddings = field(kw_only=True)
    deployment: Deployment | None = None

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

    The first model is the default. A name in the settings hides an added model of the same name.
    """

    def __init__(self, config: Config, state: Path) -> None:
        self._state = state
        self._file = state / "models.json"
        self._served = {model.name: self.prepare(model) for model in config.served}
        self.added: dict[str, dict[str, Any]] = read_versioned(self._file, VERSION, "models")
        for name in [name for name in self.added if name not in self._served]:
            self._served[name] = self._restore(config, name)

    @property
    def default(self) -> ServedModel:
        return next(iter(self))

    def prepare(self, config: ModelConfig) -> ServedModel:
        return ServedModel(config, loras=Loras(config, self._state), embeddings=Embeddings(config))

    def put(self, model: ServedModel) -> None:
        self._served[model.name] = model

    def pop(self, model: ServedModel) -> None:
        del self._served[model.name]

    def remember(self, added: dict[str, dict[str, Any]]) -> None:
        """Save the added models. This blocks on the disk, so it is called on another thread."""
        write_durably(self._file, json.dumps({"version": VERSION, "models": added}).encode())
        self.added = added

    def _restore(self, config: Config, name: str) -> ServedModel:
        try:
            return self.prepare(config.added_model(name, self.added[name]))
        except (JobError, StartError) as error:
            settings = {"name": name, "source": self.added[name]["model"]}
            bare = self.prepare(ModelConfig.model_validate(settings))
            bare.state, bare.error = State.FAILED, str(error)
            return bare
