"""Real architectures with random weights, which take as long to run as trained ones."""

import re
import string
from collections.abc import Iterable, Mapping
from typing import Any

import diffusers
import torch
import transformers

from stages.demo.train import word_tokenizer

WORDS = ["on", "background", "red", "blue", "green", "circle", "square", "photo", "of", "cat"]


def clip_tokenizer() -> Any:
    return word_tokenizer(WORDS, max_length=77)


def t5_tokenizer() -> Any:
    pieces = ["<pad>", "</s>", "<unk>", "▁", *(f"▁{word}" for word in WORDS)]
    pieces += string.ascii_letters + string.digits + string.punctuation
    return transformers.T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=0)


def clip(width: int, layers: int, projected: bool = False, words: int | None = None) -> Any:
    tokenizer = clip_tokenizer()
    config = transformers.CLIPTextConfig(
        vocab_size=words or len(tokenizer),
        hidden_size=width,
        projection_dim=width,
        intermediate_size=4 * width,
        num_hidden_layers=layers,
        num_attention_heads=max(2, width // 64),
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
    cls = transformers.CLIPTextModelWithProjection if projected else transformers.CLIPTextModel
    return cls(config)


def t5(width: int, layers: int, words: int | None = None) -> Any:
    config = transformers.T5Config(
        vocab_size=words or len(t5_tokenizer()),
        d_model=width,
        d_kv=min(64, width),
        d_ff=width * 5 // 2,
        num_layers=layers,
        num_heads=max(1, width // 64),
        feed_forward_proj="gated-gelu",
    )
    return transformers.T5EncoderModel(config)


def vae(channels: tuple[int, ...], latent_channels: int, layers: int = 1, **config: Any) -> Any:
    return diffusers.AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * len(channels),
        up_block_types=("UpDecoderBlock2D",) * len(channels),
        block_out_channels=channels,
        latent_channels=latent_channels,
        layers_per_block=layers,
        norm_num_groups=min(32, channels[0] // 2),
        **config,
    )


def flux(transformer: Any, text_encoder: Any, text_encoder_2: Any, autoencoder: Any) -> Any:
    return diffusers.FluxPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True),
        vae=autoencoder,
        text_encoder=text_encoder,
        tokenizer=clip_tokenizer(),
        text_encoder_2=text_encoder_2,
        tokenizer_2=t5_tokenizer(),
        transformer=transformer,
    )


def flux_9m(text_width: int = 256, text_layers: int = 2) -> Any:
    """8 heads of 32, 2 double and 4 single blocks."""
    torch.manual_seed(0)
    transformer = diffusers.FluxTransformer2DModel(
        num_layers=2,
        num_single_layers=4,
        attention_head_dim=32,
        num_attention_heads=8,
        joint_attention_dim=text_width,
        pooled_projection_dim=64,
        axes_dims_rope=(8, 12, 12),
    )
    encoders = clip(64, 2), t5(text_width, text_layers)
    return flux(transformer, *encoders, vae((16, 32, 32, 64), 16, shift_factor=0.1))


def flux_9m_heavy_encoder() -> Any:
    """Its T5 of 41M parameters does as much arithmetic for a prompt as four steps at 128 px."""
    return flux_9m(text_width=768, text_layers=6)


def flux_340m() -> Any:
    """12 heads of 64, 6 double and 24 single blocks."""
    torch.manual_seed(0)
    transformer = diffusers.FluxTransformer2DModel(
        num_layers=6,
        num_single_layers=24,
        attention_head_dim=64,
        num_attention_heads=12,
        joint_attention_dim=64,
        pooled_projection_dim=64,
        axes_dims_rope=(16, 24, 24),
    )
    return flux(transformer, clip(64, 2), t5(64, 2), vae((16, 32, 32, 64), 16, shift_factor=0.1))


def thin_flux() -> Any:
    """As many blocks as FLUX.1, with one small head."""
    transformer = diffusers.FluxTransformer2DModel(
        attention_head_dim=32,
        num_attention_heads=1,
        joint_attention_dim=64,
        pooled_projection_dim=64,
        axes_dims_rope=(8, 12, 12),
        guidance_embeds=True,
    )
    return flux(transformer, clip(64, 2), t5(64, 2), vae((16, 32, 32, 64), 16, shift_factor=0.1))


def thin_sdxl() -> Any:
    """As many blocks as SDXL."""
    return sdxl_23m(channels=(32, 32, 96), depths=(1, 2, 10))


def sdxl_23m(
    channels: tuple[int, ...] = (64, 128, 192), depths: tuple[int, ...] = (1, 1, 2)
) -> Any:
    """SDXL's layout, with three levels of which the first has no attention."""
    torch.manual_seed(0)
    unet = diffusers.UNet2DConditionModel(
        sample_size=16,
        block_out_channels=channels,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        transformer_layers_per_block=depths,
        attention_head_dim=(2, 4, 6),
        cross_attention_dim=192,
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=32,
        projection_class_embeddings_input_dim=6 * 32 + 128,
    )
    return diffusers.StableDiffusionXLPipeline(
        vae=vae((16, 32, 32, 64), 4),
        text_encoder=clip(64, 2),
        text_encoder_2=clip(128, 2, projected=True),
        tokenizer=clip_tokenizer(),
        tokenizer_2=clip_tokenizer(),
        unet=unet,
        scheduler=diffusers.EulerDiscreteScheduler(beta_end=0.004),
    )


def wan(denoisers: Iterable[Any], text_config: Any, autoencoder: Any) -> Any:
    """Wan 2.2, in which a second denoiser takes over from the first."""
    first, second = denoisers
    return diffusers.WanPipeline(
        tokenizer=t5_tokenizer(),
        text_encoder=transformers.UMT5EncoderModel(text_config),
        vae=autoencoder,
        scheduler=diffusers.UniPCMultistepScheduler(
            prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0
        ),
        transformer=first,
        transformer_2=second,
        boundary_ratio=0.875,
    )


def small_wan() -> Any:
    sizes = {"num_attention_heads": 2, "attention_head_dim": 24, "ffn_dim": 96, "num_layers": 2}
    denoisers = (diffusers.WanTransformer3DModel(text_dim=64, **sizes) for _ in range(2))
    text = {"d_model": 64, "d_kv": 32, "d_ff": 96, "num_layers": 1, "num_heads": 2}
    config = transformers.UMT5Config(vocab_size=len(t5_tokenizer()), **text)
    return wan(denoisers, config, diffusers.AutoencoderKLWan(base_dim=8, num_res_blocks=1))


def oobleck(latent_channels: int, hops: tuple[int, ...], rate: int, width: int = 4) -> Any:
    """A VAE for sound, which stays within a file's full scale."""
    model = diffusers.AutoencoderOobleck(
        encoder_hidden_size=2 * latent_channels,
        downsampling_ratios=list(hops),
        channel_multiples=[1] * len(hops),
        decoder_channels=width,
        decoder_input_channels=latent_channels,
        sampling_rate=rate,
    )
    model.decoder.conv2.weight_g.data *= 0.5
    return model


def ace_step(autoencoder: Any) -> Any:
    channels, tokenizer = autoencoder.config.decoder_input_channels, t5_tokenizer()
    sizes = {"hidden_size": 16, "intermediate_size": 32, "head_dim": 8, "sliding_window": 16}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2}
    conditions = diffusers.AceStepConditionEncoder(
        **sizes,
        text_hidden_dim=16,
        timbre_hidden_dim=channels,
        num_lyric_encoder_hidden_layers=1,
        num_timbre_encoder_hidden_layers=1,
    )
    conditions.silence_latent.normal_()
    text = {"num_hidden_layers": 2, "vocab_size": len(tokenizer), "initializer_range": 0.3}
    return diffusers.AceStepPipeline(
        vae=autoencoder,
        text_encoder=transformers.Qwen3Model(transformers.Qwen3Config(**sizes, **text)),
        tokenizer=tokenizer,
        transformer=diffusers.AceStepTransformer1DModel(
            **sizes,
            num_hidden_layers=2,
            in_channels=3 * channels,
            audio_acoustic_hidden_dim=channels,
        ),
        condition_encoder=conditions,
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(num_train_timesteps=1),
    )


def stable_diffusion(unet: Any, text_encoder: Any, autoencoder: Any) -> Any:
    return diffusers.StableDiffusionPipeline(
        vae=autoencoder,
        text_encoder=text_encoder,
        tokenizer=clip_tokenizer(),
        unet=unet,
        scheduler=diffusers.DPMSolverMultistepScheduler(steps_offset=1),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )


def random_lora(
    modules: Mapping[str, torch.nn.Module], rank: int, seed: int
) -> dict[str, torch.Tensor]:
    """In diffusers' format, on the attention and feed-forward layers of these components."""
    generator, weights = torch.Generator().manual_seed(seed), {}
    for component, module in modules.items():
        for path, layer in module.named_modules():
            if isinstance(layer, torch.nn.Linear) and re.search(r"attn|ff|mlp", path):
                shapes = {"A": (rank, layer.in_features), "B": (layer.out_features, rank)}
                for half, shape in shapes.items():
                    values = torch.randn(shape, generator=generator) * 0.7 / shape[1] ** 0.5
                    weights[f"{component}.{path}.lora_{half}.weight"] = values
    return weights
