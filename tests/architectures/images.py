"""Pipelines that make a picture from text."""

import string

import diffusers
import torch
import transformers

from benchmarks.harness import models
from benchmarks.harness.models import clip, clip_tokenizer, t5, t5_tokenizer, vae
from tests.architectures import parts
from tests.architectures.parts import byte_tokenizer, flow_scheduler, language_model
from tests.architectures.registry import architecture


@architecture("Stable Diffusion")
def sd():
    return models.stable_diffusion(parts.unet(), clip(16, 2), vae((8, 16), 4))


@architecture("Stable Diffusion with PAG")
def pag():
    return diffusers.StableDiffusionPAGPipeline(**sd().components, requires_safety_checker=False)


@architecture("SDXL")
def sdxl():
    return diffusers.StableDiffusionXLPipeline(
        vae=vae((8, 16), 4),
        text_encoder=clip(16, 2),
        text_encoder_2=clip(16, 2, projected=True),
        tokenizer=clip_tokenizer(),
        tokenizer_2=clip_tokenizer(),
        unet=parts.unet(**parts.SDXL_UNET),
        scheduler=diffusers.EulerAncestralDiscreteScheduler(beta_end=0.004),
    )


@architecture("Stable Diffusion 3", max_sequence_length=24)
def sd3():
    return diffusers.StableDiffusion3Pipeline(
        transformer=diffusers.SD3Transformer2DModel(**parts.SD3_TRANSFORMER),
        scheduler=flow_scheduler(),
        vae=vae((8, 16), 4, shift_factor=0.1, scaling_factor=1.5),
        text_encoder=clip(16, 2, projected=True),
        text_encoder_2=clip(16, 2, projected=True),
        text_encoder_3=t5(32, 2),
        tokenizer=clip_tokenizer(),
        tokenizer_2=clip_tokenizer(),
        tokenizer_3=t5_tokenizer(),
    )


@architecture("FLUX.1", max_sequence_length=24)
def flux():
    transformer = diffusers.FluxTransformer2DModel(**parts.FLUX_TRANSFORMER)
    return models.flux(transformer, clip(16, 2), t5(32, 2), vae((8, 16), 4, shift_factor=0.1))


@architecture("FLUX.2 klein", max_sequence_length=32)
def flux2():
    settings = {**parts.TWO_STREAMS, "joint_attention_dim": 3 * 16, "axes_dims_rope": (4,) * 4}
    return diffusers.Flux2KleinPipeline(
        scheduler=flow_scheduler(),
        vae=diffusers.AutoencoderKLFlux2(
            down_block_types=("DownEncoderBlock2D",) * 2,
            up_block_types=("UpDecoderBlock2D",) * 2,
            block_out_channels=(8, 16),
            layers_per_block=1,
            latent_channels=4,
            norm_num_groups=4,
        ),
        # The pipeline reads layers 9, 18 and 27.
        text_encoder=language_model(transformers.Qwen3ForCausalLM, num_hidden_layers=27),
        tokenizer=byte_tokenizer(),
        transformer=parts.amplified(
            diffusers.Flux2Transformer2DModel(**settings, guidance_embeds=False)
        ),
    )


@architecture("Chroma", max_sequence_length=24)
def chroma():
    return diffusers.ChromaPipeline(
        scheduler=flow_scheduler(),
        vae=vae((8, 16), 4, shift_factor=0.1),
        text_encoder=t5(32, 2),
        tokenizer=t5_tokenizer(),
        transformer=diffusers.ChromaTransformer2DModel(
            **parts.TWO_STREAMS,
            approximator_num_channels=16,
            approximator_hidden_dim=32,
            approximator_layers=1,
        ),
    )


@architecture("Ovis-Image")
def ovis_image():
    settings = {**parts.TWO_STREAMS, "joint_attention_dim": 16, "out_channels": 16}
    return diffusers.OvisImagePipeline(
        scheduler=flow_scheduler(),
        vae=vae((8, 16), 4, shift_factor=0.1),
        text_encoder=language_model(transformers.Qwen3Model),
        tokenizer=byte_tokenizer(),
        transformer=parts.amplified(diffusers.OvisImageTransformer2DModel(**settings)),
    )


@architecture("Qwen-Image", negative_prompt="a blurred photo")
def qwen_image():
    return diffusers.QwenImagePipeline(
        scheduler=flow_scheduler(),
        vae=parts.qwen_vae(),
        text_encoder=parts.qwen_vl(),
        tokenizer=byte_tokenizer(),
        transformer=parts.amplified(parts.qwen_transformer()),
    )


@architecture("Krea 2", max_sequence_length=256)
def krea2():
    config = transformers.Qwen3VLConfig(
        text_config={**parts.QWEN_VL_TEXT, "head_dim": 8}, vision_config=parts.QWEN_VL_VISION
    )
    return diffusers.Krea2Pipeline(
        scheduler=flow_scheduler(use_dynamic_shifting=True),
        vae=parts.qwen_vae(),
        text_encoder=transformers.Qwen3VLModel(config),
        tokenizer=byte_tokenizer(),
        transformer=parts.amplified(
            diffusers.Krea2Transformer2DModel(
                **parts.PACKED_LATENTS,
                num_layers=1,
                num_key_value_heads=1,
                intermediate_size=32,
                timestep_embed_dim=16,
                text_hidden_dim=16,
                num_text_layers=2,
                text_num_attention_heads=2,
                text_num_key_value_heads=1,
                text_intermediate_size=32,
                num_layerwise_text_blocks=1,
                num_refiner_text_blocks=1,
            )
        ),
        text_encoder_select_layers=(1, 2),
    )


