"""What a phase takes over from its request, and from its model's defaults."""

from collections.abc import Mapping
from typing import Any

from engine.requests.request import INCOMING, PhaseRequest, Request
from engine.validation import validated

_WORDS = ("prompt", "negative_prompt", "prompt_syntax", "max_sequence_length", "clip_skip")
_SAMPLING = (
    *("num_inference_steps", "guidance_scale", "guidance_scale_2", "true_cfg_scale"),
    *("scheduler", "flow_shift"),
)
ADAPTERS = {"lora": (), "controlnet": ("control_image",), "ip_adapter": ("ip_adapter_image",)}
"""Each kind of adapter is inherited together with its pictures."""
_ALWAYS = ("model", "seed", "generator_device")
OF_THE_OUTPUT = ("output_format", "fps")
"""Where the request gives these, they are for its last phase."""
_INHERITED = (*_WORDS, *_SAMPLING, *ADAPTERS)
_NOT_FROM_DEFAULTS = {"size", "width", "height", "seed"}


def with_defaults(
    phase: Mapping[str, Any],
    given: Mapping[str, Any],
    first_defaults: Mapping[str, Any],
    own_defaults: Mapping[str, Any],
) -> dict[str, Any]:
    """Fill in the `--default` values of a phase's model, and keep out those of the first model.

    `given` are the fields that the request itself gave. A null in a phase is not inherited.
    """
    passed_on = {name for name in (*_INHERITED, *OF_THE_OUTPUT) if given.get(name) is not None}
    kept_out = dict.fromkeys(first_defaults.keys() & {*_INHERITED, *OF_THE_OUTPUT} - passed_on)
    names = own_defaults.keys() & PhaseRequest.own_fields() - _NOT_FROM_DEFAULTS - passed_on
    return kept_out | {name: own_defaults[name] for name in names} | dict(phase)


def phase_request(request: Request, index: int) -> tuple[PhaseRequest, set[str]]:
    """Give `then[index]` as a whole request, and the names of the fields that it has inherited."""
    assert request.then
    own = {k: v for k, v in request.then[index].items() if v is not None or k not in _ALWAYS}
    names = [*_INHERITED, *_ALWAYS, *OF_THE_OUTPUT * (index == len(request.then) - 1)]
    for adapter, pictures in ADAPTERS.items():
        names += pictures if adapter not in own else ()
    inherited = {name for name in names if name not in own and getattr(request, name) is not None}
    fields = {name: getattr(request, name) for name in inherited} | own
    fields["image"] = [INCOMING, *(own.get("image") or ())]
    if own.get("controlnet") and not own.get("control_image"):
        fields["control_image"] = [INCOMING] * len(own["controlnet"])
    given = {name: value for name, value in fields.items() if value is not None}
    return validated(PhaseRequest, given).settled(), inherited
