"""AUTOMATIC1111 names a sampler and the spacing of its steps apart, and calls that a scheduler."""

from collections.abc import Callable

from engine.errors import JobError
from engine.requests.samplers import SAMPLERS, SPACINGS, find_scheduler
from stages.probe.results import Interface

_OTHERS = ("DDIM", "LCM")
"""These go by the names of diffusers' classes, and are not for flow-matching models."""
_AUTOMATIC = {
    **dict.fromkeys(("dpm++ 2m", "dpm++ sde", "dpm2", "dpm2 a"), "karras"),
    **dict.fromkeys(("dpm++ 2m sde", "dpm++ 2m sde heun", "dpm++ 3m sde"), "exponential"),
}
_PLAIN = ("uniform", "normal", "simple")


def names(interface: Interface) -> list[str]:
    """Name the samplers that suit the model."""
    return [name for name in (*SAMPLERS, *_OTHERS) if _suits(name, interface)]


def schedulers() -> list[str]:
    return ["automatic", "uniform", *SPACINGS]


def choose(
    sampler: str, spacing: str, interface: Interface, warn: Callable[[str], None]
) -> str | None:
    """Give the request's `scheduler`. These clients have a default sampler, whatever the model."""
    spacing = spacing.lower() or "automatic"
    is_known = sampler.lower().startswith(tuple(name.lower() for name in (*SAMPLERS, *_OTHERS)))
    if is_known and not _suits(sampler, interface):
        warn(f"sampler_name: the model's own was used, as it cannot have {sampler[:100]}")
        return None
    if spacing == "automatic":
        usual = _AUTOMATIC.get(sampler.lower()) if interface.flow_shift is None else None
        return f"{sampler} {usual}" if usual else sampler or None
    if spacing in SPACINGS and sampler and _suits(f"{sampler} {spacing}", interface):
        return f"{sampler} {spacing}"
    if spacing not in _PLAIN and not sampler.lower().endswith(spacing):
        warn(f"scheduler: ignored, as diffusers has no {spacing[:100]} steps for this sampler")
    return sampler or None


def _suits(name: str, interface: Interface) -> bool:
    if name.upper() in _OTHERS and interface.flow_shift is not None:
        return False
    try:
        return bool(find_scheduler(name, interface, "sampler_name"))
    except JobError:
        return False
