"""Folders that bitsandbytes and torchao wrote. `test_quantized.py` gives these a process."""

import functools

import bitsandbytes
import diffusers
import pytest
import torch
import transformers
from torchao.quantization import Int8WeightOnlyConfig

from stages import Decoder, Denoiser, Encoder
from stages.checkpoint import STAGES, Checkpoint
from stages.checkpoint.replacing import Source
from stages.model.quantizers import _no_gpu_needed
from stages.options import Options
from stages.recipe import Lora, Recipe, digest_of
from tests.adapting import stock_with, write_lora
from tests.families import arguments, assert_matches, stock

REQUEST = arguments("flux", num_inference_steps=3)
CLASSES = {
    "transformer": diffusers.FluxTransformer2DModel,
    "text_encoder_2": transformers.T5EncoderModel,
}
METHODS = {
    "nf4": lambda library: library.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    ),
    "llm_int8": lambda library: library.BitsAndBytesConfig(load_in_8bit=True),
    "torchao": lambda library: library.TorchAoConfig(Int8WeightOnlyConfig()),
}

# On some processors it would switch to a kernel of their own, which rounds to bfloat16.
bitsandbytes.nn.modules.has_avx512bf16 = lambda: False


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def load(name, folder, method=None):
    library = diffusers if name == "transformer" else transformers
    config = {"quantization_config": METHODS[method](library)} if method else {}
    if method != "torchao" and "torchao" not in (folder / "config.json").read_text():
        config["device_map"] = {"": "cpu"}
    with _no_gpu_needed():
        return CLASSES[name].from_pretrained(folder, dtype=torch.float32, **config)


def assert_counted(weights, found, options):
    for name in CLASSES:
        counted = options.weight_bytes(name, found.components[name], "float32")
        assert weights[name] == pytest.approx(counted, rel=0.15)


@pytest.mark.parametrize("limits", [{}, dict.fromkeys(STAGES, 1)], ids=["resident", "streamed"])
@pytest.mark.parametrize("method", METHODS)
def test_a_folder_gives_stocks_picture_also_with_a_lora(checkpoint, tmp_path, method, limits):
    base, folders = checkpoint("flux"), {name: tmp_path / name for name in CLASSES}
    for name, folder in folders.items():
        load(name, base / name, method).save_pretrained(folder)
    lora = write_lora(base, tmp_path / "lora.safetensors", ["transformer"])
    recipe = Recipe(loras=(Lora("a", lora, digest_of(lora), 0.7),))
    options = {"components": folders, "memory_limits": limits}
    encoder, denoiser = Encoder(base, **options), Denoiser(base, **options)

    works = [denoiser.denoise([encoder.encode(REQUEST, 3, each)])[0] for each in (None, recipe)]

    modules = {name: load(name, folder) for name, folder in folders.items()}
    expected = functools.partial(stock_with, base, REQUEST, 3, **modules)
    assert_matches(Decoder(base).decode(works[0]), expected())
    assert_matches(Decoder(base).decode(works[1]), expected(loras=[(lora, 0.7, {})]))
    found = Checkpoint.find(base, replaced={n: Source(str(f)) for n, f in folders.items()})
    assert_counted(encoder.weights | denoiser.weights, found, Options())
    assert denoiser.weights["transformer"] < 0.4 * Denoiser(base).weights["transformer"]


def test_quantize_can_name_a_text_encoder(checkpoint):
    base, quantize = checkpoint("flux"), "int8,text_encoder_2=int8"
    encoder, denoiser = Encoder(base, quantize=quantize), Denoiser(base, quantize=quantize)

    array = Decoder(base).decode(*denoiser.denoise([encoder.encode(REQUEST, 3)]))

    modules = {name: load(name, base / name, "torchao") for name in CLASSES}
    expected = stock_with(base, REQUEST, 3, **modules)
    assert abs(array - expected).max() < abs(stock(base, REQUEST, 3) - expected).max() / 20
    assert encoder.weights["text_encoder_2"] < 0.8 * Encoder(base).weights["text_encoder_2"]
    weights = encoder.weights | denoiser.weights
    assert_counted(weights, Checkpoint.find(base), Options(quantize=quantize))