@architecture("Anima")
def anima():
    pipeline = diffusers.AnimaModularPipeline()
    pipeline.update_components(
        text_encoder=language_model(transformers.Qwen3Model),
        tokenizer=byte_tokenizer(),
        t5_tokenizer=t5_tokenizer(),
        text_conditioner=diffusers.AnimaTextConditioner(
            source_dim=16,
            target_dim=16,
            model_dim=16,
            num_layers=1,
            num_attention_heads=2,
            target_vocab_size=len(t5_tokenizer()),
            min_sequence_length=32,
        ),
        transformer=diffusers.CosmosTransformer3DModel(
            in_channels=4,
            out_channels=4,
            num_attention_heads=2,
            attention_head_dim=12,
            num_layers=2,
            text_embed_dim=16,
            adaln_lora_dim=8,
            extra_pos_embed_type=None,
            concat_padding_mask=False,  # which would need torchvision
        ),
        # Its blocks take for granted a VAE that shrinks a side eight times.
        vae=parts.qwen_vae(halvings=3, width=4),
        scheduler=flow_scheduler(shift=3.0),
    )
    return pipeline


@architecture("PixArt", max_sequence_length=24)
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


@architecture("Sana", max_sequence_length=24, use_resolution_binning=False)
def sana():
    levels = {
        f"{half}_{name}": value
        for half in ("encoder", "decoder")
        for name, value in {
            "block_types": "ResBlock",
            "block_out_channels": (8,) * 4,
            "layers_per_block": (1,) * 4,
            "qkv_multiscales": ((),) * 4,
        }.items()
    }
    return diffusers.SanaPipeline(
        tokenizer=byte_tokenizer(),
        text_encoder=language_model(transformers.Gemma2Model),
        vae=diffusers.AutoencoderDC(latent_channels=4, scaling_factor=0.4, **levels),
        transformer=diffusers.SanaTransformer2DModel(
            sample_size=16,
            in_channels=4,
            out_channels=4,
            num_layers=1,
            num_attention_heads=2,
            attention_head_dim=8,
            num_cross_attention_heads=2,
            cross_attention_head_dim=8,
            cross_attention_dim=16,
            caption_channels=16,
        ),
        scheduler=diffusers.DPMSolverMultistepScheduler(
            prediction_type="flow_prediction", use_flow_sigmas=True
        ),
    )


@architecture("Z-Image", max_sequence_length=64)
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
        scheduler=flow_scheduler(),
        vae=vae((8, 16), 4, shift_factor=0.1),
        text_encoder=language_model(transformers.Qwen3Model),
        tokenizer=byte_tokenizer(),
        transformer=transformer,
    )


@architecture("Lumina Image 2", max_sequence_length=48, system_prompt="Draw")
def lumina2():
    return diffusers.Lumina2Pipeline(
        transformer=diffusers.Lumina2Transformer2DModel(
            sample_size=8,
            in_channels=4,
            hidden_size=32,
            num_layers=1,
            num_refiner_layers=1,
            num_attention_heads=2,
            num_kv_heads=1,
            multiple_of=16,
            axes_dim_rope=(4, 6, 6),
            cap_feat_dim=16,
        ),
        scheduler=flow_scheduler(),
        vae=vae((4, 4, 8, 8), 4, shift_factor=0.1),
        text_encoder=language_model(transformers.Gemma2Model),
        tokenizer=byte_tokenizer(),
    )


@architecture("AuraFlow", max_sequence_length=24)
def aura_flow():
    return diffusers.AuraFlowPipeline(
        tokenizer=t5_tokenizer(),
        text_encoder=parts.umt5(),
        vae=vae((8, 16), 4),
        transformer=parts.amplified(
            diffusers.AuraFlowTransformer2DModel(
                sample_size=16,
                num_mmdit_layers=1,
                num_single_dit_layers=1,
                attention_head_dim=8,
                num_attention_heads=2,
                joint_attention_dim=16,
                caption_projection_dim=16,
            )
        ),
        scheduler=flow_scheduler(),
    )


