"""Which settings would start a model that does not fit its GPUs as it was asked for."""

import itertools
from collections.abc import Iterator
from typing import Any

from dispatch.cluster.placement import Placement
from dispatch.messages import Stage
from engine.runtime import fitting
from engine.runtime.deployment import Deployment

Changes = dict[str, Any]
"""Settings of a model, by their fields' names."""

MOST_SUGGESTIONS = 3


def advise(model: Deployment, placement: Placement) -> str:
    """Every suggestion has been placed, as the server would place it, on the same devices."""
    if _fits(model, {}, placement):
        return "it would start without the other models, or with smaller minimums for their pools"
    found = [_as_flags(changes) for changes in _that_fit(model, placement)]
    offloading = ["`--offload auto`"] * _fits(model, {"offload": "auto"}, placement)
    found = [*offloading, *found][:MOST_SUGGESTIONS]
    gpus = sum(node.gpus for node in placement.nodes.values())
    these = "this GPU" if gpus == 1 else f"these {gpus} GPUs"
    here = f"it would start with {', or with '.join(found)}" if found else ""
    here = here or f"no setting would start it on {these}"
    workers = sum(max(size.least, 1) for size in model.config.pool_sizes.values())
    workers *= model.config.gpus_per_denoiser
    larger = [(count, placement.with_gpus(count)) for count in range(gpus + 1, workers + 1)]
    if count := next((count for count, more in larger if _fits(model, {}, more)), None):
        return f"{here}; as it is, it needs {count} such GPUs"
    for count, more in [] if found else larger:
        if changes := next(_that_fit(model, more), None):
            return f"{here}; on {count} such GPUs it would start with {_as_flags(changes)}"
    return here if found else f"{here}, nor on more of that size"


def _that_fit(model: Deployment, placement: Placement) -> Iterator[Changes]:
    """Changes that keep the pixels come first. A later one must fit more denoisers to count."""
    config, asked = model.config, max(model.config.pool_sizes[Stage.DENOISER].least, 1)
    sizes = {f"{stage}s": size for stage, size in config.pool_sizes.items()}
    single = {name: 1 for name, size in sizes.items() if name != "denoisers" and size.least > 1}
    fused = dict.fromkeys(sorted(sizes.keys() - {"denoisers"}, reverse=True), 0)
    on_cpu: Changes = {"encoder_resources": config.encoder_resources | {"GPU": 0}}
    on_cpu |= {} if "encoders" in sizes else {"encoders": 1}
    layouts = [single, fused, single | on_cpu, single | on_cpu | {"decoders": 0}]
    weights: list[Changes] = [{}, {"dtype": "auto"}, {"quantize": "int8"}]
    weights += [{"dtype": "auto", "quantize": "int8"}]
    most_denoisers = 0
    for weight, layout in itertools.product(weights, layouts[: 1 if model.why_whole else None]):
        changes = {k: v for k, v in (layout | weight).items() if getattr(config, k) != v}
        counts = range(asked, most_denoisers, -1)
        fitting = (n for n in counts if _fits(model, {"denoisers": n, **changes}, placement))
        if count := next(fitting, None):
            most_denoisers = count
            yield ({"denoisers": count} if count < asked else {}) | changes


def _fits(model: Deployment, changes: Changes, placement: Placement) -> bool:
    changed = model.again(model.config.model_copy(update=changes))
    if fitting.fits(changed, placement):
        return True
    return changed.config.offload == "auto" and bool(fitting.fit(changed, placement))


def _as_flags(changes: Changes) -> str:
    flags = " ".join(
        "--encoder-resources GPU=0" if name == "encoder_resources" else f"--{name} {value}"
        for name, value in changes.items()
    )
    notes = ["encoding on the CPU"] * ("encoder_resources" in changes)
    notes += ["other pixels"] * bool(changes.keys() & {"quantize", "dtype"})
    return f"`{flags}`" + (f" ({' and '.join(notes)})" if notes else "")
