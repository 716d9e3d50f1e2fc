"""Finding a scheduler by its class's name, or by what AUTOMATIC1111 or ComfyUI calls it."""

import re
from typing import Any

from engine.errors import invalid
from engine.validation import suggest
from stages.probe.results import Interface

Choice = tuple[str, dict[str, Any]]
"""A class of diffusers, and its options."""


def _multistep(order: int, algorithm: str, solver: str = "midpoint") -> Choice:
    options = {"solver_order": order, "algorithm_type": algorithm, "solver_type": solver}
    return "DPMSolverMultistepScheduler", options


SAMPLERS: dict[str, Choice] = {
    "Euler": ("EulerDiscreteScheduler", {}),
    "Euler a": ("EulerAncestralDiscreteScheduler", {}),
    "Heun": ("HeunDiscreteScheduler", {}),
    "LMS": ("LMSDiscreteScheduler", {}),
    "PLMS": ("PNDMScheduler", {"skip_prk_steps": True}),
    "DPM2": ("KDPM2DiscreteScheduler", {}),
    "DPM2 a": ("KDPM2AncestralDiscreteScheduler", {}),
    "DPM++ 2M": _multistep(2, "dpmsolver++"),
    "DPM++ 2M SDE": _multistep(2, "sde-dpmsolver++"),
    "DPM++ 2M SDE Heun": _multistep(2, "sde-dpmsolver++", "heun"),
    "DPM++ 3M SDE": _multistep(3, "sde-dpmsolver++"),
    "DPM++ SDE": ("DPMSolverSDEScheduler", {}),
    "DEIS": ("DEISMultistepScheduler", {}),
    # ComfyUI's UniPC is the variant BH1, which ends in NaN in diffusers.
    "UniPC": ("UniPCMultistepScheduler", {}),
    "UniPC BH2": ("UniPCMultistepScheduler", {"solver_type": "bh2"}),
}
_FOR_FLOWS = {"Euler": "FlowMatchEulerDiscreteScheduler", "Heun": "FlowMatchHeunDiscreteScheduler"}
SPACINGS = ("karras", "exponential", "beta")


def find_scheduler(asked: str, interface: Interface, field: str) -> Choice:
    """Give the scheduler's class, and the options that the name stands for."""
    spellings, classes = (asked.lower(), f"{asked}scheduler".lower()), interface.schedulers
    name = next((n for n in (*classes, *interface.lacking) if n.lower() in spellings), None)
    choice = (name, {}) if name else _sampler(asked, interface)
    if choice and choice[0] in classes:
        return choice
    if choice and (package := interface.lacking.get(choice[0])):
        raise invalid(field, f"{choice[0]} needs a package; run `pip install {package}`")
    known = {name.lower(): name for name in (*SAMPLERS, *classes)}
    hint = re.sub(r"(?<=mean ).*(?=\?)", lambda found: known[found[0]], suggest(asked, known))
    raise invalid(field, f"there is none called {asked[:100]!r}{hint}")


def _sampler(asked: str, interface: Interface) -> Choice | None:
    spelled = _spelled(asked)
    spacing = next((word for word in SPACINGS if spelled.endswith(word)), "")
    sampler = next((s for s in SAMPLERS if _spelled(s) + spacing == spelled), None)
    if sampler is None:
        return None
    name, options = SAMPLERS[sampler]
    if (shift := interface.flow_shift) is not None:
        if sampler in _FOR_FLOWS:
            name, options = _FOR_FLOWS[sampler], {"shift": shift}
        elif "use_flow_sigmas" in interface.schedulers.get(name, ()):
            flow = {"use_flow_sigmas": True, "prediction_type": "flow_prediction"}
            options = options | flow | {"flow_shift": shift}
        else:
            raise invalid("scheduler", f"diffusers has no {sampler} for a flow-matching model")
    # The model's own config may ask for a spacing that this name does not.
    spacings = {f"use_{word}_sigmas": word == spacing for word in SPACINGS}
    offered = interface.schedulers.get(name, spacings)
    if spacing and f"use_{spacing}_sigmas" not in offered:
        raise invalid("scheduler", f"diffusers has no {sampler} with {spacing} sigmas")
    return name, options | {key: used for key, used in spacings.items() if key in offered}


def _spelled(name: str) -> str:
    """`DPM++ 2M` and `dpmpp_2m` become the same, as do `Euler a` and `euler_ancestral`."""
    name = name.lower().replace("+", "p").replace("ancestral", "a").removesuffix("_gpu")
    return re.sub(r"[\s_-]", "", name)
