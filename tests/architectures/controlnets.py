"""ControlNets that fit the miniature pipelines of the same name."""

import diffusers
import torch

from tests.architectures import parts

# One halving, as in the miniature VAEs.
_HINT = {"conditioning_embedding_out_channels": (8, 16)}
_UNION = {
    "num_control_type": 4,
    "num_trans_channel": 16,
    "num_trans_head": 2,
    "num_proj_channel": 16,
}
_CONTROLNETS = {
    "sd": ("ControlNetModel", parts.UNET | _HINT),
    "sdxl": ("ControlNetModel", parts.SDXL_UNET | _HINT),
    "sdxl_union": ("ControlNetUnionModel", parts.SDXL_UNET | _HINT | _UNION),
    "flux_union": ("FluxControlNetModel", parts.FLUX_TRANSFORMER | {"num_mode": 3}),
    "sd3": ("SD3ControlNetModel", parts.SD3_TRANSFORMER),
    "flux": ("FluxControlNetModel", parts.FLUX_TRANSFORMER),
}


def controlnet(family, seed=0):
    class_name, config = _CONTROLNETS[family]
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = getattr(diffusers, class_name)(**config)
        # A new ControlNet's first and last layers are zero, so that it would change nothing.
        for name, weight in model.named_parameters():
            takes_picture = name.startswith(("controlnet_cond_embedding", "controlnet_x_embedder"))
            if weight.ndim > 1 and (takes_picture or not weight.any()):
                gain = 2 if takes_picture else 1
                torch.nn.init.normal_(weight, std=gain * weight[0].numel() ** -0.5)
    return model.eval()
