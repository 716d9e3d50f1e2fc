"""The models that requests can name, whether they run here or beyond a broker."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Generic, TypeVar

from engine.config.model import ModelConfig
from engine.errors import JobError
from engine.requests.inheritance import with_defaults
from engine.requests.request import Request, blaming_phase
from engine.validation import suggest
from stages.probe.results import Interface
from stages.recipe import Embedding, Lora

DEFAULT_NAMES = re.compile(r"default|dall-e-\d|(gpt-image|chatgpt-image|sora)-[\w.-]+")


class State(StrEnum):
    LOADING = "loading"
    READY = "ready"
    FAILED = "failed"
    REMOVING = "removing"


@dataclass(eq=False)
class ListedModel(ABC):
    config: ModelConfig
    state: State = State.LOADING
    error: str | None = None

    @property
    def name(self) -> str:
        return self.config.name

    @property
    @abstractmethod
    def interface(self) -> Interface | None: ...

    @property
    @abstractmethod
    def has_previews(self) -> bool: ...

    @abstractmethod
    async def lora_names(self) -> list[str]: ...

    @abstractmethod
    async def find_lora(self, name: str) -> Lora: ...

    @abstractmethod
    async def embedding_names(self) -> list[str]: ...

    async def find_embeddings(self, text: str) -> list[Embedding]:
        """Find those that the text names. Only an engine needs them, and not a front end."""
        return []

    async def adapter_names(self, field: str) -> list[str]:
        if field == "lora":
            return await self.lora_names()
        return [name for name, _ in self.config.named(field)]

    def require_ready(self) -> Interface:
        if self.state is State.READY and self.interface:
            return self.interface
        if self.state is State.LOADING:
            raise JobError("unavailable", f"the model {self.name!r} is loading", retry_after=5)
        problem = f"failed to load: {self.error}" if self.error else "is being removed"
        raise JobError("unavailable", f"the model {self.name!r} {problem}")


M = TypeVar("M", bound=ListedModel, covariant=True)


class Catalog(ABC, Generic[M]):
    """Looks up models by name. It runs on the event loop, and its subclasses keep the list."""

    _served: dict[str, M]

    def __iter__(self) -> Iterator[M]:
        return iter(list(self._served.values()))

    @property
    @abstractmethod
    def default(self) -> M: ...

    def get(self, name: str) -> M | None:
        return self._served.get(name)

    def find(self, asked: str | None) -> M:
        """Find a model by its name, by an alias of the default, or by its folder or hub id."""
        if asked in self._served:
            return self._served[asked]
        if asked is None or DEFAULT_NAMES.fullmatch(asked):
            return self.default
        if found := next((model for model in self if model.config.source == asked), None):
            return found
        hint = suggest(asked, self._served) or "; /v1/models lists them"
        raise JobError("model_not_found", f"model: there is none by this name{hint}", "model")

    def named_in(self, fields: Any) -> M:
        """Find the model in unchecked fields. A `model` that is not a string is refused later."""
        asked = fields.get("model") if isinstance(fields, Mapping) else None
        return self.find(asked if isinstance(asked, str) else None)

    def ends_in_a_video(self, request: Request) -> bool:
        """Say whether the request has further phases, of which the last makes no picture."""
        if not request.then:
            return False
        interface = self.find(request.then[-1].get("model") or request.model).require_ready()
        return interface.makes != "images" and request.then[-1].get("num_frames") != 1

    def require_together(self, names: set[str]) -> None:
        """Raise `JobError` unless one job can use all these models."""
        for name in names:
            self.find(name).require_ready()

    def parse(self, fields: Any, defaults: Mapping[str, Any] | None = None) -> Request:
        """`defaults` stand for those of the request's own model. Each phase gets its model's."""
        defaults = self.named_in(fields).config.default if defaults is None else defaults
        request = Request.parse(fields, defaults)
        if not request.then:
            return request
        phases = []
        for number, phase in enumerate(request.then, 1):
            with blaming_phase(number):
                named = self.find(phase["model"]) if phase.get("model") else None
            own = named.config.default if named else defaults
            phase = {**phase, "model": named.name} if named else phase
            phases.append(with_defaults(phase, fields, defaults, own))
        return Request.parse({**fields, "then": phases}, defaults)
