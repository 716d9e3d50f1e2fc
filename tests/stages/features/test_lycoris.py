"""DoRA, LoKr and LoHa files give the picture of the LyCORIS package's own modules."""

import functools
import re

import numpy as np
import pytest
import torch
from lycoris.modules.locon import LoConModule
from lycoris.modules.loha import LohaModule
from lycoris.modules.lokr import LokrModule
from safetensors.torch import save_file

from stages.batching.runner import Runner
from stages.checkpoint import STAGES, Checkpoint
from stages.errors import BadRequest
from stages.media import made
from stages.model.model import Model
from stages.options import Options
from stages.recipe import Lora, Recipe, digest_of
from stages.work import Work
from tests.adapting import called, loaded, write_lora
from tests.families import arguments, assert_matches, stock

KINDS = {
    "loha": (LohaModule, {}),
    "loha with a core": (LohaModule, {"use_tucker": True}),
    "lokr": (LokrModule, {"factor": 2}),
    "lokr of whole matrices": (LokrModule, {"full_matrix": True}),
    "lokr with a core": (LokrModule, {"factor": 2, "use_tucker": True}),
    "lokr of four factors": (LokrModule, {"decompose_both": True, "lora_dim": 1}),
    "locon with a core": (LoConModule, {"use_tucker": True}),
    "dora by rows": (LoConModule, {"weight_decompose": True}),
    "dora by columns": (LoConModule, {"weight_decompose": True, "wd_on_out": False}),
    "dokr": (LokrModule, {"factor": 2, "weight_decompose": True}),
}
FEW = {"num_inference_steps": 3}


@pytest.fixture(autouse=True)
def plain_kernels(monkeypatch):
    monkeypatch.setenv("LYCORIS_KERNEL_BACKEND", "torch")


@pytest.fixture(scope="module")
def runner(checkpoint):
    options = Options(batch_tokens=10**6)
    return functools.cache(
        lambda name: Runner(Model(Checkpoint.find(checkpoint(name)), STAGES, options))
    )


@pytest.fixture
def served(runner, tmp_path):
    def served(family, weights, *others, **choice):
        save_file(
            {k: v.detach().contiguous() for k, v in weights.items()},
            file := tmp_path / "a.safetensors",
        )
        recipe = Recipe(loras=(Lora("a", file, digest_of(file), **choice), *others))
        works = [Work(arguments(family, **FEW), 1, recipe=own) for own in (recipe, Recipe())]
        run, plain = map(runner(family).complete(works).__getitem__, (0, 1))
        pixels, unadapted = made.pixels(run.result), made.pixels(plain.result)
        assert np.abs(pixels - unadapted).max() > 2 / 255
        return pixels, unadapted, run.warnings

    return served


def trained(layer, name, kind, strength=1.0):
    """Puts a module with random factors on the layer, and gives its part of a file."""
    cls, options = KINDS[kind]
    module = cls(name, layer, strength, **{"lora_dim": 2, "alpha": 1, **options}).eval()
    with torch.no_grad():
        for own, weight in module.named_parameters():
            noise = torch.randn_like(weight)
            weight.copy_(weight * (1 + noise / 5) if own == "dora_scale" else noise / 3)
    module.apply_to()
    return {f"{name}.{key}": value for key, value in module.state_dict().items()}


def train(module, prefix, kind, strength=1.0, rename=lambda path: path.replace(".", "_")):
    weights = {}
    for path, layer in list(module.named_modules()):
        if isinstance(layer, torch.nn.Linear | torch.nn.Conv2d) and re.search(r"attn|conv\d", path):
            weights |= trained(layer, prefix + rename(path), kind, strength)
    return weights


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_on_linear_layers_convolutions_and_the_text_encoder(checkpoint, served, kind):
    pipeline = loaded(checkpoint("sd"))
    torch.manual_seed(0)
    # The package and the programs that people use agree on a DoRA only at full strength.
    scale, encoder_scale = (1, 1) if kind.startswith("do") else (0.7, -0.4)
    weights = train(pipeline.unet, "lora_unet_", kind, scale)
    weights |= train(pipeline.text_encoder, "lora_te_text_model_", kind, encoder_scale)

    pixels, plain, warnings = served("sd", weights, scale=scale, encoder_scale=encoder_scale)

    assert_matches(pixels, called(pipeline, 1, **arguments("sd", **FEW)))
    assert_matches(plain, stock(checkpoint("sd"), arguments("sd", **FEW), 1))
    assert warnings == []


