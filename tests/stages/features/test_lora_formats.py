"""Files that are not plain LoRAs: they give stock's picture, and what is left out is named."""

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from benchmarks.harness.models import random_lora
from engine import Config
from engine.models.loras import Loras
from stages.batching.runner import Runner
from stages.checkpoint import STAGES, Checkpoint
from stages.media import made
from stages.model.model import Model
from stages.options import Options
from stages.recipe import Recipe
from stages.work import Work
from tests.adapting import stock_with
from tests.families import arguments, assert_matches, stock, stock_pipeline


@pytest.fixture
def served(checkpoint, tmp_path):
    """Gives the pixels and the warnings of a request with these weights as its LoRA."""

    def served(family, weights):
        save_file(weights, file := tmp_path / "served.safetensors")
        lora = Loras(Config(lora={"a": file}).served[0], tmp_path).find("a")
        runner = Runner(Model(Checkpoint.find(checkpoint(family)), STAGES, Options()))
        [run] = runner.complete([Work(arguments(family), 1, recipe=Recipe(loras=(lora,)))])
        return made.pixels(run.result), run.warnings

    return served


@pytest.fixture
def expected(checkpoint, tmp_path):
    def expected(family, weights):
        save_file(weights, file := tmp_path / "stock.safetensors")
        array = stock_with(checkpoint(family), arguments(family), 1, loras=[(file, 1, {})])
        assert np.abs(array - stock(checkpoint(family), arguments(family), 1)).max() > 2 / 255
        return array

    return expected


def lokr(transformer, prefix):
    weights, generator = {}, torch.Generator().manual_seed(0)
    for path, layer in transformer.named_modules():
        if path.endswith(("to_q", "to_v")):
            shapes = {"w1": (2, 2), "w2": (layer.out_features // 2, layer.in_features // 2)}
            for name, shape in shapes.items():
                weights[f"{prefix}.{path}.lokr_{name}"] = (
                    torch.randn(shape, generator=generator) / 2
                )
    return weights


def test_a_lokr_file_gives_stocks_picture(checkpoint, served, expected):
    weights = lokr(stock_pipeline(checkpoint("z_image")).transformer, "diffusion_model")

    pixels, warnings = served("z_image", weights)

    assert_matches(pixels, expected("z_image", weights))
    assert warnings == []


def test_a_component_that_is_left_out_is_named(checkpoint, served):
    pipeline = stock_pipeline(checkpoint("flux"))
    plain = random_lora({"transformer": pipeline.transformer}, 4, 0)
    t5 = {f"text_encoder_2.encoder.q.lora_{half}.weight": torch.ones(4, 4) for half in "AB"}

    [warning] = served("flux", plain | t5)[1]
    assert "weights for text_encoder_2 were left out" in warning


def kohya_flux(transformer, dtype):
    layer, generator = "lora_unet_double_blocks_0_img_attn_proj", torch.Generator().manual_seed(0)
    shapes = {"down": (4, transformer.inner_dim), "up": (transformer.inner_dim, 4)}
    weights = {
        f"{layer}.lora_{k}.weight": torch.randn(s, generator=generator) for k, s in shapes.items()
    }
    return {k: v.to(dtype) for k, v in (weights | {f"{layer}.alpha": torch.tensor(2.0)}).items()}


def test_eight_bit_floats_give_the_picture_of_the_widened_numbers(checkpoint, served, expected):
    narrow = kohya_flux(stock_pipeline(checkpoint("flux")).transformer, torch.float8_e4m3fn)

    wide = expected("flux", {key: value.float() for key, value in narrow.items()})

    assert_matches(served("flux", narrow)[0], wide)
