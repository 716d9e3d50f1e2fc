"""LoRAs that are added to a linear layer's output, so that each row of a pass can have its own.

The layers themselves never change. A pass says which LoRAs each of its samples wears, and every
layer adds `input @ down @ up` with one pair of matrices for each row. A row's pair has all its
LoRAs side by side, with their scales multiplied in, and is padded with zeros to the largest rank.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch.nn.functional import linear

RANK_MULTIPLE = 4
"""Ranks are padded to a multiple of this. A compiled block cannot take a rank of 0 or 1."""

Matrices = tuple[torch.Tensor, torch.Tensor]
"""They are (rows, inputs, rank) and (rows, rank, outputs)."""


class Factor(NamedTuple):
    """One LoRA's part for one layer, with the weights of two linear layers."""

    lora: int
    """This is its place among the sample's LoRAs, and so among their scales."""
    down: torch.Tensor
    up: torch.Tensor
    scaling: float


@dataclass(eq=False)
class Factors:
    """All that some LoRAs add to a denoiser."""

    by_layer: Mapping[torch.nn.Linear, Sequence[Factor]]

    def __post_init__(self) -> None:
        self.layers = frozenset(self.by_layer)


class Worn(NamedTuple):
    factors: Factors
    scales: tuple[float, ...]


class LoraSlots:
    """Owns the LoRAs of the pass that is running, and its matrices. Only for the model's thread."""

    def __init__(self) -> None:
        self.worn: tuple[Worn | None, ...] = ()
        """It has an entry for each sample, or one for all. It is empty if none has a LoRA."""
        self.rows = 1
        self._built_for: object = None
        self._matrices: dict[torch.nn.Linear, Matrices] = {}

    def wear(self, worn: Sequence[Worn | None], rows: int = 1) -> None:
        """Row i of the `rows` belongs to sample i modulo their number, as in a joined call."""
        self.worn, self.rows = tuple(worn) if any(worn) else (), rows

    def release(self) -> None:
        """Drop the matrices, which are kept for as long as the passes have the same samples."""
        self._built_for, self._matrices = None, {}

    def adapts(self, layers: Collection[torch.nn.Linear]) -> bool:
        return any(worn and not worn.factors.layers.isdisjoint(layers) for worn in self.worn)

    def add(
        self, layer: torch.nn.Linear, input: torch.Tensor, output: torch.Tensor
    ) -> torch.Tensor:
        """Give the layer's output with the LoRAs in it. `output` may be written to."""
        if len(self.worn) == 1:
            return _add_as_peft_does(self.worn[0], layer, input, output)
        if not self.adapts([layer]):
            return output
        down, up = (matrix.to(output.dtype) for matrix in self.matrices(layer))
        hidden = torch.bmm(input.reshape(self.rows, -1, input.shape[-1]).to(output.dtype), down)
        output = output.contiguous()
        output.view(self.rows, -1, output.shape[-1]).baddbmm_(hidden, up)
        return output

    def matrices(self, layer: torch.nn.Linear) -> Matrices:
        if self._built_for != (self.worn, self.rows):
            self._built_for, self._matrices = (self.worn, self.rows), {}
        if layer not in self._matrices:
            self._matrices[layer] = self._build(layer)
        return self._matrices[layer]

    def _build(self, layer: torch.nn.Linear) -> Matrices:
        each = [worn.factors.by_layer.get(layer, ()) if worn else () for worn in self.worn]
        largest = max(sum(len(factor.down) for factor in factors) for factors in each)
        rank = RANK_MULTIPLE * max(1, -(-largest // RANK_MULTIPLE))
        like = next((factor.down for factors in each for factor in factors), layer.weight)
        down = torch.zeros(self.rows, layer.in_features, rank, dtype=like.dtype, device=like.device)
        up = down.new_zeros(self.rows, rank, layer.out_features)
        for sample, (worn, factors) in enumerate(zip(self.worn, each, strict=True)):
            rows, start = slice(sample, None, len(self.worn)), 0
            for factor in factors:
                assert worn
                ranks = slice(start, start := start + len(factor.down))
                down[rows, :, ranks] = factor.down.t()
                up[rows, ranks] = factor.up.t() * (factor.scaling * worn.scales[factor.lora])
        return down, up


def low_rank_update(input: torch.Tensor, matrices: Matrices) -> torch.Tensor:
    """This is what `LoraSlots.add` adds, in a form for the compiler to fuse."""
    down, up = matrices
    hidden = torch.bmm(input.reshape(down.shape[0], -1, input.shape[-1]).to(down.dtype), down)
    return torch.bmm(hidden, up).reshape(*input.shape[:-1], up.shape[-1])


def _add_as_peft_does(
    worn: Worn | None, layer: torch.nn.Linear, input: torch.Tensor, output: torch.Tensor
) -> torch.Tensor:
    """It takes the same steps, so that a lone sample is exact in half precision too."""
    assert worn
    dtype = output.dtype
    for lora, down, up, scaling in worn.factors.by_layer.get(layer, ()):
        update = linear(linear(input.to(down.dtype), down), up)
        output = output + update * (scaling * worn.scales[lora])
    return output.to(dtype)
