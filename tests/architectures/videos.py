"""Pipelines that make a video, from text, from pictures or from another video."""

import diffusers
import torch
import transformers

from benchmarks.harness.models import clip, clip_tokenizer, t5, t5_tokenizer, vae
from tests.architectures import parts
from tests.architectures.parts import byte_tokenizer, flow_scheduler, language_model
from tests.architectures.registry import architecture

_SHORT = {"max_sequence_length": 24, "num_frames": 5}


@architecture("Wan 2.1", **_SHORT)
def wan():
    return diffusers.WanPipeline(**parts.wan_parts(), transformer=parts.wan_transformer())


@architecture("Wan 2.1, image to video", **_SHORT, image=parts.picture(32, 32))
def wan_i2v():
    vision = transformers.CLIPVisionConfig(
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        image_size=32,
        patch_size=8,
    )
    return diffusers.WanImageToVideoPipeline(
        **parts.wan_parts(),
        image_encoder=transformers.CLIPVisionModel(vision),
        image_processor=transformers.CLIPImageProcessorPil(size=32, crop_size=32),
        transformer=parts.wan_transformer(in_channels=36, image_dim=16, added_kv_proj_dim=24),
    )


_ENDS = {"image": parts.picture(32, 32), "last_image": parts.picture(32, 32, seed=1)}


@architecture("Wan, first and last frame", **_SHORT, **_ENDS)
def wan_ends():
    transformer = parts.wan_transformer(in_channels=36)
    return diffusers.WanImageToVideoPipeline(**parts.wan_parts(), transformer=transformer)


@architecture("Wan, video to video", max_sequence_length=24, video=parts.film(32, 32, 5))
def wan_v2v():
    transformer = parts.wan_transformer()
    return diffusers.WanVideoToVideoPipeline(**parts.wan_parts(), transformer=transformer)


_MASK = [frame.convert("L") for frame in parts.film(32, 32, 5, seed=9)]


@architecture("Wan VACE", **_SHORT, video=parts.film(32, 32, 5), mask=_MASK)
def wan_vace():
    transformer = diffusers.WanVACETransformer3DModel(**parts.WAN_TRANSFORMER, vace_layers=[0, 1])
    return diffusers.WanVACEPipeline(**parts.wan_parts(), transformer=transformer)


@architecture("Wan 2.2, two denoisers", **_SHORT)
def wan22():
    return diffusers.WanPipeline(
        **parts.wan_parts(),
        transformer=parts.wan_transformer(),
        transformer_2=parts.wan_transformer(),
        boundary_ratio=0.875,
    )


@architecture("Wan 2.2 TI2V", **_SHORT, width=64, height=64)
def wan_ti2v():
    patched = {"in_channels": 12, "out_channels": 12, "patch_size": 2, "scale_factor_spatial": 16}
    return diffusers.WanPipeline(
        **parts.wan_parts(**patched, is_residual=True),
        transformer=parts.wan_transformer(),
        expand_timesteps=True,
    )


@architecture("SkyReels V2", **_SHORT)
def skyreels():
    transformer = diffusers.SkyReelsV2Transformer3DModel(**parts.WAN_TRANSFORMER)
    return diffusers.SkyReelsV2Pipeline(**parts.wan_parts(), transformer=transformer)


_LTX_VAE = {
    "latent_channels": 4,
    "block_out_channels": (8, 8),
    "decoder_block_out_channels": (8, 8),
    "layers_per_block": (1, 1, 1),
    "decoder_layers_per_block": (1, 1, 1),
    "spatio_temporal_scaling": (True, True),
    "decoder_spatio_temporal_scaling": (True, True),
    "decoder_inject_noise": (False, False, False),
    "upsample_residual": (False, False),
    "upsample_factor": (1, 1),
    "patch_size": 2,
}
_LTX_TRANSFORMER = {
    "in_channels": 4,
    "out_channels": 4,
    "num_attention_heads": 2,
    "attention_head_dim": 12,
    "cross_attention_dim": 24,
    "num_layers": 1,
}


