"""Components that several architectures have in common."""

import diffusers
import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers.pre_tokenizers import ByteLevel

from benchmarks.harness.models import t5_tokenizer

LANGUAGE_MODEL = {
    "vocab_size": 300,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "initializer_range": 0.3,  # so that a token's encoding depends on those before it
    "bos_token_id": None,
    "eos_token_id": None,
}

# ControlNets repeat the settings of their denoisers.
UNET = {
    "block_out_channels": (16, 32),
    "layers_per_block": 1,
    "norm_num_groups": 8,
    "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"),
    "attention_head_dim": 2,
    "cross_attention_dim": 16,
}
SDXL_UNET = {
    **UNET,
    "cross_attention_dim": 32,
    "addition_embed_type": "text_time",
    "addition_time_embed_dim": 8,
    "projection_class_embeddings_input_dim": 6 * 8 + 16,
}
SD3_TRANSFORMER = {
    "sample_size": 16,
    "in_channels": 4,
    "out_channels": 4,
    "num_layers": 2,
    "attention_head_dim": 8,
    "num_attention_heads": 2,
    "joint_attention_dim": 32,
    "caption_projection_dim": 16,
    "pooled_projection_dim": 32,
    "pos_embed_max_size": 48,
}
PACKED_LATENTS = {
    "in_channels": 16,
    "attention_head_dim": 16,
    "num_attention_heads": 2,
    "axes_dims_rope": (4, 6, 6),
}
TWO_STREAMS = {**PACKED_LATENTS, "num_layers": 1, "num_single_layers": 1, "joint_attention_dim": 32}
FLUX_TRANSFORMER = {**TWO_STREAMS, "pooled_projection_dim": 16, "guidance_embeds": True}
HUNYUAN_TRANSFORMER = {
    "in_channels": 4,
    "out_channels": 4,
    "num_attention_heads": 2,
    "attention_head_dim": 12,
    "num_layers": 1,
    "num_refiner_layers": 1,
    "text_embed_dim": 16,
}
WAN_TRANSFORMER = {
    "num_attention_heads": 2,
    "attention_head_dim": 12,
    "text_dim": 16,
    "ffn_dim": 32,
    "num_layers": 2,
    "rope_max_seq_len": 64,
}

_QWEN_ROPE = {"rope_type": "default", "mrope_section": [2, 1, 1], "rope_theta": 1e6}
QWEN_VL_TEXT = {**LANGUAGE_MODEL, "rope_parameters": _QWEN_ROPE}
QWEN_VL_VISION = {
    "depth": 1,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_heads": 1,
    "out_hidden_size": 16,
}


def picture(width, height, seed=0):
    """Smooth patches of colour, which are still there after any resizing."""
    patches = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), np.uint8)
    return Image.fromarray(patches).resize((width, height), Image.Resampling.BICUBIC)


def cut_out(width, height):
    """A picture that fades from transparent at the top to opaque at the bottom."""
    image = picture(width, height)
    image.putalpha(Image.linear_gradient("L").resize(image.size))
    return image


def film(width, height, frames, seed=0):
    return [picture(width, height, seed + index) for index in range(frames)]


def amplified(model):
    """Some models start with weights so small that the prompt makes no difference."""
    for name, weight in model.named_parameters():
        if weight.ndim > 1 and not name.endswith("gamma"):
            torch.nn.init.normal_(weight, std=1.5 * weight[0].numel() ** -0.5)
    return model


def flow_scheduler(**config):
    return diffusers.FlowMatchEulerDiscreteScheduler(**config)


def unet(**config):
    up = ("CrossAttnUpBlock2D", "UpBlock2D")
    return diffusers.UNet2DConditionModel(sample_size=16, up_block_types=up, **{**UNET, **config})


def byte_tokenizer(**special):
    """Qwen's tokenizer with a token for each byte. It also stands in for Llama's and Gemma's."""
    tokens = [*sorted(ByteLevel.alphabet()), "<|endoftext|>"]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    tokenizer = transformers.Qwen2Tokenizer(vocab=vocabulary, merges=[], **special)
    tokenizer.chat_template = "{% for m in messages %}user: {{ m.content }}{% endfor %}"
    return tokenizer


def language_model(cls, **config):
    settings = {**LANGUAGE_MODEL, "head_dim": 8, "pad_token_id": None, **config}
    return cls(cls.config_class(**settings))


def qwen_vl(**config):
    config = transformers.Qwen2_5_VLConfig(
        text_config=QWEN_VL_TEXT, vision_config=QWEN_VL_VISION, **config
    )
    return transformers.Qwen2_5_VLForConditionalGeneration(config)


def umt5():
    config = transformers.UMT5Config(
        vocab_size=len(t5_tokenizer()), d_model=16, d_kv=8, d_ff=32, num_layers=1, num_heads=2
    )
    return transformers.UMT5EncoderModel(config)


def qwen_vae(halvings=1, width=8, channels=4, **config):
    return diffusers.AutoencoderKLQwenImage(
        base_dim=width,
        z_dim=channels,
        temperal_downsample=[False] * halvings,
        latents_mean=[0.1] * channels,
        latents_std=[1.2] * channels,
        **{"dim_mult": [1] * halvings + [2], "num_res_blocks": 1, **config},
    )


def qwen_transformer(channels=4, **config):
    config = PACKED_LATENTS | {"in_channels": 4 * channels} | config
    return diffusers.QwenImageTransformer2DModel(
        **config, out_channels=channels, num_layers=2, joint_attention_dim=16
    )


def wan_parts(**vae):
    """All of a Wan pipeline but its denoisers."""
    return {
        "tokenizer": t5_tokenizer(),
        "text_encoder": umt5(),
        "vae": diffusers.AutoencoderKLWan(base_dim=4, dim_mult=[1] * 4, num_res_blocks=1, **vae),
        "scheduler": diffusers.UniPCMultistepScheduler(
            prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0
        ),
    }


def wan_transformer(**config):
    return diffusers.WanTransformer3DModel(**WAN_TRANSFORMER, **config)
