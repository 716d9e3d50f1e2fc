"""What the models in one process have in common."""

from collections.abc import Callable, Hashable
from typing import Any
from weakref import WeakValueDictionary

from stages.model.prompt_cache import PromptCache


class ComponentCache:
    """Each model is a pipeline of its own, made from modules that may be another's too."""

    def __init__(self) -> None:
        self._modules: WeakValueDictionary[Hashable, Any] = WeakValueDictionary()
        self._prompts: PromptCache | None = None

    def module(self, key: Hashable, load: Callable[[], Any]) -> Any:
        if (module := self._modules.get(key)) is None:
            module = self._modules[key] = load()
        return module

    def prompt_cache(self, max_bytes: int) -> PromptCache:
        """The first model's size is for all of them together."""
        self._prompts = self._prompts.sibling() if self._prompts else PromptCache(max_bytes)
        return self._prompts
