"""Miniature checkpoints as single files, under the names that their first authors gave them."""

import re

import diffusers
import torch

from benchmarks.harness import models
from benchmarks.harness.models import clip, t5, vae
from tests.architectures import ARCHITECTURES, parts

_RESNET = {
    "norm1": "in_layers.0",
    "conv1": "in_layers.2",
    "time_emb_proj": "emb_layers.1",
    "norm2": "out_layers.0",
    "conv2": "out_layers.3",
    "conv_shortcut": "skip_connection",
}
# For two levels of one layer each, of which only the lower has attention.
_UNET = {
    "time_embedding.linear_1": "time_embed.0",
    "time_embedding.linear_2": "time_embed.2",
    "add_embedding.linear_1": "label_emb.0.0",
    "add_embedding.linear_2": "label_emb.0.2",
    "conv_in": "input_blocks.0.0",
    "down_blocks.0.resnets.0": "input_blocks.1.0",
    "down_blocks.0.downsamplers.0.conv": "input_blocks.2.0.op",
    "down_blocks.1.resnets.0": "input_blocks.3.0",
    "down_blocks.1.attentions.0": "input_blocks.3.1",
    "mid_block.resnets.0": "middle_block.0",
    "mid_block.attentions.0": "middle_block.1",
    "mid_block.resnets.1": "middle_block.2",
    "up_blocks.0.resnets.0": "output_blocks.0.0",
    "up_blocks.0.attentions.0": "output_blocks.0.1",
    "up_blocks.0.resnets.1": "output_blocks.1.0",
    "up_blocks.0.attentions.1": "output_blocks.1.1",
    "up_blocks.0.upsamplers.0": "output_blocks.1.2",
    "up_blocks.1.resnets.0": "output_blocks.2.0",
    "up_blocks.1.resnets.1": "output_blocks.3.0",
    "conv_norm_out": "out.0",
    "conv_out": "out.2",
}
_VAE = {
    "conv_norm_out": "norm_out",
    "conv_shortcut": "nin_shortcut",
    "mid_block.resnets.0": "mid.block_1",
    "mid_block.resnets.1": "mid.block_2",
    "mid_block.attentions.0": "mid.attn_1",
    "group_norm": "norm",
    "to_q": "q",
    "to_k": "k",
    "to_v": "v",
    "to_out.0": "proj_out",
    "down_blocks": "down",
    "up_blocks.0": "up.1",
    "up_blocks.1": "up.0",
    "resnets": "block",
    "downsamplers.0": "downsample",
    "upsamplers.0": "upsample",
}
_OPEN_CLIP = {
    "text_model.embeddings.position_embedding.weight": "positional_embedding",
    "text_model.embeddings.token_embedding": "token_embedding",
    "text_model.final_layer_norm": "ln_final",
    "text_model.encoder.layers": "transformer.resblocks",
    "text_projection.weight": "text_projection",
    "layer_norm1": "ln_1",
    "layer_norm2": "ln_2",
    "fc1": "c_fc",
    "fc2": "c_proj",
    "self_attn": "attn",
}
_FLUX = {
    "time_text_embed.timestep_embedder": "time_in",
    "time_text_embed.text_embedder": "vector_in",
    "time_text_embed.guidance_embedder": "guidance_in",
    "linear_1": "in_layer",
    "linear_2": "out_layer",
    "context_embedder": "txt_in",
    "x_embedder": "img_in",
    "norm_out.linear": "final_layer.adaLN_modulation.1",
    "single_transformer_blocks.0.norm.linear": "single_blocks.0.modulation.lin",
    "single_transformer_blocks.0.attn.norm_q.weight": "single_blocks.0.norm.query_norm.scale",
    "single_transformer_blocks.0.attn.norm_k.weight": "single_blocks.0.norm.key_norm.scale",
    "single_transformer_blocks.0.proj_out": "single_blocks.0.linear2",
    "single_transformer_blocks": "single_blocks",
    "proj_out": "final_layer.linear",
    "transformer_blocks": "double_blocks",
    "norm1.linear": "img_mod.lin",
    "norm1_context.linear": "txt_mod.lin",
    "attn.norm_q.weight": "img_attn.norm.query_norm.scale",
    "attn.norm_k.weight": "img_attn.norm.key_norm.scale",
    "attn.norm_added_q.weight": "txt_attn.norm.query_norm.scale",
    "attn.norm_added_k.weight": "txt_attn.norm.key_norm.scale",
    "attn.to_out.0": "img_attn.proj",
    "attn.to_add_out": "txt_attn.proj",
    "ff.net.0.proj": "img_mlp.0",
    "ff.net.2": "img_mlp.2",
    "ff_context.net.0.proj": "txt_mlp.0",
    "ff_context.net.2": "txt_mlp.2",
}


