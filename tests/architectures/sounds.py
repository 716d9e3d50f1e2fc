"""Pipelines that make sound: alone, or with a video."""

import diffusers
import torch
import transformers
from diffusers.pipelines import audioldm2, ltx2, stable_audio

from benchmarks.harness.models import ace_step, oobleck, t5, t5_tokenizer, vae
from tests.architectures import parts
from tests.architectures.registry import architecture

RATE, HOPS = 8000, (16, 20)
_UNSIZED = {"width": None, "height": None}


@architecture("Stable Audio", **_UNSIZED, audio_end_in_s=1.0)
def stable_audio_open():
    tokenizer = t5_tokenizer()
    tokenizer.model_max_length = 24
    pipeline = diffusers.StableAudioPipeline(
        vae=oobleck(4, HOPS, RATE),
        text_encoder=t5(32, 1),
        tokenizer=tokenizer,
        projection_model=stable_audio.StableAudioProjectionModel(32, 8, 0, 32),
        transformer=diffusers.StableAudioDiTModel(
            sample_size=50,
            in_channels=4,
            out_channels=4,
            num_layers=2,
            num_attention_heads=2,
            attention_head_dim=8,
            num_key_value_attention_heads=2,
            cross_attention_dim=16,
            time_proj_dim=8,
            global_states_input_dim=16,
            cross_attention_input_dim=8,
        ),
        scheduler=diffusers.CosineDPMSolverMultistepScheduler(),
    )
    parts.amplified(pipeline.transformer)
    return pipeline


@architecture("ACE-Step", **_UNSIZED, audio_duration=1.0)
def ace():
    pipeline = ace_step(oobleck(4, HOPS, RATE))
    parts.amplified(pipeline.transformer)
    return pipeline


@architecture("AudioLDM 2", **_UNSIZED, audio_length_in_s=1.0)
def audio_ldm():
    layers = {"intermediate_size": 16, "num_hidden_layers": 1, "projection_dim": 8}
    text = {**layers, "hidden_size": 8, "num_attention_heads": 1, "vocab_size": 300}
    audio = {**layers, "hidden_size": 16, "depths": [1, 1], "num_attention_heads": [1, 1]}
    audio |= {"spec_size": 8, "num_mel_bins": 8, "window_size": 4, "patch_embeds_hidden_size": 8}
    language_model = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(n_embd=16, n_head=1, n_layer=1, vocab_size=8, n_positions=128)
    )
    language_model.config.max_new_tokens = 4
    vocoder = transformers.SpeechT5HifiGanConfig(
        model_in_dim=8,
        sampling_rate=RATE,
        upsample_initial_channel=16,
        upsample_rates=[10, 20],
        upsample_kernel_sizes=[20, 40],
        resblock_kernel_sizes=[3],
        resblock_dilation_sizes=[[1, 3]],
        normalize_before=False,
    )
    tokenizers = t5_tokenizer(), t5_tokenizer()
    for tokenizer in tokenizers:
        tokenizer.model_max_length = 64
    return diffusers.AudioLDM2Pipeline(
        vae=vae((8, 16), 4, in_channels=1, out_channels=1),
        text_encoder=transformers.ClapModel(
            transformers.ClapConfig(text_config=text, audio_config=audio, projection_dim=16)
        ),
        text_encoder_2=t5(32, 1),
        projection_model=audioldm2.AudioLDM2ProjectionModel(16, 32, 16),
        language_model=language_model,
        tokenizer=tokenizers[0],
        tokenizer_2=tokenizers[1],
        feature_extractor=transformers.ClapFeatureExtractor(),
        unet=audioldm2.AudioLDM2UNet2DConditionModel(
            **parts.UNET | {"cross_attention_dim": [[None, 16, 32]] * 2},
            up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
            sample_size=20,
        ),
        scheduler=diffusers.DDIMScheduler(beta_end=0.004, clip_sample=False),
        vocoder=parts.amplified(transformers.SpeechT5HifiGan(vocoder)),
    )


@architecture("LTX-2", max_sequence_length=24, num_frames=5)
def ltx2_with_sound():
    connector = {"num_attention_heads": 2, "attention_head_dim": 8, "num_layers": 1}
    connector |= {"num_learnable_registers": None}
    vocoder = ltx2.LTX2Vocoder(
        in_channels=16,
        hidden_channels=16,
        upsample_kernel_sizes=[20, 48],
        upsample_factors=[10, 24],
        resnet_kernel_sizes=[3],
        resnet_dilations=[[1, 3]],
    )
    torch.nn.init.normal_(vocoder.conv_out.weight, std=0.1)
    return diffusers.LTX2Pipeline(
        scheduler=parts.flow_scheduler(),
        vae=diffusers.AutoencoderKLLTX2Video(
            latent_channels=4,
            block_out_channels=(8,),
            decoder_block_out_channels=(8,),
            layers_per_block=(1, 1),
            decoder_layers_per_block=(1, 1),
            spatio_temporal_scaling=(True,),
            decoder_spatio_temporal_scaling=(True,),
            decoder_inject_noise=(False, False),
            downsample_type=("spatiotemporal",),
            upsample_residual=(False,),
            upsample_factor=(1,),
            decoder_causal=False,
        ),
        audio_vae=diffusers.AutoencoderKLLTX2Audio(
            base_channels=4, ch_mult=(1, 1, 1), num_res_blocks=1, latent_channels=2, mel_bins=8
        ),
        text_encoder=parts.language_model(transformers.Gemma3ForCausalLM),
        tokenizer=parts.byte_tokenizer(),
        connectors=ltx2.LTX2TextConnectors(
            caption_channels=16,
            text_proj_in_factor=3,
            **{
                f"{kind}_connector_{k}": v
                for kind in ("video", "audio")
                for k, v in connector.items()
            },
        ),
        transformer=diffusers.LTX2VideoTransformer3DModel(
            in_channels=4,
            out_channels=4,
            num_attention_heads=2,
            attention_head_dim=8,
            cross_attention_dim=16,
            audio_in_channels=4,
            audio_out_channels=4,
            audio_num_attention_heads=2,
            audio_attention_head_dim=4,
            audio_cross_attention_dim=8,
            num_layers=1,
            caption_channels=16,
            rope_type="split",
        ),
        vocoder=vocoder,
    )