@architecture("HiDream-I1", max_sequence_length=24)
def hidream():
    config = clip(16, 1).config
    config.max_position_embeddings = 128
    return diffusers.HiDreamImagePipeline(
        scheduler=flow_scheduler(),
        vae=vae((4, 4), 4, shift_factor=0.1, mid_block_add_attention=False),
        text_encoder=transformers.CLIPTextModelWithProjection(config),
        tokenizer=clip_tokenizer(),
        text_encoder_2=transformers.CLIPTextModelWithProjection(config),
        tokenizer_2=clip_tokenizer(),
        text_encoder_3=t5(32, 1),
        tokenizer_3=t5_tokenizer(),
        text_encoder_4=language_model(transformers.LlamaForCausalLM),
        tokenizer_4=byte_tokenizer(),
        transformer=diffusers.HiDreamImageTransformer2DModel(
            patch_size=8,  # the pipeline always works on 128 by 128 latents
            in_channels=4,
            num_layers=1,
            num_single_layers=1,
            attention_head_dim=8,
            num_attention_heads=2,
            caption_channels=[32, 16],
            text_emb_dim=32,
            axes_dims_rope=(4, 2, 2),
            llama_layers=(0, 1),
        ),
    )


@architecture("CogView3 Plus", max_sequence_length=24)
def cogview3():
    return diffusers.CogView3PlusPipeline(
        tokenizer=t5_tokenizer(),
        text_encoder=t5(32, 2),
        vae=vae((8, 16), 4),
        transformer=diffusers.CogView3PlusTransformer2DModel(**_COGVIEW, text_embed_dim=32),
        scheduler=diffusers.CogVideoXDDIMScheduler(),
    )


@architecture("CogView4")
def cogview4():
    return diffusers.CogView4Pipeline(
        tokenizer=byte_tokenizer(bos_token="<|endoftext|>", add_bos_token=True),
        text_encoder=language_model(transformers.GlmModel),
        vae=vae((8, 16), 4),
        transformer=diffusers.CogView4Transformer2DModel(**_COGVIEW, text_embed_dim=16),
        scheduler=flow_scheduler(use_dynamic_shifting=True, time_shift_type="linear"),
    )


_COGVIEW = {
    "sample_size": 16,
    "in_channels": 4,
    "out_channels": 4,
    "num_layers": 2,
    "attention_head_dim": 8,
    "num_attention_heads": 2,
    "time_embed_dim": 16,
    "condition_dim": 4,
    "pos_embed_max_size": 32,
}


@architecture("HunyuanDiT", use_resolution_binning=False)
def hunyuan_dit():
    letters = [prefix + letter for prefix in ("", "##") for letter in string.ascii_lowercase]
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters]
    return diffusers.HunyuanDiTPipeline(
        vae=vae((4, 4, 8, 8), 4),
        text_encoder=transformers.BertModel(transformers.BertConfig(**parts.LANGUAGE_MODEL)),
        tokenizer=transformers.BertTokenizer(vocab={t: i for i, t in enumerate(tokens)}),
        text_encoder_2=t5(32, 1),
        tokenizer_2=t5_tokenizer(),
        transformer=diffusers.HunyuanDiT2DModel(
            sample_size=8,
            patch_size=2,
            in_channels=4,
            num_layers=2,
            attention_head_dim=8,
            num_attention_heads=2,
            hidden_size=16,
            cross_attention_dim=16,
            cross_attention_dim_t5=32,
            pooled_projection_dim=16,
        ),
        scheduler=diffusers.DDPMScheduler(prediction_type="v_prediction"),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )


@architecture("HunyuanImage 2.1")
def hunyuan_image():
    return diffusers.HunyuanImagePipeline(
        scheduler=flow_scheduler(shift=5.0),
        vae=diffusers.AutoencoderKLHunyuanImage(
            in_channels=3,
            out_channels=3,
            latent_channels=4,
            block_out_channels=(32, 32),
            layers_per_block=1,
            spatial_compression_ratio=2,
            sample_size=32,
            scaling_factor=0.75,
        ),
        text_encoder=parts.qwen_vl(),
        tokenizer=byte_tokenizer(),
        text_encoder_2=t5(32, 1),
        tokenizer_2=t5_tokenizer(),
        transformer=parts.amplified(
            diffusers.HunyuanImageTransformer2DModel(
                # One head and one block, since every prompt is padded to a thousand tokens.
                **parts.HUNYUAN_TRANSFORMER | {"num_attention_heads": 1, "num_refiner_layers": 0},
                num_single_layers=0,
                patch_size=(2, 2),
                text_embed_2_dim=32,
                rope_axes_dim=(6, 6),
            )
        ),
        guider=diffusers.AdaptiveProjectedMixGuidance(),
        ocr_guider=diffusers.AdaptiveProjectedMixGuidance(),
    )


@architecture("Kandinsky 3", width=64, height=64)
def kandinsky3():
    return diffusers.Kandinsky3Pipeline(
        tokenizer=t5_tokenizer(),
        text_encoder=t5(32, 1),
        unet=diffusers.Kandinsky3UNet(
            time_embedding_dim=16,
            groups=2,
            attention_head_dim=8,
            layers_per_block=2,
            block_out_channels=(32, 64),
            cross_attention_dim=16,
            encoder_hid_dim=32,
        ),
        scheduler=diffusers.DDPMScheduler(beta_schedule="squaredcos_cap_v2"),
        movq=diffusers.VQModel(
            down_block_types=("DownEncoderBlock2D",) * 4,
            up_block_types=("UpDecoderBlock2D",) * 4,
            block_out_channels=(8,) * 4,
            latent_channels=4,
            norm_num_groups=4,
        ),
    )
