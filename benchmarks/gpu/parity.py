"""The stages beside stock diffusers: the same pixels, and the time of a step."""

import importlib.util
import shutil
from typing import Any

import diffusers
import numpy as np
import torch
from safetensors.torch import save_file

from benchmarks.gpu.bench import Bench, Skipped, levels
from benchmarks.harness.models import random_lora
from stages.checkpoint import Checkpoint
from stages.options import Options
from stages.recipe import Lora, Recipe, digest_of


def parity(bench: Bench) -> None:
    """In the dtypes that a server would choose: resumed from a cursor, and in a batch."""
    steps, batch, dtypes = bench.settings.steps, bench.settings.batch, bench.dtypes()
    expected, stock_batch_error, stock_ms = _stock_figures(bench)
    bench.unload()
    encoder, denoiser, decoder = stages = bench.stages()
    batcher, compiler = denoiser.runner.batcher, denoiser.runner.model.compiler
    for samples in (1, batch):
        bench.denoised(stages, samples=samples)
        if compiler:
            compiler.wait()
    bench.note(dtypes={name: dtypes[name] for stage in stages for name in stage.weights})
    bench.note(batch_tokens=batcher.batch_tokens, compile_error=compiler and compiler.error)
    # A batch must be right even where it does not pay.
    batcher.batch_tokens = 2**40

    halfway = denoiser.denoise([encoder.encode(bench.arguments(), 0)], steps=steps // 2)
    resumed = levels(decoder.decode(denoiser.denoise(halfway)[0]), expected[:1])
    arrays = [decoder.decode(work) for work in bench.denoised(stages, samples=batch)]
    batched = levels(np.concatenate(arrays), expected)
    # Rounding noise varies from one batch size to the next, so stock's own is given some room.
    exact = set(dtypes.values()) == {"float32"} and bench.device.type != "cuda"
    alone_allowed, batch_allowed = (1, 1) if exact else (0, max(1, 2 * stock_batch_error))
    matches = resumed <= (batch_allowed if compiler else alone_allowed) and batched <= batch_allowed
    errors = {"resumed": resumed, "batched": batched, "stock_batched": stock_batch_error}
    bench.note(error_of_255=errors, matches_stock=matches, largest_batch=max(batcher.batch_sizes))
    bench.expect(matches, "not the stock image")
    bench.expect(expected.std() > 1 / 255, "stock's picture is blank, so it shows nothing")
    bench.expect(max(batcher.batch_sizes) > 1, "its calls are never joined")

    alone_ms = bench.step_ms(lambda count: bench.denoised(stages, count))
    each_ms = bench.step_ms(lambda count: bench.denoised(stages, count, batch), tries=1) / batch
    bench.note(step_ms={"stock": stock_ms, "stages": alone_ms, "stages_batched": each_ms})
    bench.note(steps_to_stock=round(stock_ms / each_ms, 2) if each_ms > 0 else None)


def stock_reference(bench: Bench, pipeline: Any) -> tuple[np.ndarray, float]:
    """Give stock's picture for each seed alone, and how far stock's own batch is from those."""
    arguments, seeds = bench.arguments(), list(range(bench.settings.batch))
    expected = np.concatenate([stock_pixels(pipeline, arguments, [seed]) for seed in seeds])
    return expected, levels(stock_pixels(pipeline, arguments, seeds), expected)


def _stock_figures(bench: Bench) -> tuple[np.ndarray, float, float]:
    pipeline = bench.stock()
    expected, batch_error = stock_reference(bench, pipeline)
    step_ms = bench.step_ms(
        lambda count: stock_pixels(pipeline, bench.arguments(count), [0], "latent")
    )
    return expected, batch_error, step_ms


def stock_pixels(
    pipeline: Any, arguments: dict[str, Any], seeds: list[int], kind: str = "np"
) -> Any:
    generators = [torch.Generator("cpu").manual_seed(seed) for seed in seeds]
    prompts = [arguments["prompt"]] * len(seeds)
    return pipeline(**arguments | {"prompt": prompts}, generator=generators, output_type=kind)[0]


def nf4(bench: Bench) -> None:
    """A folder that is stored in NF4 counts what it takes, and wears a LoRA as it does in stock."""
    if not importlib.util.find_spec("bitsandbytes"):
        raise Skipped("it needs bitsandbytes")
    bench.require("cuda")
    folder, file = bench.settings.scratch / "nf4", bench.settings.scratch / "lora.safetensors"
    shutil.copytree(bench.folder, folder, ignore=shutil.ignore_patterns("transformer"))
    dtype = getattr(torch, bench.dtypes()["transformer"])
    config = diffusers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
    )
    transformer = diffusers.FluxTransformer2DModel.from_pretrained(
        bench.folder / "transformer", quantization_config=config, dtype=dtype
    )
    transformer.save_pretrained(folder / "transformer")
    save_file(random_lora({"transformer": transformer}, 8, 0), file)
    del transformer

    pipeline = bench.stock(folder)
    bare = stock_pixels(pipeline, bench.arguments(), [0])
    pipeline.load_lora_weights(file.parent, weight_name=file.name)
    expected = stock_pixels(pipeline, bench.arguments(), [0])
    del pipeline
    encoder, denoiser, decoder = bench.load(folder)
    recipe = Recipe(loras=(Lora("a", file, digest_of(file), 1.0),))
    [work] = denoiser.denoise([encoder.encode(bench.arguments(), 0, recipe)])

    error, effect = levels(decoder.decode(work), expected), levels(bare, expected)
    part = Checkpoint.find(folder).components["transformer"]
    counted = Options().weight_bytes("transformer", part, bench.dtypes()["transformer"])
    share = counted / denoiser.weights["transformer"]
    bench.note(error_of_255=error, effect_of_lora=effect, counted_to_held=round(share, 3))
    bench.expect(error <= 1 < effect, "not the stock image")
    bench.expect(0.99 < share < 1.05, "its weights are counted wrongly")
