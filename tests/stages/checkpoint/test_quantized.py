"""Quantized files give stock's picture, stay quantized, and take LoRAs."""

import functools
import os
import subprocess
import sys
from pathlib import Path

import diffusers
import gguf
import pytest
import torch
import transformers
from safetensors.torch import save_file

from stages import Decoder, Denoiser, Encoder
from stages.checkpoint import STAGES, Checkpoint
from stages.checkpoint.replacing import Source
from stages.errors import CheckpointError
from stages.options import Options
from stages.recipe import Lora, Recipe, digest_of
from tests.adapting import stock_with, write_lora
from tests.architectures import single_files
from tests.families import arguments, assert_matches, stock_pipeline
from tests.quantized_files import write_fp8, write_gguf

pytestmark = pytest.mark.usefixtures("conversions")

FLUX = diffusers.FluxTransformer2DModel


@pytest.fixture
def flux(tmp_path, monkeypatch):
    """A base model, and a transformer's tensors under their first names."""
    split = torch.split

    def split_at_our_width(tensor, sizes, dim=0):
        """Diffusers cuts a fused matrix at the real model's width, whatever the config says."""
        return split(tensor, [32, 32, 32, 128] if sizes == (3072,) * 3 + (12288,) else sizes, dim)

    monkeypatch.setattr(torch, "split", split_at_our_width)
    torch.manual_seed(1)
    single_files.flux()[0].save_pretrained(tmp_path / "base")
    return tmp_path / "base", single_files.flux()[1]


def served(folder, request, recipe=None, **options):
    encoder, denoiser = Encoder(folder, **options), Denoiser(folder, **options)
    [work] = denoiser.denoise([encoder.encode(request, 3, recipe)])
    return Decoder(folder, **options).decode(work), encoder.weights | denoiser.weights


def assert_is_served(base, name, file, module, share, family="flux", **options):
    """With and without a LoRA, against stock with `module` as that component."""
    request, options = (
        arguments(family, num_inference_steps=3),
        options | {"components": {name: file}},
    )
    adapted = "unet" if family == "sd" else "transformer"
    lora = write_lora(base, file.with_name("lora.safetensors"), [adapted])
    recipe = Recipe(loras=(Lora("a", lora, digest_of(lora), 0.7),))
    stock = functools.partial(stock_with, base, request, 3, **{name: module})

    array, weights = served(base, request, **options)

    assert_matches(array, stock())
    assert_matches(served(base, request, recipe, **options)[0], stock(loras=[(lora, 0.7, {})]))
    part = Checkpoint.find(base, replaced={name: Source(str(file))}).components[name]
    whole = 4 * Checkpoint.find(base).components[name].parameters
    assert weights[name] == pytest.approx(Options().weight_bytes(name, part, "float32"), rel=0.01)
    assert weights[name] < share * whole


@pytest.mark.parametrize(("kind", "limits"), [("Q8_0", {}), ("Q4_0", dict.fromkeys(STAGES, 1))])
def test_a_gguf_file_gives_what_stock_makes_of_it(flux, tmp_path, kind, limits):
    (base, tensors), file = flux, tmp_path / "flux.GGUF"
    # Stock cannot read a weight that was reshaped.
    write_gguf(file, tensors, kind, reshaping=False)
    config = diffusers.GGUFQuantizationConfig(compute_dtype=torch.float32)
    (named := tmp_path / "flux.gguf").symlink_to(file)
    module = FLUX.from_single_file(
        str(named), config=str(base), subfolder="transformer", quantization_config=config
    )

    assert_is_served(base, "transformer", file, module, 0.4, memory_limits=limits)


@pytest.mark.parametrize("style", ["plain", "scale_weight", "weight_scale"])
def test_an_fp8_file_gives_the_picture_of_its_widened_weights(flux, tmp_path, style):
    (base, tensors), file = flux, tmp_path / "flux.safetensors"
    meant = write_fp8(file, {f"model.diffusion_model.{n}": t for n, t in tensors.items()}, style)
    module = FLUX.from_single_file(meant, config=str(base), subfolder="transformer")

    assert_is_served(base, "transformer", file, module, 0.35)


@pytest.mark.parametrize("suffix", ["gguf", "safetensors"])
def test_a_quantized_file_can_be_the_model(flux, tmp_path, suffix):
    (base, tensors), file = flux, tmp_path / f"flux.{suffix}"
    write = write_gguf if suffix == "gguf" else functools.partial(write_fp8, style="weight_scale")
    module = FLUX.from_single_file(write(file, tensors), config=str(base), subfolder="transformer")
    request = arguments("flux", num_inference_steps=3)

    array, weights = served(Checkpoint.find(file, base=base).folder, request)

    assert_matches(array, stock_with(base, request, 3, transformer=module))
    assert weights["transformer"] < 0.4 * 4 * module.num_parameters()


