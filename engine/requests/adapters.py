"""Checking the LoRAs, ControlNets and IP-Adapters that a request names against its model."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

from engine.config.model import ModelSettings
from engine.errors import invalid
from engine.requests.request import Choice, Request
from engine.validation import suggest
from stages.probe.results import ControlNetKind, Interface, Task
from stages.recipe import Lora


@dataclass(frozen=True)
class OwnLora:
    """A LoRA that a tenant has uploaded. For that tenant, it hides the model's of the same name."""

    model: str
    name: str
    upload: str
    sha256: str


def choose_loras(request: Request, found: Sequence[Lora], interface: Interface) -> tuple[Lora, ...]:
    if not request.lora:
        return ()
    _refuse_others("lora", request.lora, "target", "text_encoder_scale")
    if not interface.lora_targets:
        raise invalid("lora", f"{interface.pipeline} takes none")
    if any(choice.target not in (None, *interface.lora_targets) for choice in request.lora):
        raise invalid("lora", f"a target must be one of {', '.join(interface.lora_targets)}")
    for key, value in request.pipeline_args.items():
        # The pipeline would apply this scale to layers that other samples are using too.
        if key.endswith("attention_kwargs") and isinstance(value, dict) and "scale" in value:
            raise invalid(f"pipeline_args.{key}", "give the scale in the field lora")
    return tuple(
        replace(lora, scale=c.scale, target=c.target, encoder_scale=c.text_encoder_scale)
        for lora, c in zip(found, request.lora, strict=True)
    )


def needs_union_pipeline(request: Request, interface: Interface) -> bool:
    kinds = {_kind(choice, interface).own_pipelines for choice in request.controlnet or ()}
    if len(kinds) > 1 and all(c.name in interface.controlnets for c in request.controlnet or ()):
        raise invalid("controlnet", "diffusers cannot use a union ControlNet beside a plain one")
    return True in kinds


def choose_controlnets(request: Request, task: Task, config: ModelSettings) -> tuple[str, ...]:
    known, chosen = dict(config.named("controlnet")), request.controlnet or []
    _require_known("controlnet", chosen, known if task.needs_controlnet else ())
    _refuse_others("controlnet", chosen, "mode")
    if task.needs_controlnet and not chosen:
        raise invalid("controlnet", f"is needed for a control_image: {', '.join(known)}")
    if chosen and len(chosen) != len(request.control_image or ()):
        raise invalid("control_image", "give one for each controlnet")
    return tuple(choice.name for choice in chosen)


def control_arguments(request: Request, interface: Interface) -> dict[str, Any]:
    """Give the ControlNets' scales and modes. Either may also come in `pipeline_args`."""
    if not (chosen := request.controlnet):
        return {}
    arguments: dict[str, Any] = {}
    if "controlnet_conditioning_scale" not in request.pipeline_args:
        arguments["controlnet_conditioning_scale"] = one_or_all([float(c.scale) for c in chosen])
    field, modes = "controlnet", list[Any](choice.mode for choice in chosen)
    if (given := request.pipeline_args.get("control_mode")) is not None:
        field, listed = "pipeline_args.control_mode", given if isinstance(given, list) else [given]
        modes = [m if type(m) is int else -1 for m in listed] * (
            len(chosen) if len(listed) == 1 else 1
        )
    for choice, mode in zip(chosen, modes, strict=False):
        count = _kind(choice, interface).modes
        # On a GPU, a mode beyond the ControlNet's table would make the worker's device unusable.
        if count and mode not in range(count):
            raise invalid(field, f"{choice.name!r} needs a mode, from 0 to {count - 1}")
        if not count and choice.mode is not None:
            raise invalid(field, f"{choice.name!r} takes no mode")
    if given is None and any(mode is not None for mode in modes):
        arguments["control_mode"] = one_or_all(modes)
    return arguments


def choose_ip_adapters(
    request: Request, task: Task, config: ModelSettings
) -> tuple[tuple[str, float], ...]:
    if not (request.ip_adapter or request.ip_adapter_image):
        return ()
    known, chosen = dict(config.named("ip_adapter")), request.ip_adapter or []
    if not task.takes_image_prompts:
        field = "ip_adapter" if chosen else "ip_adapter_image"
        raise invalid(field, f"{task.pipeline} takes no IP-Adapter")
    if not chosen:
        names = ", ".join(known) or "see --ip-adapter"
        raise invalid("ip_adapter", f"is needed for an ip_adapter_image: {names}")
    _require_known("ip_adapter", chosen, known)
    _refuse_others("ip_adapter", chosen)
    if len(chosen) != len(request.ip_adapter_image or ()):
        raise invalid("ip_adapter_image", "give one for each ip_adapter")
    if len({config.image_encoder_of(choice.name) for choice in chosen}) > 1:
        raise invalid("ip_adapter", "these have different image encoders, and a pipeline has one")
    return tuple((choice.name, float(choice.scale)) for choice in chosen)


def one_or_all(values: list[Any]) -> Any:
    return values[0] if len(values) == 1 else values


def _kind(choice: Choice, interface: Interface) -> ControlNetKind:
    return interface.controlnets.get(choice.name, ControlNetKind())


def _require_known(field: str, chosen: Sequence[Choice], known: Collection[str]) -> None:
    for choice in (choice for choice in chosen if choice.name not in known):
        problem = f"there is none called {choice.name[:100]!r}{suggest(choice.name, known)}"
        raise invalid(field, problem)


def _refuse_others(field: str, chosen: Sequence[Choice], *taken: str) -> None:
    for key in {"target", "text_encoder_scale", "mode"}.difference(taken):
        if any(getattr(choice, key) is not None for choice in chosen):
            raise invalid(field, f"takes no {key}")