@architecture("LTX-Video", **_SHORT)
def ltx():
    return diffusers.LTXPipeline(
        scheduler=flow_scheduler(use_dynamic_shifting=True),
        vae=diffusers.AutoencoderKLLTXVideo(**_LTX_VAE),
        text_encoder=t5(32, 1),
        tokenizer=t5_tokenizer(),
        transformer=diffusers.LTXVideoTransformer3DModel(**_LTX_TRANSFORMER, caption_channels=32),
    )


@architecture("CogVideoX", **_SHORT)
def cogvideox():
    return diffusers.CogVideoXPipeline(
        tokenizer=t5_tokenizer(),
        text_encoder=t5(32, 1),
        vae=diffusers.AutoencoderKLCogVideoX(
            block_out_channels=(8,) * 4, latent_channels=4, layers_per_block=1, norm_num_groups=2
        ),
        transformer=diffusers.CogVideoXTransformer3DModel(
            in_channels=4,
            out_channels=4,
            num_attention_heads=2,
            attention_head_dim=16,
            num_layers=2,
            time_embed_dim=16,
            text_embed_dim=32,
            sample_width=16,
            sample_height=16,
            sample_frames=9,
            use_rotary_positional_embeddings=True,
        ),
        # Its loop carries the last estimate from step to step, outside the scheduler.
        scheduler=diffusers.CogVideoXDPMScheduler(prediction_type="v_prediction"),
    )


@architecture("HunyuanVideo", **_SHORT, prompt_template={"template": "{}", "crop_start": 0})
def hunyuan_video():
    return diffusers.HunyuanVideoPipeline(
        text_encoder=language_model(transformers.LlamaModel, num_hidden_layers=3),
        tokenizer=byte_tokenizer(),
        text_encoder_2=clip(16, 1),
        tokenizer_2=clip_tokenizer(),
        vae=diffusers.AutoencoderKLHunyuanVideo(
            latent_channels=4, block_out_channels=(8,) * 4, layers_per_block=1, norm_num_groups=2
        ),
        transformer=diffusers.HunyuanVideoTransformer3DModel(
            **parts.HUNYUAN_TRANSFORMER,
            num_single_layers=1,
            pooled_projection_dim=16,
            rope_axes_dim=(4, 4, 4),
        ),
        scheduler=flow_scheduler(shift=7.0),
    )


@architecture("Mochi 1", max_sequence_length=24, num_frames=7)
def mochi():
    transformer = diffusers.MochiTransformer3DModel(
        num_attention_heads=2,
        attention_head_dim=8,
        num_layers=2,
        pooled_projection_dim=16,
        text_embed_dim=32,
        time_embed_dim=16,
    )
    torch.nn.init.normal_(transformer.pos_frequencies, std=0.1)
    return diffusers.MochiPipeline(
        scheduler=flow_scheduler(invert_sigmas=True),
        vae=diffusers.AutoencoderKLMochi(
            encoder_block_out_channels=(32,) * 4,
            decoder_block_out_channels=(32,) * 4,
            layers_per_block=(1, 0, 0, 0, 1),
        ),
        text_encoder=t5(32, 1),
        tokenizer=t5_tokenizer(),
        transformer=transformer,
    )


@architecture("Latte", width=16, height=16, clean_caption=False)
def latte():
    return diffusers.LattePipeline(
        tokenizer=t5_tokenizer(),
        text_encoder=t5(32, 1),
        vae=vae((8, 16), 4),
        transformer=diffusers.LatteTransformer3DModel(
            sample_size=16,
            patch_size=2,
            in_channels=4,
            out_channels=8,
            num_layers=1,
            num_attention_heads=2,
            attention_head_dim=8,
            cross_attention_dim=16,
            caption_channels=32,
            norm_type="ada_norm_single",
            norm_elementwise_affine=False,
        ),
        scheduler=diffusers.DDIMScheduler(),
    )
