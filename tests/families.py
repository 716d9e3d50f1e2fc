"""Miniature checkpoints of real architectures, with random weights, and the stock oracle."""

import functools

import diffusers
import numpy as np
import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

from benchmarks import models
from benchmarks.models import clip, clip_tokenizer, t5, t5_tokenizer, vae


def unet(**config):
    return diffusers.UNet2DConditionModel(
        sample_size=16,
        block_out_channels=(16, 32),
        layers_per_block=1,
        norm_num_groups=8,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        attention_head_dim=2,
        **{"cross_attention_dim": 16, **config},
    )


def qwen_tokenizer():
    tokens = [*sorted(ByteLevel.alphabet()), "<|endoftext|>"]
    tokenizer = transformers.Qwen2Tokenizer(vocab={t: i for i, t in enumerate(tokens)}, merges=[])
    tokenizer.chat_template = "{% for m in messages %}user: {{ m.content }}{% endfor %}"
    return tokenizer


LANGUAGE_MODEL = {
    "vocab_size": 300,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "bos_token_id": None,
    "eos_token_id": None,
}


def sd():
    return models.stable_diffusion(unet(), clip(16, 2), vae((8, 16), 4))


def pag():
    parts = sd().components
    return diffusers.StableDiffusionPAGPipeline(**parts, requires_safety_checker=False)


def sdxl():
    return diffusers.StableDiffusionXLPipeline(
        vae=vae((8, 16), 4),
        text_encoder=clip(16, 2),
        text_encoder_2=clip(16, 2, projected=True),
        tokenizer=clip_tokenizer(),
        tokenizer_2=clip_tokenizer(),
        unet=unet(
            cross_attention_dim=32,
            addition_embed_type="text_time",
            addition_time_embed_dim=8,
            projection_class_embeddings_input_dim=6 * 8 + 16,
        ),
        scheduler=diffusers.EulerAncestralDiscreteScheduler(beta_end=0.004),
    )


def sd3():
    return diffusers.StableDiffusion3Pipeline(
        transformer=diffusers.SD3Transformer2DModel(
            sample_size=16,
            in_channels=4,
            out_channels=4,
            num_layers=2,
            attention_head_dim=8,
            num_attention_heads=2,
            joint_attention_dim=32,
            caption_projection_dim=16,
            pooled_projection_dim=32,
            pos_embed_max_size=48,
        ),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=vae((8, 16), 4, shift_factor=0.1, scaling_factor=1.5),
        text_encoder=clip(16, 2, projected=True),
        text_encoder_2=clip(16, 2, projected=True),
        text_encoder_3=t5(32, 2),
        tokenizer=clip_tokenizer(),
        tokenizer_2=clip_tokenizer(),
        tokenizer_3=t5_tokenizer(),
    )


def flux():
    transformer = diffusers.FluxTransformer2DModel(
        in_channels=16,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=32,
        pooled_projection_dim=16,
        guidance_embeds=True,
        axes_dims_rope=(4, 6, 6),
    )
    return models.flux(transformer, clip(16, 2), t5(32, 2), vae((8, 16), 4, shift_factor=0.1))


def qwen_image():
    rope = {"rope_type": "default", "mrope_section": [2, 1, 1], "rope_theta": 1e6}
    config = transformers.Qwen2_5_VLConfig(
        text_config={**LANGUAGE_MODEL, "rope_parameters": rope},
        vision_config={
            "depth": 1,
            "hidden_size": 8,
            "intermediate_size": 8,
            "num_heads": 1,
            "out_hidden_size": 16,
        },
    )
    return diffusers.QwenImagePipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=diffusers.AutoencoderKLQwenImage(
            base_dim=8,
            z_dim=4,
            dim_mult=[1, 2],
            num_res_blocks=1,
            temperal_downsample=[False],
            latents_mean=[0.1] * 4,
            latents_std=[1.2] * 4,
        ),
        text_encoder=transformers.Qwen2_5_VLForConditionalGeneration(config),
        tokenizer=qwen_tokenizer(),
        transformer=diffusers.QwenImageTransformer2DModel(
            in_channels=16,
            out_channels=4,
            num_layers=2,
            attention_head_dim=16,
            num_attention_heads=2,
            joint_attention_dim=16,
            axes_dims_rope=(4, 6, 6),
        ),
    )


