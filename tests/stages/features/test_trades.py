"""Settings that change pixels give what diffusers gives with the same setting."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch

from stages import Decoder, Denoiser, Encoder
from stages.errors import CheckpointError
from stages.options import Options, parse_step_cache
from tests.families import arguments, assert_matches, stock

CACHES = {
    "first_block:0.5": diffusers.FirstBlockCacheConfig(threshold=0.5),
    "taylorseer:3": diffusers.TaylorSeerCacheConfig(cache_interval=3),
}


@pytest.mark.parametrize("cache", CACHES)
def test_each_sample_has_its_own_step_cache_also_across_a_cursor(checkpoint, cache):
    folder = checkpoint("flux")
    requests = [
        arguments("flux"),
        arguments("flux", prompt="a red circle", num_inference_steps=16),
        arguments("flux", negative_prompt="blue", true_cfg_scale=3.0),
    ]
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder)
    pipeline.transformer.enable_cache(CACHES[cache])
    encoder, decoder = Encoder(folder), Decoder(folder)
    works = [encoder.encode(request, seed) for seed, request in enumerate(requests)]

    halfway = pickle.dumps(Denoiser(folder, step_cache=cache).denoise(works, steps=5))
    denoiser = Denoiser(folder, step_cache=cache)
    works = denoiser.denoise(pickle.loads(halfway))

    assert denoiser.abilities.why_not_resume is denoiser.abilities.why_not_interleave is None
    for seed, (request, work) in enumerate(zip(requests, works, strict=True)):
        generator = torch.Generator("cpu").manual_seed(seed)
        expected = pipeline(**request, generator=generator, output_type="np")[0]
        uncached = np.abs(expected - stock(folder, request, seed)).max()
        assert np.abs(decoder.decode(work) - expected).max() < uncached / 20


@pytest.mark.parametrize(
    ("text", "parsed"),
    [
        ("first_block", ("first_block", 0.05)),
        ("First-Block: 0.2", ("first_block", 0.2)),
        ("taylorseer:3", ("taylorseer", 3)),
    ],
)
def test_a_step_cache_is_named_with_its_one_number(text, parsed):
    assert parse_step_cache(text) == parsed


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"step_cache": "teacache"}, "choose from first_block, taylorseer"),
        ({"step_cache": "first_block:nan"}, "takes a threshold"),
        ({"step_cache": "first_block:"}, "takes a threshold"),
        ({"step_cache": "taylorseer:0.5"}, "whole number"),
        ({"quantize": "int3"}, "choose from int8, float8"),
    ],
)
def test_a_wrong_trade_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        Options(**options)


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("sd", {"step_cache": "first_block"}, "--step-cache: diffusers has none"),
        ("sd", {"attention_backend": "native"}, "--attention-backend: diffusers has no choice"),
        ("flux", {"attention_backend": "quick"}, "--attention-backend: .* must be one of"),
        ("flux", {"quantize": "int8"}, "--quantize needs torchao"),
    ],
)
def test_what_a_model_cannot_do_is_said_at_load(checkpoint, monkeypatch, family, options, message):
    monkeypatch.setitem(sys.modules, "torchao.quantization", None)

    with pytest.raises(CheckpointError, match=message):
        Denoiser(checkpoint(family), **options)


@pytest.mark.thorough
def test_the_attention_backend_that_is_asked_for_runs(checkpoint):
    folder, request = checkpoint("flux"), arguments("flux")
    denoiser = Denoiser(folder, attention_backend="_native_math")
    work = Encoder(folder).encode(request, 0)
    try:
        with torch.profiler.profile() as profile:
            [work] = denoiser.denoise([work])
    finally:
        denoiser.runner.model.interceptors.modules["transformer"].set_attention_backend("native")

    kernels = {event.key for event in profile.key_averages() if "_scaled_dot" in event.key}
    assert kernels == {"aten::_scaled_dot_product_attention_math"}
    assert_matches(Decoder(folder).decode(work), stock(folder, request, 0))


QUANTIZED = """
import sys, diffusers, torch
from torchao.quantization import Int8WeightOnlyConfig
from stages import Decoder, Denoiser, Encoder
from tests.families import arguments, stock

folder, request = sys.argv[1], arguments("flux")
denoiser = Denoiser(folder, quantize="int8", batch_tokens=10**6)
works = denoiser.denoise([Encoder(folder).encode(request, seed) for seed in range(2)])
config = diffusers.TorchAoConfig(Int8WeightOnlyConfig())
config = diffusers.PipelineQuantizationConfig(quant_mapping={"transformer": config})
pipeline = diffusers.DiffusionPipeline.from_pretrained(
    folder, quantization_config=config, dtype=torch.float32
)
expected = pipeline(**request, generator=torch.Generator().manual_seed(1), output_type="np")[0]
print(abs(Decoder(folder).decode(works[1]) - expected).max())
print(abs(stock(folder, request, 1) - expected).max())
print(denoiser.weights["transformer"] / Denoiser(folder).weights["transformer"])
"""


@pytest.mark.thorough
def test_quantized_weights_are_diffusers_own_and_take_less_memory(checkpoint):
    optional = Path(sys.prefix) / "optional"
    if not (optional / "torchao").exists():
        pytest.skip("`make install` puts torchao where only this test finds it")
    environment = {**os.environ, "PYTHONPATH": str(optional)}

    command = [sys.executable, "-c", QUANTIZED, checkpoint("flux")]
    printed = subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout

    error, unquantized, share = map(float, printed.split())
    assert error < unquantized / 20 and 0.25 < share < 0.4
