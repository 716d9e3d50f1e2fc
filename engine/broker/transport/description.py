"""What a front end must know about a model, to refuse the requests that its engines would."""

import json
from dataclasses import asdict
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, PlainSerializer, model_validator

from engine.config.model import ModelConfig
from engine.requests.catalog import ListedModel, State
from stages.probe.results import Interface

_LIMITS = {"default", "max_steps", "max_pixels", "max_frames", "max_input_pixels"}
_LIMITS |= {"max_seconds", "max_input_seconds"}
_TYPES = {kind.__name__: kind for kind in (bool, int, float, str, list, dict)}


def _with_names(interface: Interface) -> Any:
    return json.loads(json.dumps(asdict(interface), default=lambda kind: kind.__name__))


def _with_types(fields: Any) -> Any:
    def typed(parameters: Any) -> dict[str, list[type]]:
        return {key: [_TYPES[name] for name in names] for key, names in parameters.items()}

    if isinstance(fields, Interface):
        return fields
    try:
        tasks = {n: {**t, "parameters": typed(t["parameters"])} for n, t in fields["tasks"].items()}
        schedulers = {name: typed(options) for name, options in fields["schedulers"].items()}
    except (AttributeError, KeyError, TypeError):
        raise ValueError("must have tasks and schedulers, with their parameters") from None
    return {**fields, "tasks": tasks, "schedulers": schedulers}


class Description(BaseModel):
    """A model as an engine announces it. Front ends store it, so old forms must stay readable."""

    name: str
    source: str
    state: State
    error: str | None
    default: bool
    """Whether this is the first model of its engine."""
    limits: dict[str, Any]
    controlnets: list[str]
    loras: list[str]
    ip_adapters: list[str] = []
    embeddings: list[str] = []
    previews: bool
    interface: (
        Annotated[Interface, BeforeValidator(_with_types), PlainSerializer(_with_names)] | None
    )

    @classmethod
    def of(cls, model: ListedModel, default: bool, loras: list[str], embeddings: list[str]) -> Self:
        return cls(
            name=model.name,
            source=model.config.source,
            state=model.state,
            error=model.error,
            default=default,
            limits=model.config.model_dump(include=_LIMITS),
            controlnets=[name for name, _ in model.config.named("controlnet")],
            loras=loras,
            ip_adapters=[name for name, _ in model.config.named("ip_adapter")],
            embeddings=embeddings,
            previews=model.has_previews,
            interface=model.interface,
        )

    @model_validator(mode="after")
    def _is_sound(self) -> Self:
        self.as_config()
        if self.state is State.READY and not (self.interface and self.interface.tasks):
            raise ValueError("a model that is ready has an interface")
        return self

    def as_config(self) -> ModelConfig:
        limits = {name: value for name, value in self.limits.items() if name in _LIMITS}
        for setting, names in (("controlnet", self.controlnets), ("ip_adapter", self.ip_adapters)):
            limits[setting] = tuple(f"{name}=elsewhere" for name in names)
        return ModelConfig(name=self.name, source=self.source, **limits)
