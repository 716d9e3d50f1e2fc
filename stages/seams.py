"""Where a pipeline is cut: the calls that are diverted, and how one sample's copy is made.

This is the only module that knows how a `DiffusionPipeline` is put together.
"""

import contextlib
import copy
import functools
import inspect
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import torch
from diffusers import ConfigMixin
from transformers import PreTrainedTokenizerBase

from stages.checkpoint import DENOISER, ENCODER, stage_of


class Seam(Enum):
    ENCODE = auto()
    TOKENIZE = auto()
    DENOISE = auto()
    STEP = auto()
    DECODE = auto()


@dataclass(frozen=True)
class Crossing:
    """A diverted call. `proceed` makes it after all."""

    seam: Seam
    source: str
    owner: Any
    method: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def proceed(self) -> Any:
        return self.method(self.owner, *self.args, **self.kwargs)


on_crossing: ContextVar[Callable[[Crossing], Any]] = ContextVar("on_crossing")
"""Answers diverted calls. Each greenlet has its own; where none is set, calls run as usual."""


class _Seen(Exception):
    """Ends a call that was only made to look at its arguments."""


class Seams:
    """A pipeline whose calls at the seams go to `on_crossing`."""

    def __init__(self, pipeline: Any, device: torch.device) -> None:
        # Pipelines move tensors to wherever a component says that it is, so none may say "meta".
        self._fixed = property(lambda _: device)
        parts = pipeline.components
        self.modules: dict[str, torch.nn.Module] = {}
        for name, part in parts.items():
            if isinstance(part, torch.nn.Module):
                self.add_module(name, part)
        self.tokenizers = {n: p for n, p in parts.items() if isinstance(p, PreTrainedTokenizerBase)}
        for name, tokenizer in self.tokenizers.items():
            _divert(tokenizer, name, {"__call__": Seam.TOKENIZE})
        self._stateful = [
            n for n, p in parts.items() if isinstance(p, ConfigMixin) and n not in self.modules
        ]
        self._take(pipeline)

    def add_module(self, name: str, module: torch.nn.Module) -> None:
        if stage_of(name) == ENCODER:
            methods = {"__call__": Seam.ENCODE}
        elif stage_of(name) == DENOISER:
            methods = {"__call__": Seam.DENOISE}
        else:
            methods = dict.fromkeys(("__call__", "encode", "decode"), Seam.DECODE)
        _divert(module, name, methods, device=self._fixed)
        self.modules[name] = module

    def of(self, pipeline: Any) -> "Seams":
        """For another pipeline that has these modules, and maybe another scheduler."""
        seams = copy.copy(self)
        seams._take(pipeline)
        return seams

    def _take(self, pipeline: Any) -> None:
        self.pipeline = pipeline
        self.parameters = inspect.signature(pipeline.__call__).parameters
        methods = {"encode_prompt": Seam.ENCODE, "_encode_prompt": Seam.ENCODE}
        _divert(pipeline, "pipeline", methods, device=self._fixed, _execution_device=self._fixed)
        if "scheduler" in self._stateful:
            _divert(pipeline.scheduler, "scheduler", {"step": Seam.STEP})

    def copy_for_sample(self) -> tuple[Any, dict[str, Any]]:
        """A pipeline that shares only weights with any other, and its own stateful components."""
        pipeline = copy.copy(self.pipeline)
        stateful = {name: copy.deepcopy(getattr(pipeline, name)) for name in self._stateful}
        vars(pipeline).update(stateful)
        return pipeline, stateful

    def call(self, pipeline: Any, arguments: Mapping[str, Any], generator: torch.Generator) -> Any:
        # A copy, because pipelines write into the lists and dicts that they are given.
        keywords = copy.deepcopy(dict(arguments))
        return pipeline(**{**keywords, "generator": generator, "output_type": "np"})

    def default_size(self, arguments: Mapping[str, Any]) -> tuple[int, int] | None:
        """The width and height that the pipeline has filled in by the time it checks its inputs."""
        pipeline, _ = self.copy_for_sample()
        if not hasattr(pipeline, "check_inputs"):
            return None
        signature = inspect.signature(pipeline.check_inputs)
        seen: dict[str, Any] = {}

        def check_inputs(*args: Any, **kwargs: Any) -> None:
            seen.update(signature.bind(*args, **kwargs).arguments)
            raise _Seen

        pipeline.check_inputs = check_inputs
        with contextlib.suppress(_Seen):
            self.call(pipeline, arguments, torch.Generator())
        return (seen["width"], seen["height"]) if seen.get("width") and seen.get("height") else None

    def settings(self, pipeline: Any) -> dict[str, Any]:
        """The attributes that a sample's call has so far set on its copy, such as its guidance."""
        template = vars(self.pipeline)
        return {
            name: value
            for name, value in vars(pipeline).items()
            if name not in self._stateful and (name not in template or template[name] is not value)
        }


def _divert(owner: Any, name: str, methods: Mapping[str, Seam], **overrides: Any) -> None:
    """Give `owner` a subclass of the same name, so that `isinstance` and signatures still hold."""
    cls = type(owner)
    if "_diverted" in vars(cls):
        return
    overrides["_diverted"] = True

    def diverted(method_name: str, seam: Seam) -> Callable[..., Any]:
        method = getattr(cls, method_name)
        source = name if method_name == "__call__" else f"{name}.{method_name}"

        @functools.wraps(method)
        def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            answer = on_crossing.get(None)
            if answer is None:
                return method(self, *args, **kwargs)
            return answer(Crossing(seam, source, self, method, args, kwargs))

        return call

    for method_name, seam in methods.items():
        if inspect.isfunction(inspect.getattr_static(cls, method_name, None)):
            overrides[method_name] = diverted(method_name, seam)
    subclass = type(cls.__name__, (cls,), {"__module__": cls.__module__, **overrides})
    object.__setattr__(owner, "__class__", subclass)
