"""Clones of a model's modules, which diffusers can load adapters into without changing the model.

A clone has the same tensors as its module, in another tree of modules.
"""

from collections.abc import Mapping
from typing import Any

import torch

from stages.runtime.private import MODULE_TABLES, buffers_of, children_of, parameters_of


def clone_of(module: torch.nn.Module) -> Any:
    clone = _copy_tree(module)
    own = {name for name, _ in clone.named_parameters()}

    def load_state_dict(state: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        # Loading these would write into the tensors that the clone shares with the model.
        if clash := own & state.keys():
            raise ValueError(f"it replaces the model's own weights, such as {min(clash)}")
        return type(module).load_state_dict(clone, state, *args, **kwargs)

    vars(clone)["load_state_dict"] = load_state_dict
    return clone


def is_meta(module: torch.nn.Module) -> bool:
    """Say whether the module is another stage's, and so has no weights here."""
    return next(module.parameters()).is_meta


def _copy_tree(module: Any) -> Any:
    clone = object.__new__(type(module))
    children = {name: m if m is None else _copy_tree(m) for name, m in children_of(module).items()}
    weights = {name: _alias(weight) for name, weight in parameters_of(module).items()}
    tables = zip(MODULE_TABLES, (children, weights, dict(buffers_of(module))), strict=True)
    vars(clone).update(vars(module) | dict(tables))
    return clone


def _alias(weight: Any) -> Any:
    """A weight of bitsandbytes stays as it is, since its attributes say how to read it."""
    plain = type(weight) is torch.nn.Parameter or hasattr(weight, "__tensor_flatten__")
    return torch.nn.Parameter(weight.detach(), False) if plain else weight
