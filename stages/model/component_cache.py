"""The components that the models in one process share."""

from collections.abc import Callable, Hashable
from typing import Any
from weakref import WeakValueDictionary

from stages.model.prompt_cache import PromptCache


class ComponentCache:
    """Lets the pipelines of several models share equal modules and one prompt cache's memory.

    It refers to modules weakly, so a module is freed with the last model that uses it. Only the
    thread that loads and runs the models may use it.
    """

    def __init__(self) -> None:
        self._modules: WeakValueDictionary[Hashable, Any] = WeakValueDictionary()
        self._prompts: PromptCache | None = None

    def module(self, key: Hashable, load: Callable[[], Any]) -> Any:
        if (module := self._modules.get(key)) is None:
            module = self._modules[key] = load()
        return module

    def prompt_cache(self, max_bytes: int) -> PromptCache:
        """Give a cache for one more model. The size that the first asked for limits them all."""
        self._prompts = self._prompts.sibling() if self._prompts else PromptCache(max_bytes)
        return self._prompts
