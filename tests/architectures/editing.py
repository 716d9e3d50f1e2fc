"""Pipelines that edit a picture by instruction.

Left to themselves, they work at a million pixels whatever they are given. So their VAEs shrink a
side sixteen times, which keeps the tokens few.
"""

import diffusers
import transformers

from benchmarks.harness.models import clip, clip_tokenizer, t5, t5_tokenizer, vae
from tests.architectures import parts
from tests.architectures.registry import architecture

_SQUARE = {"image": parts.picture(64, 64), "width": 64, "height": 64}


@architecture(
    "FLUX.1 Kontext", **_SQUARE, max_sequence_length=24, max_area=64 * 64, _auto_resize=False
)
def flux_kontext():
    return diffusers.FluxKontextPipeline(
        scheduler=parts.flow_scheduler(use_dynamic_shifting=True),
        vae=vae((4, 4, 4, 8, 8), 4, shift_factor=0.1, scaling_factor=1.5),
        text_encoder=clip(16, 2),
        tokenizer=clip_tokenizer(),
        text_encoder_2=t5(32, 2),
        tokenizer_2=t5_tokenizer(),
        transformer=diffusers.FluxTransformer2DModel(**parts.FLUX_TRANSFORMER),
    )


@architecture("Qwen-Image-Edit", **_SQUARE, negative_prompt="a blurred photo")
def qwen_image_edit():
    special = {"image_token": "<|image_pad|>", "vision_start_token": "<|vision_start|>"}
    tokenizer = parts.byte_tokenizer(extra_special_tokens=special)
    # Qwen's own processor insists on a video processor, and so on torchvision. This one does the
    # same for pictures, and has none.
    processor = transformers.PaddleOCRVLProcessor(
        transformers.Qwen2VLImageProcessorPil(size={"shortest_edge": 784, "longest_edge": 3136}),
        tokenizer,
    )
    ids = {f"{name}_id": tokenizer.convert_tokens_to_ids(text) for name, text in special.items()}
    return diffusers.QwenImageEditPipeline(
        scheduler=parts.flow_scheduler(),
        vae=parts.amplified(parts.qwen_vae(4, width=4, dim_mult=[1] * 5, num_res_blocks=0)),
        text_encoder=parts.qwen_vl(**ids),
        tokenizer=tokenizer,
        processor=processor,
        transformer=parts.amplified(parts.qwen_transformer()),
    )


@architecture("Qwen-Image-Layered", image=parts.cut_out(64, 64), width=None, height=None, layers=2)
def qwen_image_layered():
    """It works at 640 pixels or more. Its latents have 8 channels, as RGBA would pass for 4."""
    shape = {"dim_mult": [1] * 6, "num_res_blocks": 0, "input_channels": 4}
    layered = {"use_layer3d_rope": True, "use_additional_t_cond": True}
    own = {
        "vae": parts.amplified(parts.qwen_vae(5, width=4, channels=8, **shape)),
        "transformer": parts.amplified(parts.qwen_transformer(channels=8, **layered)),
    }
    return diffusers.QwenImageLayeredPipeline(**qwen_image_edit().components | own)
