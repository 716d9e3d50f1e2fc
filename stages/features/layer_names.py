"""Which of the model's layers a LyCORIS file means by each of its names.

Trainers name layers as diffusers does, or as the model's makers did, who also fuse some of them.
Diffusers can translate all those names, but only for plain LoRAs. So it is given a LoRA of rank 1
with the file's names, whose numbers say which layer and which row they belong to. Where those
numbers end up is the translation.
"""

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from stages.checkpoint import DENOISER, ENCODER, stage_of
from stages.runtime.faults import raise_if_grave

_OF_A_DENOISER = re.compile(
    r"(lora_)?(lycoris|unet|transformer|(model_)?diffusion_model|base_model_model)_"
)
_OF_AN_ENCODER = re.compile(r"lora_te(\d?)_|text_encoder(?:_(\d))?_")
_LAYERS = torch.nn.Linear | torch.nn.Conv1d | torch.nn.Conv2d | torch.nn.Conv3d


class LayerPart(NamedTuple):
    """One of the model's layers, and its rows of the file's layer. None means all."""

    component: str
    path: str
    rows: torch.Tensor | None = None


def find_layers(
    shapes: Mapping[str, torch.Size],
    modules: Mapping[str, torch.nn.Module],
    pipeline: Any,
) -> dict[str, list[LayerPart]]:
    """Find what each name means, if anything, among the `modules` of this pipeline."""
    index = {
        (component, _spelled(path)): LayerPart(component, path)
        for component, module in modules.items()
        for path, layer in module.named_modules()
        if isinstance(layer, _LAYERS)
    }
    denoiser = next((name for name in modules if stage_of(name) == DENOISER), "")

    def look_up(name: str) -> LayerPart | None:
        name = name.replace(".", "_")
        if prefix := _OF_AN_ENCODER.match(name):
            number = prefix[1] or prefix[2] or "1"
            component = "text_encoder" if number == "1" else f"text_encoder_{number}"
            return index.get((component, _spelled(name[prefix.end() :])))
        prefix = _OF_A_DENOISER.match(name)
        return index.get((denoiser, name)) or (
            prefix and index.get((denoiser, name[prefix.end() :]))
        )

    found = {name: [part] for name in shapes if (part := look_up(name))}
    rest = {name: shape for name, shape in shapes.items() if name not in found}
    if not rest:
        return found
    # Some converters need the whole set of names, to tell its format and its number of blocks.
    theirs = {n: s for n, s in shapes.items() if n in rest or stage_of(found[n][0][0]) != ENCODER}
    unet = {"unet_config": modules["unet"].config} if "unet" in modules else {}
    translate = functools.partial(pipeline.lora_state_dict, **unet)
    for as_kohyas in (False, True):
        translated = defaultdict(list)
        for name, ours, rows in _translated(theirs, translate, as_kohyas):
            if name in rest and (part := look_up(ours)):
                is_whole = torch.equal(rows, torch.arange(shapes[name][0]))
                translated[name].append(part._replace(rows=None if is_whole else rows))
        if translated:
            break
    return found | translated


def _spelled(path: str) -> str:
    """Transformers 5 took a level out of some CLIP models, which files still name."""
    return path.replace(".", "_").removeprefix("text_model_")


def _translated(
    shapes: Mapping[str, torch.Size],
    translate: Callable[[dict[str, torch.Tensor]], Any],
    as_kohyas: bool,
) -> list[tuple[str, str, torch.Tensor]]:
    """Give the file's name, diffusers' name and the rows, for each layer that diffusers knows.

    For some models it knows the makers' names only in kohya's spelling.
    """
    names, marked = list(shapes), {}
    for number, (name, (outputs, inputs)) in enumerate(shapes.items(), 1):
        if as_kohyas:
            name = _OF_A_DENOISER.sub("lora_unet_", name.replace(".", "_"), 1)
        is_kohyas = name.startswith("lora_")
        down, up = ("lora_down", "lora_up") if is_kohyas else ("lora_A", "lora_B")
        marked[f"{name}.{down}.weight"] = torch.full((1, inputs), float(number))
        marked[f"{name}.{up}.weight"] = torch.arange(1.0, outputs + 1)[:, None]
        marked |= {f"{name}.alpha": torch.tensor(1.0)} if is_kohyas else {}
    try:
        result = translate(marked)
    except Exception as error:
        raise_if_grave(error)
        return []
    halves: defaultdict[str, dict[bool, torch.Tensor]] = defaultdict(dict)
    for key, tensor in (result[0] if isinstance(result, tuple) else result).items():
        if half := re.fullmatch(r"(.+?)[._]lora(?:_linear_layer)?[._](A|B|down|up)\.weight", key):
            halves[_as_a_path(half[1])][half[2] in ("B", "up")] = tensor
    return [
        (names[int(pair[False].max()) - 1], ours, pair[True][:, 0].long() - 1)
        for ours, pair in halves.items()
        # A converter fills the layers that a file lacks with zeros.
        if len(pair) == 2 and pair[False].any()
    ]


def _as_a_path(name: str) -> str:
    """Diffusers gives a UNet's attention layers the names that its processors once had."""
    name = name.replace(".processor.", ".")
    return f"{name}.0" if name.endswith(".to_out") else name
