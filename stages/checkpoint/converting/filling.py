"""Building one component from its config, and filling it with tensors that were read elsewhere."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from diffusers import ModelMixin
from diffusers.models.model_loading_utils import load_model_dict_into_meta

from stages.runtime.private import KEPT_IN_FLOAT32


def unfilled(cls: Any, folder: Path) -> Any:
    """Build the component with its parameters on the meta device."""
    with init_empty_weights(include_buffers=False):
        if issubclass(cls, ModelMixin):
            return cls.from_config(cls.load_config(folder))
        return cls(cls.config_class.from_pretrained(folder))


def filled(cls: Any, folder: Path, tensors: Mapping[str, Any], dtype: torch.dtype) -> Any:
    """Load it as its library would load these tensors. Raise `ValueError` if they do not fit."""
    if issubclass(cls, ModelMixin):
        module, kept = unfilled(cls, folder), getattr(cls, KEPT_IN_FLOAT32)
        own = module.state_dict()
        lacking = [name for name, _ in module.named_parameters() if name not in tensors]
        spare = [name for name in tensors if name not in own and name.endswith(".weight")]
        misshapen = [
            name for name in tensors if name in own and own[name].shape != tensors[name].shape
        ]
        if not (lacking or misshapen):
            load_model_dict_into_meta(module, tensors, dtype, keep_in_fp32_modules=kept)
    else:
        module, report = cls.from_pretrained(
            None,
            config=cls.config_class.from_pretrained(folder),
            state_dict=dict(tensors),
            dtype=dtype,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
        # An encoder is often a part of a larger model, so spare tensors are no sign of a mistake.
        lacking, spare = report["missing_keys"], []
        misshapen = [name for name, *_ in report["mismatched_keys"]]
    if misshapen:
        raise ValueError(f"its {min(misshapen)} has another shape")
    if lacking:
        raise ValueError(f"the file lacks {min(lacking)}")
    if spare:
        raise ValueError(f"the model has no place for its {min(spare)}")
    return module.eval()
