"""Loading the ControlNets that requests can name."""

from typing import Any

import diffusers
import torch
from accelerate import init_empty_weights

from stages.errors import CheckpointError, one_line
from stages.layout import lay_out_for_processor


def load_controlnet(source: str, dtype: torch.dtype, device: torch.device | None) -> Any:
    """From a folder or a hub id. Without a device it has no weights, as on other stages."""
    try:
        config = diffusers.ControlNetModel.load_config(source)
        cls = getattr(diffusers, config["_class_name"])
        if device is None:
            with init_empty_weights():
                return torch.nn.Module.to(cls.from_config(config), dtype=dtype).eval()
        net = cls.from_pretrained(source, dtype=dtype, use_safetensors=True).to(device)
    except (OSError, ValueError, KeyError, AttributeError) as error:
        raise CheckpointError(
            f"--controlnet {source}: give a diffusers folder with safetensors weights, or its "
            f"hub id: {one_line(error)}"
        ) from None
    if device.type == "cpu" and dtype == torch.float32:
        lay_out_for_processor(net)
    return net
