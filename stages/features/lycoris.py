"""LoKr, LoHa and DoRA as LyCORIS and kohya's scripts write them.

Each changes a weight W by a matrix D, which is the product of some small factors times alpha over
the rank. DoRA then scales each row or column of W + D to a length that was learned. At a strength
s, the layer's weight lies that share of the way from W to the changed one.

D is as large as W. So only the factors are kept, and D is made anew for each call.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional

_CONVOLUTIONS = {3: functional.conv1d, 4: functional.conv2d, 5: functional.conv3d}
_SPELLINGS = {"lora_A": "lora_down", "lora_B": "lora_up", "lora_magnitude_vector": "dora_scale"}
_PARTS = {
    *("alpha", "dora_scale", "lora_down", "lora_mid", "lora_up", "lokr_t2", "hada_t1", "hada_t2"),
    *(f"lokr_w{side}{half}" for side in "12" for half in ("", "_a", "_b")),
    *(f"hada_w{side}_{half}" for side in "12" for half in "ab"),
}

Parts = dict[str, torch.Tensor]
"""These are the tensors of one layer, by names such as `lokr_w1`."""


def layers_in(weights: Mapping[str, torch.Tensor]) -> tuple[dict[str, Parts], list[str]]:
    """Group a file's tensors by the name of their layer. Also name those of no known kind."""
    layers: defaultdict[str, Parts] = defaultdict(dict)
    unknown = []
    for key, tensor in weights.items():
        layer, _, part = key.removesuffix(".weight").rpartition(".")
        if (part := _SPELLINGS.get(part, part)) in _PARTS:
            layers[layer][part] = tensor.float()
        else:
            unknown.append(key)
    return {name: parts for name, parts in layers.items() if set(parts) != {"alpha"}}, unknown


def product(parts: Parts) -> torch.Tensor:
    """Multiply the factors, which gives a row for each of the layer's outputs."""
    if "hada_w1_a" in parts:
        return _low_rank(parts, "hada", 1) * _low_rank(parts, "hada", 2)
    if "lora_up" in parts:
        up, down = parts["lora_up"].flatten(1), parts["lora_down"].flatten(1)
        return _tucker(parts["lora_mid"], up.t(), down) if "lora_mid" in parts else up @ down
    left, right = (_low_rank(parts, "lokr", side) for side in (1, 2))
    return (left[:, None, :, None] * right[None, :, None, :]).flatten(2).flatten(0, 1)


def shape_of(parts: Parts) -> torch.Size:
    return product({name: part.to("meta") for name, part in parts.items()}).shape


def _low_rank(parts: Parts, kind: str, side: int) -> torch.Tensor:
    if (whole := parts.get(f"{kind}_w{side}")) is not None:
        return whole.flatten(1)
    up, down = parts[f"{kind}_w{side}_a"], parts[f"{kind}_w{side}_b"].flatten(1)
    core = parts.get(f"{kind}_t{side}")
    return up @ down if core is None else _tucker(core, up, down)


def _tucker(core: torch.Tensor, up: torch.Tensor, down: torch.Tensor) -> torch.Tensor:
    return torch.einsum("ij...,io,jn->on...", core, up, down).flatten(1)


def _alpha_over_rank(parts: Parts) -> float:
    """A LoKr of two whole matrices has no rank, and its alpha means nothing."""
    ranks = (
        len(parts[n]) for n in ("lora_down", "hada_w1_b", "lokr_w2_b", "lokr_w1_b") if n in parts
    )
    rank, alpha = next(ranks, 0), float(parts.get("alpha", 0))
    return alpha / rank if rank and alpha else 1.0


@dataclass(frozen=True, eq=False)
class Update:
    """What one adapter does to one layer, at a strength of 1."""

    adapter: str
    factors: Parts
    scaling: float
    rows: torch.Tensor | None
    """A file's layer may be several of the model's, fused. Then these rows are this layer's."""
    stretch: torch.Tensor | None
    """DoRA multiplies W + D by this."""

    @property
    def nbytes(self) -> int:
        return sum(factor.nbytes for factor in self.factors.values())

    def change(self, weight: torch.Tensor) -> torch.Tensor:
        change = product(self.factors)
        change = (change if self.rows is None else change[self.rows]).view(weight.shape)
        if self.stretch is None:
            return change * self.scaling
        wide = weight.float()
        return (wide + change * self.scaling) * self.stretch - wide


