"""LoRA files and pictures for requests, and what stock diffusers makes of them."""

import base64
import io

import diffusers
import numpy as np
import torch
from PIL import Image
from safetensors.torch import save_file

from benchmarks.harness.models import random_lora
from tests.families import stock_pipeline


def write_lora(folder, file, components, rank=4, seed=0):
    pipeline = stock_pipeline(folder)
    save_file(random_lora({c: getattr(pipeline, c) for c in components}, rank, seed), file)
    return file


def write_kohya_lora(folder, file, prefixes, rank=4, seed=0):
    pipeline, weights = stock_pipeline(folder), {}
    plain = random_lora({name: getattr(pipeline, name) for name in prefixes}, rank, seed)
    for key, values in plain.items():
        component, *path, half, _ = key.split(".")
        if component.startswith("text") and path[0] != "text_model":
            path.insert(0, "text_model")
        layer = "_".join([prefixes[component], *path])
        weights[f"{layer}.{'lora_down' if half == 'lora_A' else 'lora_up'}.weight"] = values
        weights[f"{layer}.alpha"] = torch.tensor(rank / 2)
    save_file(weights, file)
    return file


def picture(seed, size=(32, 32)):
    coarse = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)


def left_half(size=(32, 32)):
    mask = Image.new("L", size)
    mask.paste(255, (0, 0, size[0] // 2, size[1]))
    return mask


def as_json(value):
    """With its pictures as base64."""
    if isinstance(value, Image.Image):
        file = io.BytesIO()
        value.save(file, "png")
        return base64.b64encode(file.getvalue()).decode()
    if isinstance(value, dict):
        return {key: as_json(item) for key, item in value.items()}
    return [as_json(item) for item in value] if isinstance(value, list) else value


def loaded(folder, pipeline=None, scheduler=None, **components):
    cls = getattr(diffusers, pipeline or "DiffusionPipeline")
    made = cls.from_pretrained(folder, **components)
    made.set_progress_bar_config(disable=True)
    if scheduler:
        name, options = scheduler
        made.scheduler = getattr(diffusers, name).from_config(made.scheduler.config, **options)
    return made


def called(pipeline, seed, output_type="np", **arguments):
    torch.manual_seed(seed)
    generator = torch.Generator("cpu").manual_seed(seed)
    return pipeline(**arguments, generator=generator, output_type=output_type)[0]


def stock_with(folder, arguments, seed, pipeline=None, loras=(), scheduler=None, **components):
    """From a pipeline that is loaded anew. `loras` has (file, scale, keywords for loading)."""
    made = loaded(folder, pipeline, scheduler, **components)
    for number, (file, _, keywords) in enumerate(loras):
        made.load_lora_weights(file.parent, f"l{number}", weight_name=file.name, **keywords)
    if loras:
        made.set_adapters([f"l{n}" for n in range(len(loras))], [scale for _, scale, _ in loras])
    return called(made, seed, **arguments)
