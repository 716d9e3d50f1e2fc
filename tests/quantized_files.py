"""Quantized single files, each with the weights that it stands for."""

import json

import gguf
import torch
from safetensors.torch import save_file


def write_gguf(file, tensors, kind="Q8_0", architecture="flux", reshaping=True):
    """Written by gguf itself. As ComfyUI's converter does, it reshapes what has too short rows."""
    writer, meant, kind = gguf.GGUFWriter(file, architecture), {}, gguf.GGMLQuantizationType[kind]
    for name, tensor in tensors.items():
        values = tensor.numpy()
        if tensor.ndim < 2 or tensor.numel() % 256 or (tensor.shape[-1] % 32 and not reshaping):
            writer.add_tensor(name, values)
            meant[name] = tensor
            continue
        if tensor.shape[-1] % 32:
            writer.add_array(f"comfy.gguf.orig_shape.{name}", list(tensor.shape))
            values = values.reshape(-1, 256)
        writer.add_tensor(name, blocks := gguf.quantize(values, kind), raw_dtype=kind)
        meant[name] = torch.from_numpy(gguf.dequantize(blocks, kind)).reshape(tensor.shape)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return meant


def write_fp8(file, tensors, style, dtype=torch.float8_e4m3fn):
    """`style` is `plain`, or one of the two ways in which ComfyUI has saved scales."""
    saved, meant = {}, {}
    for name, tensor in tensors.items():
        layer = name.removesuffix(".weight")
        if style == "plain":
            saved[name] = tensor.to(dtype)
            meant[name] = saved[name].float()
        elif tensor.ndim == 2 and layer != name:
            scale = tensor.abs().max() / torch.finfo(dtype).max
            saved[name] = (tensor / scale).to(dtype)
            meant[name] = saved[name].float() * scale
            if style == "scale_weight":
                saved |= {f"{layer}.scale_weight": scale, f"{layer}.scale_input": torch.ones(())}
                saved["scaled_fp8"] = torch.zeros(2).to(dtype)
            else:
                about = list(json.dumps({"format": "float8_e4m3fn"}).encode())
                saved[f"{layer}.weight_scale"] = scale
                saved[f"{layer}.comfy_quant"] = torch.tensor(about, dtype=torch.uint8)
        else:
            saved[name] = meant[name] = tensor.clone()
    save_file(saved, file)
    return meant
