"""Limits under which a miniature's weights must stream, and a miniature with many blocks."""

import diffusers

from benchmarks.harness import models
from benchmarks.harness.models import clip, t5, vae
from stages.checkpoint import DENOISER, STAGES, Checkpoint
from tests.architectures import parts


def deep_flux():
    """Its weights outweigh its activations, as a real model's do."""
    sizes = {"num_layers": 1, "num_single_layers": 17, "num_attention_heads": 6}
    transformer = diffusers.FluxTransformer2DModel(**parts.FLUX_TRANSFORMER | sizes)
    return models.flux(transformer, clip(16, 2), t5(32, 2), vae((8, 16), 4, shift_factor=0.1))


def size_of(folder, stage=DENOISER):
    """The bytes of the stage's largest component in float32."""
    found = Checkpoint.find(folder)
    return 4 * max(found.components[name].parameters for name in found.weighted(stage))


def limits(folder, share=0.4):
    """Every stage may hold this share of the denoiser."""
    return dict.fromkeys(STAGES, share * size_of(folder))