def pixart():
    # The pipeline makes every picture at one of its native sizes, of which 256 px is the smallest.
    return diffusers.PixArtAlphaPipeline(
        tokenizer=t5_tokenizer(),
        text_encoder=t5(32, 2),
        vae=vae((4, 4, 8, 8), 4),
        transformer=diffusers.PixArtTransformer2DModel(
            sample_size=32,
            num_layers=1,
            num_attention_heads=2,
            attention_head_dim=8,
            cross_attention_dim=16,
            caption_channels=32,
        ),
        scheduler=diffusers.DDIMScheduler(),
    )


def z_image():
    transformer = diffusers.ZImageTransformer2DModel(
        in_channels=4,
        dim=32,
        n_layers=1,
        n_refiner_layers=1,
        n_heads=2,
        n_kv_heads=2,
        cap_feat_dim=16,
        axes_dims=[4, 6, 6],
        axes_lens=[1024, 64, 64],
    )
    for token in (transformer.x_pad_token, transformer.cap_pad_token):
        torch.nn.init.normal_(token)  # the constructor leaves these uninitialised
    return diffusers.ZImagePipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=vae((8, 16), 4, shift_factor=0.1),
        text_encoder=transformers.Qwen3Model(
            transformers.Qwen3Config(**LANGUAGE_MODEL, head_dim=8)
        ),
        tokenizer=qwen_tokenizer(),
        transformer=transformer,
    )


def wan():
    config = transformers.UMT5Config(
        vocab_size=len(t5_tokenizer()), d_model=16, d_kv=8, d_ff=32, num_layers=1, num_heads=2
    )
    return diffusers.WanPipeline(
        tokenizer=t5_tokenizer(),
        text_encoder=transformers.UMT5EncoderModel(config),
        vae=diffusers.AutoencoderKLWan(base_dim=4, dim_mult=[1, 1, 1, 1], num_res_blocks=1),
        scheduler=diffusers.UniPCMultistepScheduler(
            prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0
        ),
        transformer=diffusers.WanTransformer3DModel(
            num_attention_heads=2,
            attention_head_dim=12,
            text_dim=16,
            ffn_dim=32,
            num_layers=2,
            rope_max_seq_len=64,
        ),
    )


IMAGE_FAMILIES = ["sd", "sdxl", "sd3", "flux", "qwen_image", "pixart", "z_image", "pag"]
FAMILIES = [*IMAGE_FAMILIES, "wan"]

_EXTRA_ARGUMENTS = {
    "sd3": {"max_sequence_length": 24},
    "flux": {"max_sequence_length": 24},
    "qwen_image": {"negative_prompt": "a blurred photo"},
    "pixart": {"max_sequence_length": 24},
    "z_image": {"max_sequence_length": 64},
    "wan": {"max_sequence_length": 24, "num_frames": 5},
}


def arguments(family, **changes):
    """A small request that this family accepts."""
    common = {"prompt": "a photo of a cat", "num_inference_steps": 12, "width": 32, "height": 32}
    return {**common, **_EXTRA_ARGUMENTS.get(family, {}), **changes}


def build(family, folder):
    torch.manual_seed(0)
    globals()[family]().save_pretrained(folder)
    return folder


@functools.cache
def stock_pipeline(folder, dtype=torch.float32, device="cpu"):
    pipeline = diffusers.DiffusionPipeline.from_pretrained(
        folder, dtype=dtype, trust_remote_code=True
    )
    pipeline.set_progress_bar_config(disable=True)
    return pipeline.to(device)


def stock(folder, arguments, seed, dtype=torch.float32, device="cpu"):
    generator = torch.Generator("cpu").manual_seed(seed)
    pipeline = stock_pipeline(folder, dtype, device)
    return pipeline(**arguments, generator=generator, output_type="np")[0]


def assert_matches(array, expected):
    """Within 1 of 255, against a picture that has something in it."""
    assert array.shape == expected.shape
    assert expected.std() > 0.01
    assert np.abs(array - expected).max() <= 1 / 255


def assert_image_is_stock(image, folder, arguments, seed):
    expected = (stock(folder, arguments, seed)[0] * 255).round()
    assert expected.std() > 2
    np.testing.assert_allclose(np.asarray(image, float), expected, rtol=0, atol=1)
