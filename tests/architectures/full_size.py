"""Checkpoints with the published sizes, whose weight files are true headers in front of a hole."""

import json
import os

import diffusers
import torch
import transformers
from accelerate import init_empty_weights

from benchmarks.harness import full_size
from tests.architectures.parts import byte_tokenizer, flow_scheduler


def qwen_image():
    rope = {"rope_type": "default", "mrope_section": [16, 24, 24], "rope_theta": 1e6}
    text = {
        "vocab_size": 152064,
        "hidden_size": 3584,
        "intermediate_size": 18944,
        "num_hidden_layers": 28,
        "num_attention_heads": 28,
        "num_key_value_heads": 4,
        "rope_parameters": rope,
    }
    vision = {"depth": 32, "hidden_size": 1280, "intermediate_size": 3420, "out_hidden_size": 3584}
    config = transformers.Qwen2_5_VLConfig(text_config=text, vision_config=vision)
    return diffusers.QwenImagePipeline(
        scheduler=flow_scheduler(),
        vae=diffusers.AutoencoderKLQwenImage(),
        text_encoder=transformers.Qwen2_5_VLForConditionalGeneration(config),
        tokenizer=byte_tokenizer(),
        transformer=diffusers.QwenImageTransformer2DModel(),
    )


BUILDERS = {
    "flux": (full_size.flux_1, "BF16"),
    "sdxl": (full_size.sdxl, "F16"),
    "qwen_image": (qwen_image, "BF16"),
    "wan": (full_size.wan_22, "BF16"),
}


def build(name, folder):
    make, dtype = BUILDERS[name]
    with init_empty_weights():
        pipeline = make()
    pipeline.save_config(folder)
    for component, part in pipeline.components.items():
        if isinstance(part, diffusers.ModelMixin):
            part.save_config(folder / component)
            _write_hole(part, dtype, folder / component / "diffusion_pytorch_model.safetensors")
        elif isinstance(part, torch.nn.Module):
            part.config.save_pretrained(folder / component)
            part.tie_weights()
            _write_hole(part, dtype, folder / component / "model.safetensors")
        elif part is not None:
            part.save_pretrained(folder / component)
    return folder


def _write_hole(module, dtype, file):
    header, end = {}, 0
    for name, weight in module.named_parameters():
        offsets = [end, end := end + 2 * weight.numel()]
        header[name] = {"dtype": dtype, "shape": list(weight.shape), "data_offsets": offsets}
    text = json.dumps(header).encode()
    file.write_bytes(len(text).to_bytes(8, "little") + text)
    os.truncate(file, 8 + len(text) + end)