def test_a_doras_strength_is_its_share_of_the_way_to_the_changed_weight(checkpoint, served):
    pipeline, other = loaded(checkpoint("keen_flux")), loaded(checkpoint("keen_flux"))
    weights = train(other.transformer, "lycoris_", "dora by rows")
    for path, layer in pipeline.transformer.named_modules():
        if f"lycoris_{path.replace('.', '_')}.alpha" in weights:
            changed = other.transformer.get_submodule(path)
            whole = (changed(torch.eye(layer.in_features)) - layer.bias).t()
            layer.weight.data = torch.lerp(layer.weight, whole, 0.4).detach()

    assert_matches(
        served("keen_flux", weights, scale=0.4)[0],
        called(pipeline, 1, **arguments("keen_flux", **FEW)),
    )


def test_sdxl_files_name_layers_as_stability_does(checkpoint, served):
    pipeline = loaded(checkpoint("sdxl"))
    blocks = {
        "input_blocks_3_1": pipeline.unet.down_blocks[1].attentions[0],
        "middle_block_1": pipeline.unet.mid_block.attentions[0],
        "output_blocks_1_1": pipeline.unet.up_blocks[0].attentions[1],
    }
    weights = train(pipeline.text_encoder_2, "lora_te2_", "lokr")
    for name, block in blocks.items():
        weights |= train(block, f"lora_unet_{name}_", "loha")
    weights |= trained(
        pipeline.unet.down_blocks[0].resnets[0].conv1,
        "lora_unet_input_blocks_1_0_in_layers_2",
        "lokr",
    )

    pixels, _, warnings = served("sdxl", weights)

    assert_matches(pixels, called(pipeline, 1, **arguments("sdxl", **FEW)))
    assert warnings == []


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("lora_unet_double_blocks_0_img_attn_qkv", "lokr"),
        ("lora_unet_double_blocks_0_img_attn_qkv", "dora by columns"),
        ("diffusion_model.double_blocks.0.img_attn.qkv", "dokr"),
    ],
)
def test_a_layer_that_flux_fuses_is_divided_among_diffusers_three(checkpoint, served, name, kind):
    pipeline = loaded(checkpoint("keen_flux"))
    attention = pipeline.transformer.transformer_blocks[0].attn
    three = attention.to_q, attention.to_k, attention.to_v
    fused = torch.nn.Linear(32, 96, bias=False)
    fused.weight.data = torch.cat([layer.weight for layer in three]).detach()
    weights = trained(fused, name, kind)
    for layer, rows in zip(three, fused(torch.eye(32)).t().chunk(3), strict=True):
        layer.weight.data = rows.detach()

    assert_matches(
        served("keen_flux", weights)[0], called(pipeline, 1, **arguments("keen_flux", **FEW))
    )


def test_a_plain_lora_and_a_lokr_can_be_on_the_same_layers(checkpoint, served, tmp_path):
    file = write_lora(checkpoint("keen_flux"), tmp_path / "plain.safetensors", ["transformer"])
    pipeline = loaded(checkpoint("keen_flux"))
    weights = train(pipeline.transformer, "transformer.", "lokr", 0.5, rename=str)
    pipeline.load_lora_weights(tmp_path, "plain", weight_name=file.name)
    pipeline.set_adapters("plain", 0.8)

    pixels = served("keen_flux", weights, Lora("b", file, digest_of(file), 0.8), scale=0.5)[0]

    assert_matches(pixels, called(pipeline, 1, **arguments("keen_flux", **FEW)))


def test_one_file_can_mix_plain_layers_with_the_others(checkpoint, served):
    pipeline = loaded(checkpoint("keen_flux"))
    double, single = (
        pipeline.transformer.transformer_blocks,
        pipeline.transformer.single_transformer_blocks,
    )
    weights = train(double, "lycoris_transformer_blocks_", "lokr")
    weights |= train(single, "lycoris_single_transformer_blocks_", "locon with a core")

    pixels, _, warnings = served("keen_flux", weights)

    assert_matches(pixels, called(pipeline, 1, **arguments("keen_flux", **FEW)))
    assert warnings == []


def test_what_fits_no_layer_is_named_and_a_file_for_another_model_is_refused(checkpoint, served):
    weights = train(loaded(checkpoint("keen_flux")).transformer, "lycoris_", "loha")
    strange = trained(torch.nn.Linear(8, 8), "lycoris_elsewhere", "loha")
    norm = {"lycoris_transformer_blocks_0_attn_norm_q.w_norm": torch.ones(16)}

    layers, tensors = served("keen_flux", weights | strange | norm)[2]

    assert "lycoris_elsewhere" in layers and "w_norm" in tensors
    with pytest.raises(BadRequest, match="match no layer"):
        served("keen_flux", strange)
    with pytest.raises(BadRequest, match="has a size of 8x8"):
        served(
            "keen_flux",
            trained(torch.nn.Linear(8, 8), "lycoris_transformer_blocks_0_attn_to_q", "loha"),
        )
