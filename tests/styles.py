"""IP-Adapters and textual inversions that fit the miniature pipelines."""

import torch
import transformers
from safetensors.torch import save_file

from stages.options import IpAdapterSource
from stages.recipe import Lora, Recipe, digest_of
from tests.adapting import called, loaded, picture
from tests.families import arguments, stock_pipeline

WIDTH = 24
"""The image encoder's, which is no text encoder's."""


def write_image_encoder(folder):
    sizes = {"hidden_size": WIDTH, "projection_dim": WIDTH, "intermediate_size": 32}
    config = transformers.CLIPVisionConfig(
        **sizes, num_hidden_layers=1, num_attention_heads=2, image_size=16, patch_size=8
    )
    torch.manual_seed(0)
    transformers.CLIPVisionModelWithProjection(config).save_pretrained(folder)
    return folder


def write_ip_adapter(model, file, seed=0):
    """As Tencent's are saved for a UNet, and XLabs' for FLUX."""
    pipeline, generator = stock_pipeline(model), torch.Generator().manual_seed(seed)

    def random(*shape):
        return torch.randn(shape, generator=generator) * 1.5 / shape[-1] ** 0.5

    if unet := getattr(pipeline, "unet", None):
        width, weights = unet.config.cross_attention_dim, {}
        crossing = (name for name in unet.attn_processors if "attn2" in name)
        for number, name in enumerate(crossing):
            inner = unet.get_submodule(name.removesuffix(".processor")).inner_dim
            for half in "kv":
                weights[f"ip_adapter.{2 * number + 1}.to_{half}_ip.weight"] = random(inner, width)
    else:
        width, inner = (
            pipeline.transformer.config.joint_attention_dim,
            pipeline.transformer.inner_dim,
        )
        layers = (f"double_blocks.0.processor.ip_adapter_double_stream_{h}_proj" for h in "kv")
        shapes = {"weight": (inner, width), "bias": (inner,)}
        weights = {f"{n}.{part}": random(*shape) for n in layers for part, shape in shapes.items()}
    projection = {"proj.weight": random(4 * width, WIDTH), "proj.bias": random(4 * width)}
    projection |= {"norm.weight": torch.ones(width), "norm.bias": torch.zeros(width)}
    save_file(weights | {f"image_proj.{name}": value for name, value in projection.items()}, file)
    return file


def write_embedding(file, keys, vectors=3, width=16, seed=0):
    generator = torch.Generator().manual_seed(seed)
    tensors = {key: torch.randn(vectors, width, generator=generator) for key in keys}
    save_file(tensors, file)
    return tensors


def styled(model, files):
    """An IP-Adapter and a LoHa on a UNet: the options, a recipe, the arguments, and stock."""
    eyes = write_image_encoder(files / "image_encoder")
    file = write_ip_adapter(model, files / "look.safetensors")
    pipeline, weights = loaded(model), {}
    pipeline.load_ip_adapter(str(files), subfolder="", weight_name=file.name)
    pipeline.set_ip_adapter_scale(0.5)
    for path, layer in pipeline.unet.named_modules():
        if path.endswith(("to_q", "to_v")):
            factors = [
                torch.randn(shape) / 2
                for shape in [(layer.out_features, 2), (2, layer.in_features)] * 2
            ]
            layer.weight.data += (factors[0] @ factors[1]) * (factors[2] @ factors[3])
            names = (f"unet.{path}.hada_w{side}_{half}" for side in "12" for half in "ab")
            weights |= dict(zip(names, factors, strict=True))
    save_file(weights, loha := files / "loha.safetensors")
    recipe = Recipe(loras=(Lora("a", loha, digest_of(loha)),), ip_adapters=(("look", 0.5),))
    options = {"ip_adapters": (IpAdapterSource("look", str(file), str(eyes)),)}
    request = arguments("sd", num_inference_steps=4, ip_adapter_image=picture(1))
    return options, recipe, request, lambda seed: called(pipeline, seed, **request)
