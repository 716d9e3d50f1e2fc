"""Pipelines with the sizes of published checkpoints, and random weights or none."""

from typing import Any

import diffusers
import transformers

from benchmarks.harness import models
from benchmarks.harness.models import clip, clip_tokenizer, t5, vae

_CLIP_WORDS = 49408
_VAE = (128, 256, 512, 512)


def sd_15() -> Any:
    unet = diffusers.UNet2DConditionModel(sample_size=64, cross_attention_dim=768)
    return models.stable_diffusion(unet, clip(768, 12, words=_CLIP_WORDS), vae(_VAE, 4, layers=2))


def sdxl() -> Any:
    unet = diffusers.UNet2DConditionModel(
        sample_size=128,
        block_out_channels=(320, 640, 1280),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        transformer_layers_per_block=(1, 2, 10),
        attention_head_dim=(5, 10, 20),
        cross_attention_dim=2048,
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=256,
        projection_class_embeddings_input_dim=2816,
    )
    return diffusers.StableDiffusionXLPipeline(
        vae=vae(_VAE, 4, layers=2, sample_size=1024),
        text_encoder=clip(768, 12, words=_CLIP_WORDS),
        text_encoder_2=clip(1280, 32, projected=True, words=_CLIP_WORDS),
        tokenizer=clip_tokenizer(),
        tokenizer_2=clip_tokenizer(),
        unet=unet,
        scheduler=diffusers.EulerDiscreteScheduler(
            beta_start=0.00085, beta_end=0.012, beta_schedule="scaled_linear"
        ),
    )


def flux_1(depth: float = 1) -> Any:
    """FLUX.1-dev. With less `depth` it has that share of its blocks, and the same activations."""
    transformer = diffusers.FluxTransformer2DModel(
        num_layers=round(19 * depth), num_single_layers=round(38 * depth), guidance_embeds=True
    )
    encoders = clip(768, 12, words=_CLIP_WORDS), t5(4096, round(24 * depth), words=32128)
    autoencoder = vae(_VAE, 16, layers=2, shift_factor=0.1, sample_size=1024)
    return models.flux(transformer, *encoders, autoencoder)


def wan_22(depth: float = 1) -> Any:
    """Wan 2.2 T2V-A14B, whose two denoisers have the class's own default sizes."""
    config = transformers.UMT5Config(
        vocab_size=256384, d_model=4096, d_ff=10240, num_layers=round(24 * depth), num_heads=64
    )
    denoisers = (diffusers.WanTransformer3DModel(num_layers=round(40 * depth)) for _ in range(2))
    return models.wan(denoisers, config, diffusers.AutoencoderKLWan())