def _renamed(name, table):
    for old, new in table.items():
        name = re.sub(rf"(?<![^.]){re.escape(old)}(?![^.])", new, name)
    return name


def _under(prefix, tensors):
    return {prefix + name: tensor.contiguous() for name, tensor in tensors.items()}


def _fuse(tensors, block, pieces, fused):
    for kind in ("weight", "bias"):
        joined = [tensors.pop(f"{block}.{piece}.{kind}") for piece in pieces]
        tensors[f"{block}.{fused}{kind}"] = torch.cat(joined)


def _unet(unet):
    tensors = {
        _renamed(name, (_RESNET if "resnets" in name else {}) | _UNET): tensor
        for name, tensor in unet.state_dict().items()
    }
    return _under("model.diffusion_model.", tensors)


def _vae(autoencoder):
    # Its attention was made of convolutions.
    tensors = {
        _renamed(name, _VAE): tensor[..., None, None] if tensor.ndim == 2 else tensor
        for name, tensor in autoencoder.state_dict().items()
    }
    return _under("first_stage_model.", tensors)


def _open_clip(encoder):
    tensors = {_renamed(name, _OPEN_CLIP): value for name, value in encoder.state_dict().items()}
    tensors["text_projection"] = tensors["text_projection"].T
    for layer in range(encoder.config.num_hidden_layers):
        block = f"transformer.resblocks.{layer}.attn"
        _fuse(tensors, block, ("q_proj", "k_proj", "v_proj"), "in_proj_")
    return _under("conditioner.embedders.1.model.", tensors)


def sd():
    """Gives a pipeline, and the tensors of a file that has all its weights."""
    pipeline = ARCHITECTURES["sd"].build()
    text = _under("cond_stage_model.transformer.text_model.", pipeline.text_encoder.state_dict())
    return pipeline, _unet(pipeline.unet) | _vae(pipeline.vae) | text


def sdxl():
    # Diffusers tells the two text encoders apart by their widths.
    changes = {"text_encoder": clip(8, 2), "unet": parts.unet(**_SDXL_UNET)}
    components = ARCHITECTURES["sdxl"].build().components | changes
    pipeline = diffusers.StableDiffusionXLPipeline(**components)
    first = pipeline.text_encoder.state_dict()
    text = _under("conditioner.embedders.0.transformer.text_model.", first)
    text |= _open_clip(pipeline.text_encoder_2)
    return pipeline, _unet(pipeline.unet) | _vae(pipeline.vae) | text


_SDXL_UNET = parts.SDXL_UNET | {"cross_attention_dim": 8 + 16}


def flux():
    """The file has only the transformer, as most do."""
    transformer = diffusers.FluxTransformer2DModel(**parts.FLUX_TRANSFORMER)
    tensors = {_renamed(name, _FLUX): value for name, value in transformer.state_dict().items()}
    projections = ("attn.to_q", "attn.to_k", "attn.to_v")
    _fuse(tensors, "double_blocks.0", projections, "img_attn.qkv.")
    _fuse(tensors, "double_blocks.0", [f"attn.add_{x}_proj" for x in "qkv"], "txt_attn.qkv.")
    _fuse(tensors, "single_blocks.0", (*projections, "proj_mlp"), "linear1.")
    for kind in ("weight", "bias"):
        name = f"final_layer.adaLN_modulation.1.{kind}"
        tensors[name] = torch.cat(tensors[name].chunk(2)[::-1])
    pipeline = models.flux(transformer, clip(16, 2), t5(32, 2), vae((8, 16), 4, shift_factor=0.1))
    return pipeline, _under("", tensors)
