"""Pipelines that take no prompt: unconditional, class-conditional, or from a picture alone."""

import diffusers
import transformers

from benchmarks.harness.models import vae
from tests.architectures import parts
from tests.architectures.registry import architecture

UNSIZED = {"prompt": None, "width": None, "height": None}


def plain_unet(**config):
    settings = {
        "sample_size": 16,
        "block_out_channels": (8, 16),
        "layers_per_block": 1,
        "norm_num_groups": 4,
        "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
        "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
    }
    return diffusers.UNet2DModel(**{**settings, **config})


def clip_vision():
    config = transformers.CLIPVisionConfig(
        hidden_size=16,
        projection_dim=16,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        image_size=224,
        patch_size=56,
    )
    return transformers.CLIPVisionModelWithProjection(config)


@architecture("DDPM", **UNSIZED)
def ddpm():
    return diffusers.DDPMPipeline(plain_unet(), diffusers.DDPMScheduler(beta_end=0.004))


@architecture("Consistency model", **UNSIZED, class_labels=[3])
def consistency():
    unet = plain_unet(num_class_embeds=10)
    return diffusers.ConsistencyModelPipeline(unet, diffusers.CMStochasticIterativeScheduler())


@architecture("DiT", **UNSIZED, class_labels=[3])
def dit():
    transformer = diffusers.DiTTransformer2DModel(
        sample_size=16,
        num_layers=2,
        num_attention_heads=2,
        attention_head_dim=8,
        norm_num_groups=4,
        out_channels=8,
    )
    scheduler = diffusers.DDIMScheduler(beta_end=0.004, clip_sample=False)
    return diffusers.DiTPipeline(transformer, vae((8, 16), 4), scheduler)


@architecture("Latent super-resolution", **UNSIZED, image=parts.picture(32, 32))
def super_resolution():
    vqvae = diffusers.VQModel(
        block_out_channels=(8, 16),
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        norm_num_groups=4,
        num_vq_embeddings=2,
    )
    scheduler = diffusers.DDIMScheduler(beta_end=0.004)
    return diffusers.LDMSuperResolutionPipeline(vqvae, plain_unet(in_channels=6), scheduler)


@architecture("Stable Diffusion image variations", prompt=None, image=parts.picture(32, 32))
def variations():
    return diffusers.StableDiffusionImageVariationPipeline(
        vae=vae((8, 16), 4),
        image_encoder=clip_vision(),
        unet=parts.unet(),
        scheduler=diffusers.DPMSolverMultistepScheduler(),
        safety_checker=None,
        feature_extractor=transformers.CLIPImageProcessor(),
        requires_safety_checker=False,
    )


@architecture("Stable Video Diffusion", prompt=None, image=parts.picture(32, 32), num_frames=3)
def svd():
    unet = diffusers.UNetSpatioTemporalConditionModel(
        sample_size=16,
        block_out_channels=(32, 32),
        down_block_types=("CrossAttnDownBlockSpatioTemporal", "DownBlockSpatioTemporal"),
        up_block_types=("UpBlockSpatioTemporal", "CrossAttnUpBlockSpatioTemporal"),
        layers_per_block=1,
        cross_attention_dim=16,
        num_attention_heads=2,
        addition_time_embed_dim=8,
        projection_class_embeddings_input_dim=24,
        num_frames=3,
    )
    autoencoder = diffusers.AutoencoderKLTemporalDecoder(
        block_out_channels=(32, 32), down_block_types=("DownEncoderBlock2D",) * 2
    )
    scheduler = diffusers.EulerDiscreteScheduler(prediction_type="v_prediction")
    return diffusers.StableVideoDiffusionPipeline(
        autoencoder, clip_vision(), unet, scheduler, transformers.CLIPImageProcessor()
    )
