"""Where a pipeline is cut: the calls that are intercepted, and how a sample's copy is made.

This is the only module that knows how a `DiffusionPipeline` is put together. `stages.model.modular`
says what differs in a `ModularPipeline`.
"""

import contextlib
import copy
import functools
import inspect
import re
import sys
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import torch
from diffusers import ConfigMixin, DiffusionPipeline, ModelMixin
from diffusers.utils.torch_utils import get_module_execution_device
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from stages.checkpoint import DENOISER, ENCODER, stage_of
from stages.media.inputs import with_tensors
from stages.runtime.private import EXECUTION_DEVICE, GET_EXECUTION_DEVICE, INNER_ENCODE
from stages.runtime.subclassing import is_overridden, is_scheduler, subclass

_ENCODING = re.compile(r"_?encode_(?!\w*vae)\w*(prompt|text|image)\w*")
"""A pipeline's methods with these names are recorded as a whole.

Any other method runs on every stage, and its calls of encoder modules are recorded instead.
"""


class CallKind(Enum):
    ENCODE = auto()
    TOKENIZE = auto()
    DENOISE = auto()
    PLAN = auto()
    STEP = auto()
    DECODE = auto()


@dataclass(frozen=True)
class InterceptedCall:
    """A call that was intercepted before it ran. `proceed` makes the original call."""

    kind: CallKind
    source: str
    owner: Any
    method: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def inputs(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return self.args, self.kwargs

    def by_name(self) -> dict[str, Any]:
        """Give the arguments by the names of the method's parameters."""
        return inspect.signature(self.method).bind(self.owner, *self.args, **self.kwargs).arguments

    def proceed(self) -> Any:
        return self.method(self.owner, *self.args, **self.kwargs)


call_handler: ContextVar[Callable[[InterceptedCall], Any]] = ContextVar("call_handler")
"""This answers intercepted calls. Each greenlet has its own, and without one calls run as usual."""


class _Seen(Exception):
    """Ends a call that was only made to look at its arguments."""


class Interceptors:
    """Owns a pipeline whose encoding, denoising, scheduler and VAE calls go to `call_handler`.

    That pipeline is only a template: each sample runs on a copy from `copy_for_sample`, on the
    thread that runs the model. Any thread may derive another pipeline with `of`.
    """

    def __init__(self, pipeline: Any, device: torch.device) -> None:
        # Pipelines move tensors to wherever a component says that it is, so none may say "meta".
        self._device, self._fixed = device, property(lambda _: device)
        parts = pipeline.components
        self.modules: dict[str, torch.nn.Module] = {}
        for name, part in parts.items():
            if isinstance(part, torch.nn.Module):
                self.add_module(name, part)
        self.tokenizers = {n: p for n, p in parts.items() if isinstance(p, PreTrainedTokenizerBase)}
        for name, tokenizer in self.tokenizers.items():
            _intercept(tokenizer, name, {"__call__": CallKind.TOKENIZE})
        self._take(pipeline)

    def add_module(self, name: str, module: torch.nn.Module) -> None:
        if stage_of(name) == ENCODER:
            methods = dict.fromkeys(["__call__", "generate", *_extras(module)], CallKind.ENCODE)
            # Some pipelines call a part of an encoder, such as its vision tower.
            for own, part in module.named_children():
                _intercept(part, f"{name}.{own}", {"__call__": CallKind.ENCODE})
            # Transformers 5 took this level out of CLIP, and `clip_skip` still goes through it.
            if hasattr(module, "final_layer_norm") and not hasattr(module, "text_model"):
                subclass(module, text_model=property(_itself_within_a_sample))
            # Some pipelines move an encoder to the device before use, which fails without weights.
            if any(weight.is_meta for weight in module.parameters()):
                subclass(module, to=lambda self, *_, **__: self)
        elif stage_of(name) == DENOISER:
            methods = {"__call__": CallKind.DENOISE}
        else:
            methods = dict.fromkeys(("__call__", "decode"), CallKind.DECODE)
            methods |= dict.fromkeys(("encode", INNER_ENCODE), CallKind.ENCODE)
        _intercept(module, name, methods, device=self._fixed)
        self.modules[name] = module

    def of(self, pipeline: Any) -> "Interceptors":
        """Intercept a derived pipeline, which has the same modules and maybe another scheduler."""
        interceptors = copy.copy(self)
        interceptors._take(pipeline)
        return interceptors

    def _take(self, pipeline: Any) -> None:
        self.pipeline = pipeline
        self.parts = {name: part for name, part in pipeline.components.items() if part is not None}
        # Diffusers does not count a scheduler that is optional in the constructor as a component.
        attributes = (item for item in vars(pipeline).items() if isinstance(item[1], ConfigMixin))
        self.parts |= {name: part for name, part in attributes if is_scheduler(part)}
        self.parameters = self._find_parameters()
        self._intercept_encoding()
        subclass(pipeline, device=self._fixed, **{EXECUTION_DEVICE: self._fixed})
        if hasattr(pipeline, GET_EXECUTION_DEVICE):
            subclass(pipeline, **{GET_EXECUTION_DEVICE: self._fixed.fget})
        for base in type(pipeline).__mro__:
            names = getattr(sys.modules.get(base.__module__), "__dict__", {})
            if (
                names.get(name := get_module_execution_device.__name__)
                is get_module_execution_device
            ):
                names[name] = _execution_device
        self._inner = [n for n, v in vars(pipeline).items() if isinstance(v, DiffusionPipeline)]
        self._stateful = []
        for name, part in self.parts.items():
            if isinstance(part, torch.nn.Module):
                # A module that is not intercepted by now only wraps others, such as several
                # ControlNets.
                subclass(part, device=self._fixed)
            elif isinstance(part, ConfigMixin):
                self._stateful.append(name)
                if is_scheduler(part):
                    _intercept(part, name, {"set_timesteps": CallKind.PLAN, "step": CallKind.STEP})

    def _find_parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.pipeline.__call__).parameters

    def _intercept_encoding(self) -> None:
        names = filter(_ENCODING.fullmatch, dir(type(self.pipeline)))
        _intercept(self.pipeline, "pipeline", dict.fromkeys(names, CallKind.ENCODE))

    def copy_for_sample(self) -> tuple[Any, dict[str, Any]]:
        """Give a copy of the pipeline that shares only weights, and its stateful components."""
        pipeline = copy.copy(self.pipeline)
        stateful = {name: copy.deepcopy(self.parts[name]) for name in self._stateful}
        vars(pipeline).update(stateful)
        # A combined pipeline hands its components on to others, and calls those.
        for name in self._inner:
            own = {id(self.parts[key]): part for key, part in stateful.items()}
            inner = vars(pipeline)[name] = copy.copy(vars(pipeline)[name])
            vars(inner).update({k: own[id(v)] for k, v in vars(inner).items() if id(v) in own})
        return pipeline, stateful

    def call(self, pipeline: Any, arguments: Mapping[str, Any], generator: torch.Generator) -> Any:
        return pipeline(**self._keywords(arguments) | self._imposed(arguments, generator))

    def call_for_latents(
        self, pipeline: Any, arguments: Mapping[str, Any], generator: torch.Generator
    ) -> Any:
        return pipeline(**self._keywords(arguments), generator=generator, output_type="latent")

    def _imposed(self, arguments: Mapping[str, Any], generator: torch.Generator) -> dict[str, Any]:
        """Give the keywords that a request cannot choose."""
        # A pipeline can paste the part that it has cropped back in only with PIL images.
        output_type = "np" if arguments.get("padding_mask_crop") is None else "pil"
        return {"generator": generator, "output_type": output_type}

    def _keywords(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Copy the arguments, as pipelines write into them, and restore tuples that JSON lost."""
        keywords = with_tensors(copy.deepcopy(dict(arguments)), self.pipeline, self._device)
        for name, value in keywords.items():
            if isinstance(value, list) and (parameter := self.parameters.get(name)):
                kinds = f"{parameter.annotation} {type(parameter.default).__name__}".lower()
                if "tuple" in kinds and "list" not in kinds:
                    keywords[name] = tuple(value)
        return keywords

    def default_size(self, arguments: Mapping[str, Any]) -> tuple[int, int] | None:
        """Give the width and height that the pipeline has chosen when it checks its inputs."""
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
        """Give the attributes that a sample has so far set on its copy, such as its guidance."""
        template, copied = vars(self.pipeline), (*self._stateful, *self._inner)
        return {
            name: value
            for name, value in vars(pipeline).items()
            if name not in copied and (name not in template or template[name] is not value)
        }


def _execution_device(module: Any) -> Any:
    """Diffusers would look through every layer for offloading hooks, on each stage of a sample."""
    return module.device if is_overridden(module, "device") else get_module_execution_device(module)


def _itself_within_a_sample(module: torch.nn.Module) -> torch.nn.Module:
    """Outside a sample `text_model` must stay absent, since LoRA loaders name layers by it."""
    if call_handler.get(None) is None:
        raise AttributeError("text_model")
    return module


def _extras(module: torch.nn.Module) -> list[str]:
    """Name the methods that the class adds besides `forward`, such as `get_text_features`."""
    names = (name for name in vars(type(module)) if not name.startswith("_"))
    return [n for n in names if not hasattr(PreTrainedModel, n) and not hasattr(ModelMixin, n)]


def _intercept(owner: Any, name: str, methods: Mapping[str, CallKind], **overrides: Any) -> None:
    cls = type(owner)

    def interceptor(method_name: str, kind: CallKind) -> Callable[..., Any]:
        method = getattr(cls, method_name)
        source = name if method_name == "__call__" else f"{name}.{method_name}"

        @functools.wraps(method)
        def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            answer = call_handler.get(None)
            if answer is None:
                return method(self, *args, **kwargs)
            return answer(InterceptedCall(kind, source, self, method, args, kwargs))

        return call

    for method_name, kind in methods.items():
        if inspect.isfunction(inspect.getattr_static(cls, method_name, None)):
            overrides[method_name] = interceptor(method_name, kind)
    subclass(owner, **overrides)
