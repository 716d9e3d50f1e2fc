"""The clean latents that a step aimed at, which is what a preview shows.

The latents themselves are mostly noise until late. Few schedulers return this estimate, but it
follows from a step's inputs in one of three ways, by how the scheduler mixes in its noise.
"""

from dataclasses import replace
from typing import Any

import torch

from stages.model.interceptors import InterceptedCall
from stages.runtime.private import pytree


def as_if_last(step: InterceptedCall, output: Any) -> Any:
    """Give the output of a finished `scheduler.step`, with the estimate in place of its latents."""
    given = step.by_name()
    leaves, tree = pytree.tree_flatten(output)
    if given.keys() >= {"model_output", "timestep", "sample"}:
        clean = _clean(step.owner, given["model_output"], given["timestep"], given["sample"])
        leaves[0] = clean.to(leaves[0].dtype) if clean.shape == leaves[0].shape else leaves[0]
    return pytree.tree_unflatten(leaves, tree)


def decode_one_frame(decode: InterceptedCall, starts_from_picture: bool) -> Any:
    """Make a call of `vae.decode` for only one frame of its latents.

    Only the first latent frame of a video decodes exactly by itself. But if that frame is the
    user's own picture, a rough frame from the middle shows more.
    """
    latents, *others = decode.args or [None]
    if not isinstance(latents, torch.Tensor) or latents.ndim < 4:
        return decode.proceed()
    if latents.ndim == 5:
        frame = latents.shape[2] // 2 if starts_from_picture else 0
        return replace(decode, args=(latents[:, :, frame : frame + 1], *others)).proceed()
    # A VAE for pictures is given frames as rows, and the pipeline expects as many back.
    keywords = decode.kwargs | ({"num_frames": 1} if "num_frames" in decode.kwargs else {})
    middle = latents[len(latents) // 2][None]
    output = replace(decode, args=(middle, *others), kwargs=keywords).proceed()
    rows = len(latents)
    return pytree.tree_map_only(torch.Tensor, lambda t: t.expand(rows, *t.shape[1:]), output)


def _clean(scheduler: Any, predicted: torch.Tensor, timestep: Any, noisy: torch.Tensor) -> Any:
    kind = scheduler.config.get("prediction_type", "flow_prediction")
    index = getattr(scheduler, "step_index", None)
    sigma = scheduler.sigmas[index - 1].item() if index and hasattr(scheduler, "sigmas") else None
    if kind == "sample" or predicted.shape != noisy.shape:
        return predicted
    if kind == "flow_prediction":
        return noisy - (sigma or 0) * predicted
    if sigma is None:
        kept = scheduler.alphas_cumprod[min(int(timestep), len(scheduler.alphas_cumprod) - 1)]
        sigma = float((1 - kept) / kept) ** 0.5
    spread = (1 + sigma**2) ** 0.5
    if scheduler.init_noise_sigma == 1:
        # This scales latents of unit variance to the form: image plus sigma times noise.
        noisy = noisy * spread
    if kind == "v_prediction":
        return noisy / spread**2 - predicted * sigma / spread
    return noisy - sigma * predicted