def updates_of(
    adapter: str,
    parts: Parts,
    targets: Sequence[tuple[torch.Tensor, torch.Tensor | None]],
    device: torch.device,
) -> list[Update]:
    """Give an update for each target, which is a layer's weight and its rows of the product."""
    factors = {n: part.to(device) for n, part in parts.items() if n not in ("alpha", "dora_scale")}
    scaling, (outputs, inputs), updates = _alpha_over_rank(parts), shape_of(parts), []
    for weight, rows in targets:
        if (len(weight), weight.shape[1:].numel()) != (
            outputs if rows is None else len(rows),
            inputs,
        ):
            raise ValueError(f"it has a size of {outputs}x{inputs} for {tuple(weight.shape)}")
    stretch = _stretch(parts, scaling, targets) if "dora_scale" in parts else None
    for _, rows in targets:
        own = stretch if stretch is None or rows is None or len(stretch) == 1 else stretch[rows]
        moved = (None if tensor is None else tensor.to(device) for tensor in (rows, own))
        updates.append(Update(adapter, factors, scaling, *moved))
    return updates


def _stretch(
    parts: Parts, scaling: float, targets: Sequence[tuple[torch.Tensor, torch.Tensor | None]]
) -> torch.Tensor:
    """Divide the learned lengths by those of W + D. Their shape tells rows from columns."""
    first, lengths = targets[0][0], parts["dora_scale"]
    merged = (product(parts) * scaling).view(-1, *first.shape[1:])
    for weight, rows in targets:
        merged[slice(None) if rows is None else rows] += weight.float().cpu()
    axis = int(lengths.ndim > 1 and len(lengths) == 1 and len(merged) > 1)
    others = [other for other in range(merged.ndim) if other != axis]
    norms: torch.Tensor = torch.linalg.vector_norm(merged, dim=others, keepdim=True)
    return lengths.reshape(norms.shape) / (norms + torch.finfo(norms.dtype).eps)


class UpdatedLayer(torch.nn.Module):
    """Takes the place of a linear layer or a convolution, as PEFT's wrappers do."""

    def __init__(self, base_layer: Any, wrapper: Any, updates: Sequence[Update]) -> None:
        """`wrapper` is PEFT's for the same layer, if a plain LoRA is on it too."""
        super().__init__()
        self.base_layer, self.wrapper, self.updates = base_layer, wrapper, updates
        self.scales = {update.adapter: 1.0 for update in updates}

    def __getattr__(self, name: str) -> Any:
        """Models read a layer's `weight` and sizes."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name not in ("weight", "bias", "in_features", "out_features"):
                raise
            return getattr(self.base_layer, name)

    def set_scale(self, adapter: str, scale: float) -> None:
        self.scales[adapter] = scale
        if self.wrapper is not None:
            self.wrapper.set_scale(adapter, scale)

    def forward(self, input: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        layer = self.base_layer
        weight = layer.weight
        first, *others = (u.change(weight) * self.scales[u.adapter] for u in self.updates)
        change = sum(others, first)
        if self.wrapper is None and type(weight) is torch.nn.Parameter:
            return self._apply_weight(input, (weight + change).to(weight.dtype), layer.bias)
        output = (layer if self.wrapper is None else self.wrapper)(input, *args, **kwargs)
        return output + self._apply_weight(input, change.to(input.dtype), None)

    def _apply_weight(self, input: torch.Tensor, weight: torch.Tensor, bias: Any) -> torch.Tensor:
        if weight.ndim == 2:
            return functional.linear(input, weight, bias)
        layer = self.base_layer
        convolve = _CONVOLUTIONS[weight.ndim]
        return convolve(
            input, weight, bias, layer.stride, layer.padding, layer.dilation, layer.groups
        )
