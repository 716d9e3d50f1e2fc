"""A stock diffusers pipeline, called in a loop."""

import io
import time
from collections.abc import Sequence
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
import torch._inductor.config
from diffusers import DiffusionPipeline
from safetensors.torch import load_file

from benchmarks.harness.workloads import Request, pipeline_arguments
from benchmarks.load import Response
from stages.features.layout import lay_out_for_processor

MAX_BATCH = 8


def load(folder: str, tuned: bool = False, compiled: bool = False) -> Any:
    """`tuned` gives it our matrix library and layouts. `compiled` follows diffusers' advice."""
    pipeline = DiffusionPipeline.from_pretrained(folder, dtype=torch.float32)
    pipeline.set_progress_bar_config(disable=True)
    for component in pipeline.components.values() if tuned else ():
        if isinstance(component, torch.nn.Module):
            lay_out_for_processor(component)
    if compiled:
        torch._dynamo.config.recompile_limit = 64
        _compile(getattr(pipeline, "unet", None) or pipeline.transformer)
    return pipeline


def _compile(denoiser: Any) -> None:
    if denoiser._repeated_blocks:
        denoiser.compile_repeated_blocks(fullgraph=True, dynamic=True)
    else:
        # Whole, and with its weights frozen into the layouts that the CPU's libraries want.
        frozen = torch._inductor.config.patch(freezing=True)
        denoiser.forward = frozen(torch.compile(denoiser.forward, fullgraph=True))


class MergedLoras:
    """Swaps LoRAs by writing their sum into the weights, which compiled code does not notice."""

    def __init__(self, pipeline: Any, folder: Path) -> None:
        self._files = {file.stem: load_file(file) for file in folder.iterdir()}
        keys = {key.partition(".lora_")[0] for file in self._files.values() for key in file}
        self._weights = {key: attrgetter(key)(pipeline).weight.detach() for key in keys}
        self._plain = {key: weight.clone() for key, weight in self._weights.items()}
        self._worn: str | None = None

    def wear(self, name: str | None) -> None:
        for key, weight in self._weights.items() if name != self._worn else ():
            weight.copy_(self._plain[key])
            if name:
                weight.addmm_(*(self._files[name][f"{key}.lora_{half}.weight"] for half in "BA"))
        self._worn = name


def generate(pipeline: Any, requests: Sequence[Request]) -> list[list[Any]]:
    """The images of requests that differ only in their prompts, seeds and counts."""
    samples = [(r.get("prompt"), r["seed"] + index) for r in requests for index in range(r["n"])]
    images = []
    for start in range(0, len(samples), MAX_BATCH):
        prompts, seeds = zip(*samples[start : start + MAX_BATCH], strict=True)
        arguments = pipeline_arguments(requests[0])
        if "prompt" not in arguments:
            # The one such model has a fixed size.
            steps = arguments["num_inference_steps"]
            arguments = {"num_inference_steps": steps, "batch_size": len(seeds)}
        elif len(set(prompts)) == 1:
            arguments |= {"prompt": prompts[0], "num_images_per_prompt": len(prompts)}
        else:
            arguments["prompt"] = list(prompts)
        generators = [torch.Generator("cpu").manual_seed(seed) for seed in seeds]
        images += pipeline(**arguments, generator=generators).images
    rest = iter(images)
    return [[next(rest) for _ in range(request["n"])] for request in requests]


def as_png(image: Any) -> bytes:
    file = io.BytesIO()
    image.save(file, "png", compress_level=1)
    return file.getvalue()


def loop(pipeline: Any, requests: Sequence[Request]) -> list[Response]:
    """One request after another. The files are made off the clock."""
    made = []
    for request in requests:
        began = time.time()
        made.append((request, began, generate(pipeline, [request])[0], time.time()))
    return [Response(r, began, ended, [*map(as_png, images)]) for r, began, images, ended in made]
