"""Intercepting a `ModularPipeline`, which runs blocks over one state instead of calling methods.

Its blocks call the denoiser, the scheduler and the VAE as any pipeline does. What differs is that
a block stands in for `encode_prompt`, that the inputs are declared, and that guidance is a setting
of the guider.
"""

from collections.abc import Iterator, Mapping
from inspect import Parameter
from typing import Any, NamedTuple

import torch
from diffusers.guiders.guider_utils import BaseGuidance
from diffusers.modular_pipelines import LoopSequentialPipelineBlocks

from stages.checkpoint import ENCODER, stage_of
from stages.model.interceptors import CallKind, InterceptedCall, Interceptors, call_handler
from stages.runtime.private import GUIDER_ENABLED, blocks_of
from stages.runtime.subclassing import subclass

_GUIDANCE = "guidance_scale"


class _Output(NamedTuple):
    pixels: Any
    audio: Any


class ModularInterceptors(Interceptors):
    def call(self, pipeline: Any, arguments: Mapping[str, Any], generator: torch.Generator) -> Any:
        keywords = self._keywords(arguments)
        # The pipeline would only warn, and make something that was not asked for.
        if unknown := keywords.keys() - self.parameters.keys():
            raise TypeError(f"this pipeline takes no {min(unknown)}")
        if self._guided and keywords.get(_GUIDANCE) is not None:
            pipeline.guider.guidance_scale = keywords[_GUIDANCE]
        keywords |= self._imposed(arguments, generator)
        state = pipeline(**{name: keywords[name] for name in keywords.keys() & self._declared})
        videos = state.get("videos")
        return _Output(state.get("images") if videos is None else videos, state.get("audio"))

    def default_size(self, arguments: Mapping[str, Any]) -> tuple[int, int] | None:
        width, height = (
            self.parameters[side].default or getattr(self.pipeline, f"default_{side}", None)
            for side in ("width", "height")
        )
        return (width, height) if width and height else None

    def _find_parameters(self) -> Mapping[str, Parameter]:
        declared = [
            (given.name, given.default, given.type_hint)
            for given in blocks_of(self.pipeline).inputs
            if given.name
        ]
        self._declared = {name for name, _, _ in declared}
        scale = getattr(getattr(self.pipeline, "guider", None), _GUIDANCE, None)
        self._guided = scale is not None and _GUIDANCE not in self._declared
        return {
            name: Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=hint)
            for name, default, hint in declared + [(_GUIDANCE, scale, float)] * self._guided
        }

    def _intercept_encoding(self) -> None:
        encoders = {name for name in self.modules if stage_of(name) == ENCODER}
        for path, block in _leaves("blocks", blocks_of(self.pipeline)):
            if isinstance(block, LoopSequentialPipelineBlocks):
                block.set_progress_bar_config(disable=True)
            elif encoders.intersection(block.component_names):
                _intercept_block(path, block)


def _leaves(path: str, block: Any) -> Iterator[tuple[str, Any]]:
    if not block.sub_blocks or isinstance(block, LoopSequentialPipelineBlocks):
        yield path, block
        return
    for name, inner in block.sub_blocks.items():
        yield from _leaves(f"{path}.{name}", inner)


def _intercept_block(path: str, block: Any) -> None:
    """Present the block as a function from its declared inputs to what it changes."""
    run, declared = type(block).__call__, block.inputs

    def call(self: Any, pipeline: Any, state: Any) -> tuple[Any, Any]:
        if (answer := call_handler.get(None)) is None:
            return run(self, pipeline, state)  # type: ignore[no-any-return]
        guiders = {n: p for n, p in pipeline.components.items() if isinstance(p, BaseGuidance)}

        def changes(*_: Any, **__: Any) -> Any:
            before = dict(state.values)
            after = run(self, pipeline, state)[1]
            values = {k: v for k, v in after.values.items() if before.get(k, before) is not v}
            enabled = {name: getattr(g, GUIDER_ENABLED) for name, g in guiders.items()}
            return values, after.kwargs_mapping, enabled

        inputs: dict[str, Any] = {}
        for given in declared:
            names = [given.name] if given.name else state.kwargs_mapping.get(given.kwargs_type, [])
            inputs |= state.get(names)
        # A block asks the guider whether there is a negative prompt to encode.
        conditions = [(g.num_conditions, getattr(g, GUIDER_ENABLED)) for g in guiders.values()]
        intercepted = InterceptedCall(CallKind.ENCODE, path, self, changes, (conditions,), inputs)
        values, groups, enabled = answer(intercepted)
        state.values.update(values)
        for group, names in groups.items():
            known = state.kwargs_mapping.get(group, [])
            state.kwargs_mapping[group] = list(dict.fromkeys(known + names))
        for name, guider in guiders.items():
            setattr(guider, GUIDER_ENABLED, enabled[name])
        return pipeline, state

    subclass(block, __call__=call)
