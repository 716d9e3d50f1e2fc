"""The stages beside stock diffusers on one device, without Ray: parity and time per step.

The models have the sizes of FLUX.1-dev and Stable Diffusion 1.5, with random weights. FLUX needs
about 40 GB of GPU memory and 35 GB of temporary disk. `--device cpu --tiny` runs anywhere.
"""

import argparse
import gc
import json
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from diffusers import DiffusionPipeline

from benchmarks import models
from stages import Decoder, Denoiser, Encoder, demo


@dataclass(frozen=True)
class Case:
    build: Callable[[], Any]
    arguments: dict[str, Any]


REAL = {
    "sd-1.5": Case(models.sd_15, {"width": 512, "height": 512}),
    "flux.1": Case(models.flux_1, {"width": 1024, "height": 1024}),
}
TINY = {
    "sd-1.5": Case(lambda: DiffusionPipeline.from_pretrained(demo.CHECKPOINT), {}),
    "flux.1": Case(models.flux_9m, {"width": 64, "height": 64, "max_sequence_length": 16}),
}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--tiny", action="store_true", help="small models of the same kinds")
    parser.add_argument("--only", choices=list(REAL))
    parser.add_argument("--compile", action="store_true", help="the stages, and not stock")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--batch", type=int, default=4)
    options = parser.parse_args(argv)
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.exit(2, "error: there is no GPU; try --device cpu --tiny\n")

    wrong = []
    for name, case in (TINY if options.tiny else REAL).items():
        if options.only in (None, name):
            with tempfile.TemporaryDirectory() as folder:
                figures = compare(case, folder, options)
            print(json.dumps({"model": name, **figures}), flush=True)
            wrong += [] if figures["matches_stock"] else [name]
    if wrong:
        raise SystemExit(f"not the stock image: {', '.join(wrong)}")


def compare(case: Case, folder: str, options: argparse.Namespace) -> dict[str, Any]:
    device, steps, seeds = options.device, options.steps, range(options.batch)
    dtype = "bfloat16" if device == "cuda" else "float32"
    save(case, folder, device, getattr(torch, dtype))

    def arguments(count: int) -> dict[str, Any]:
        return {"prompt": "a photo of a cat", "num_inference_steps": count, **case.arguments}

    pipeline = DiffusionPipeline.from_pretrained(folder, dtype=getattr(torch, dtype)).to(device)
    pipeline.set_progress_bar_config(disable=True)

    def stock(count: int, chosen: range, output_type: str = "np") -> Any:
        return pipeline(
            **arguments(count),
            num_images_per_prompt=len(chosen),
            generator=[torch.Generator("cpu").manual_seed(seed) for seed in chosen],
            output_type=output_type,
        )[0]

    expected = np.concatenate([stock(steps, range(seed, seed + 1)) for seed in seeds])
    stock_batch_error = levels(stock(steps, seeds), expected)
    stock_ms = step_ms(lambda count: stock(count, range(1), "latent"), steps, device)
    pipeline = None
    release_memory()

    settings: dict[str, Any] = {"device": device, "dtype": dtype}
    encoder, decoder = Encoder(folder, **settings), Decoder(folder, **settings)
    denoiser = Denoiser(folder, **settings, compile=options.compile)

    def denoised(count: int, chosen: range) -> Any:
        return denoiser.denoise([encoder.encode(arguments(count), seed) for seed in chosen])

    if compiler := denoiser.runner.model.compiler:
        for chosen in (range(1), seeds):
            denoised(steps, chosen)
            compiler.wait()
    halfway = denoiser.denoise([encoder.encode(arguments(steps), 0)], steps=steps // 2)
    resumed_error = levels(decoder.decode(denoiser.denoise(halfway)[0]), expected[:1])
    batch = np.concatenate([decoder.decode(work) for work in denoised(steps, seeds)])
    batch_error = levels(batch, expected)
    alone_ms = step_ms(lambda count: denoised(count, range(1)), steps, device)
    batched_ms = step_ms(lambda count: denoised(count, seeds), steps, device) / len(seeds)
    # Rounding noise varies from one batch size to the next, so stock's own is given some room.
    alone_allowed, batch_allowed = (
        (1, 1) if dtype == "float32" else (0, max(1, 2 * stock_batch_error))
    )
    return {
        "device": torch.cuda.get_device_name() if device == "cuda" else "cpu",
        "dtype": dtype,
        "step_ms": {"stock": stock_ms, "stages": alone_ms, "stages_batched": round(batched_ms, 2)},
        "steps_to_stock": round(stock_ms / batched_ms, 2) if batched_ms > 0 else None,
        "compile_error": compiler and compiler.error,
        "batch_tokens": denoiser.runner.batcher.batch_tokens,
        "largest_batch": max(denoiser.runner.batcher.batch_sizes),
        "error_of_255": {
            "resumed": resumed_error,
            "batched": batch_error,
            "stock_batched": stock_batch_error,
        },
        "matches_stock": resumed_error <= (batch_allowed if compiler else alone_allowed)
        and batch_error <= batch_allowed,
    }


def save(case: Case, folder: str, device: str, dtype: torch.dtype) -> None:
    """Built on the device and in the dtype, since FLUX in float32 on the host takes minutes."""
    torch.set_default_dtype(dtype)
    try:
        with torch.device(device):
            pipeline = case.build()
    finally:
        torch.set_default_dtype(torch.float32)
    pipeline.save_pretrained(folder)
    del pipeline
    release_memory()


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def step_ms(run: Callable[[int], Any], steps: int, device: str) -> float:
    """From the difference between a long run and a short one, in which all else cancels."""

    def seconds(count: int) -> float:
        began = time.perf_counter()
        run(count)
        if device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - began

    short, long = (min(seconds(count) for _ in range(3)) for count in (steps, 2 * steps))
    return round((long - short) / steps * 1000, 2)


def levels(array: np.ndarray, expected: np.ndarray) -> float:
    return float(np.abs(array - expected).max() * 255)


if __name__ == "__main__":
    main()