def test_an_fp8_file_with_every_component_keeps_each_in_eight_bits(tmp_path):
    pipeline, tensors = single_files.sd()
    pipeline.save_pretrained(base := tmp_path / "base")
    save_file(
        write_fp8(file := tmp_path / "sd.safetensors", tensors, "plain"),
        tmp_path / "wide.safetensors",
    )
    request = arguments("sd", num_inference_steps=3)

    array, weights = served(Checkpoint.find(file, base=base).folder, request)

    wide = Checkpoint.find(tmp_path / "wide.safetensors", base=base).folder
    assert_matches(array, stock_with(wide, request, 3))
    assert weights["unet"] < 1.3 * pipeline.unet.num_parameters()
    assert weights["text_encoder"] < 1.3 * pipeline.text_encoder.num_parameters()


@pytest.mark.thorough
def test_a_unet_whose_convolutions_were_reshaped_for_gguf(checkpoint, tmp_path):
    base, file = checkpoint("sd"), tmp_path / "unet.gguf"
    module = diffusers.UNet2DConditionModel.from_pretrained(base / "unet")
    module.load_state_dict(write_gguf(file, module.state_dict(), architecture="sd1"), assign=True)

    assert_is_served(base, "unet", file, module, 0.5, "sd")


@pytest.mark.parametrize("suffix", ["gguf", "safetensors"])
def test_a_t5_encoder_as_llama_cpp_and_comfyui_save_it(checkpoint, tmp_path, suffix):
    base, file = checkpoint("flux"), tmp_path / f"t5.{suffix}"
    module = transformers.T5EncoderModel(stock_pipeline(base).text_encoder_2.config).eval()
    weights = {name: weight.detach() for name, weight in module.named_parameters()}
    if suffix == "gguf":
        table = gguf.get_tensor_name_map(gguf.MODEL_ARCH.T5ENCODER, module.config.num_layers)
        names = {name: table.get_name(name, [".weight"]) for name in weights}
        meant = write_gguf(file, {names[n]: w for n, w in weights.items()}, "Q8_0", "t5encoder")
        meant = {name: meant[theirs] for name, theirs in names.items()}
    else:
        meant = write_fp8(file, weights, "scale_weight")
    module.load_state_dict(meant, strict=False)

    assert_is_served(base, "text_encoder_2", file, module, 0.6)


def test_wan_keeps_in_float32_what_stock_keeps_there(checkpoint, tmp_path):
    base, file = checkpoint("wan22"), tmp_path / "low.safetensors"
    module = diffusers.WanTransformer3DModel.from_pretrained(base / "transformer_2")
    module.load_state_dict(write_fp8(file, module.state_dict(), "weight_scale"), assign=True)
    module.save_pretrained(tmp_path / "wide")
    options = {"dtype": "bfloat16,vae=float32"}

    arrays = [
        served(base, arguments("wan22"), components={"transformer_2": source}, **options)[0]
        for source in (file, tmp_path / "wide")
    ]

    assert (arrays[0] == arrays[1]).all() and arrays[0].std() > 0.01


def test_what_cannot_be_read_says_why(flux, tmp_path, monkeypatch):
    (base, tensors), file = flux, tmp_path / "flux.gguf"
    write_gguf(file, tensors)
    (tmp_path / "cut.gguf").write_bytes(file.read_bytes()[:-5000])
    write_gguf(tmp_path / "ternary.gguf", {"a.weight": torch.ones(2, 256)}, "TQ1_0")
    nvfp4 = {"a.weight": torch.ones(4, 4).byte(), "a.weight_scale": torch.ones(4, 2)}
    save_file(nvfp4, tmp_path / "nvfp4.safetensors")

    for name, says in [
        ("cut.gguf", "damaged or incomplete"),
        ("ternary.gguf", "has TQ1_0 weights; the served types are .*Q4_K"),
        ("nvfp4.safetensors", "not served, such as NVFP4"),
    ]:
        with pytest.raises(CheckpointError, match=says):
            Checkpoint.find(tmp_path / name, base=base)
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(CheckpointError, match="pip install gguf"):
        Checkpoint.find(file, base=base)


@pytest.mark.parametrize("package", ["bitsandbytes", "torchao"])
def test_every_stage_names_the_package_that_a_folder_needs(flux, package):
    config = flux[0] / "transformer" / "config.json"
    quantized = f'{{"quantization_config": {{"quant_method": "{package}"}},'
    config.write_text(config.read_text().replace("{", quantized, 1))

    with pytest.raises(CheckpointError, match=f"transformer is quantized .*pip install {package}"):
        Encoder(flux[0])


@pytest.mark.thorough
def test_folders_of_bitsandbytes_and_torchao():
    """They have their own process, since diffusers looks for these packages when it is imported."""
    optional = Path(sys.prefix) / "optional"
    if not (optional / "bitsandbytes").exists():
        pytest.skip("`make install` puts the packages where only this test finds them")
    cases = Path(__file__).with_name("quantized_folder_cases.py")

    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--tb=short", cases],
        env={**os.environ, "PYTHONPATH": str(optional), "HF_HUB_OFFLINE": "1"},
        capture_output=True,
        text=True,
    )

    assert done.returncode == 0, done.stdout[-8000:]
