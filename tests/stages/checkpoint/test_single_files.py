"""Single files in their original layouts, against the pipelines that they were written from."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import diffusers
import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

from stages import Decoder, Denoiser, Encoder
from stages.checkpoint import Checkpoint
from stages.checkpoint.components import FileChoice
from stages.errors import CheckpointError
from tests.architectures import single_files
from tests.families import arguments, assert_matches, stock
from tests.mock_hub import MEMBER

WITHOUT_TORCH = """
import sys
from stages.checkpoint import Checkpoint

print(Checkpoint.find(sys.argv[1]).folder)
assert "torch" not in sys.modules
"""


pytestmark = pytest.mark.usefixtures("conversions")


def write(family, folder, seed=1):
    """A file, and a diffusers folder of the same model."""
    torch.manual_seed(seed)
    pipeline, tensors = getattr(single_files, family)()
    pipeline.save_pretrained(folder / "as_folder")
    save_file(tensors, folder / "model.safetensors")
    return folder / "model.safetensors", folder / "as_folder"


def through_stages(folder, request):
    [work] = Denoiser(folder).denoise([Encoder(folder).encode(request, seed=3)])
    return Decoder(folder).decode(work)


def stored_dtypes(found):
    files = {name: part.folder.glob("*.safetensors") for name, part in found.components.items()}
    return {
        name: {tensor.dtype for tensor in load_file(file).values()}
        for name in files
        for file in files[name]
    }


@pytest.mark.parametrize("family", ["sd", "sdxl"])
def test_a_file_matches_stock_and_takes_no_weights_from_its_base(family, tmp_path):
    file, as_folder = write(family, tmp_path)
    base = shutil.copytree(
        as_folder, tmp_path / "base", ignore=shutil.ignore_patterns("*.safetensors")
    )
    request = arguments(family)

    found = Checkpoint.find(file, base=base)

    array = through_stages(found.folder, request)
    pipeline = getattr(diffusers, found.pipeline).from_single_file(str(file), config=str(base))
    generator = torch.Generator().manual_seed(3)
    assert_matches(array, pipeline(**request, generator=generator, output_type="np")[0])
    assert_matches(array, stock(as_folder, request, 3))


def test_a_lone_flux_transformer_is_completed_from_the_inferred_base(tmp_path, hub, monkeypatch):
    file, as_folder = write("flux", tmp_path)
    hub.publish("black-forest-labs/FLUX.1-dev", as_folder)
    hub.gated.add("black-forest-labs/FLUX.1-dev")
    # Diffusers cuts a fused matrix at the real model's width, whatever the config says.
    monkeypatch.setattr(torch, "split", lambda fused, _, dim: fused.split([32, 32, 32, 128], dim))
    with pytest.raises(CheckpointError, match=r"--base-model.*FLUX\.1-dev is gated"):
        Checkpoint.find(file)
    monkeypatch.setenv("HF_TOKEN", MEMBER)

    found = Checkpoint.find(file)

    assert not [name for name in hub.downloads if "transformer/diffusion" in name]
    request = arguments("flux")
    assert_matches(through_stages(found.folder, request), stock(as_folder, request, 3))


@pytest.mark.thorough
def test_a_file_on_the_hub_is_converted_by_a_process_without_torch(tmp_path, hub, conversions):
    (tmp_path / "repo").mkdir()
    file, as_folder = write("sd", tmp_path)
    file.rename(tmp_path / "repo" / "my [v2].safetensors")
    hub.publish("owner/name", tmp_path / "repo")
    hub.publish("stable-diffusion-v1-5/stable-diffusion-v1-5", as_folder)
    address = "https://huggingface.co/owner/name/resolve/main/my%20[v2].safetensors?download=true"

    printed = subprocess.check_output([sys.executable, "-c", WITHOUT_TORCH, address], text=True)

    found = Checkpoint.find("owner/name/my [v2].safetensors")
    assert found.folder == Path(printed.strip()) and not conversions.called
    assert_matches(stock(found.folder, arguments("sd"), 3), stock(as_folder, arguments("sd"), 3))

    for cache in (constants.HF_HUB_CACHE, tmp_path / "cache"):
        shutil.rmtree(cache)
    hub.publish("owner/name", as_folder)
    assert found.on_this_machine() == found


def test_each_component_keeps_the_dtype_that_it_is_stored_in(tmp_path):
    file, as_folder = write("sd", tmp_path)
    dtypes = {"model": torch.bfloat16, "cond_stage_model": torch.float16}
    tensors = load_file(file).items()
    save_file({k: t.to(dtypes.get(k.partition(".")[0], t.dtype)) for k, t in tensors}, file)

    assert stored_dtypes(Checkpoint.find(file, base=as_folder)) == {
        "unet": {torch.bfloat16},
        "text_encoder": {torch.float16},
        "vae": {torch.float32},
    }


def test_a_ckpt_file_is_converted_when_allowed_unless_it_holds_more_than_tensors(tmp_path):
    file, as_folder = write("sd", tmp_path)
    allowed, ckpt = FileChoice(allow_pickle=True), tmp_path / "model.ckpt"
    torch.save({"state_dict": load_file(file), "global_step": 7}, ckpt)

    found = Checkpoint.find(ckpt, base=as_folder, files=allowed)

    assert_matches(stock(found.folder, arguments("sd"), 3), stock(as_folder, arguments("sd"), 3))
    torch.save({"state_dict": load_file(file), "callbacks": Path()}, ckpt)
    with pytest.raises(CheckpointError, match=r"holds more than tensors, such as pathlib"):
        Checkpoint.find(ckpt, base=as_folder, files=allowed)


def test_a_file_is_known_by_its_content(tmp_path, conversions):
    file, as_folder = write("sd", tmp_path)
    first = Checkpoint.find(file, base=as_folder)
    copy = shutil.copy(file, tmp_path / "copy.safetensors")
    assert Checkpoint.find(copy, base=as_folder).folder == first.folder
    assert conversions.call_count == 1

    write("sd", tmp_path, seed=2)

    assert Checkpoint.find(file, base=as_folder).folder != first.folder
    shutil.rmtree(first.folder)
    with pytest.raises(CheckpointError, match=r"another model at \S+/model.safetensors"):
        first.on_this_machine()
    file.unlink()
    with pytest.raises(CheckpointError, match=r"no model at \S+/model.safetensors"):
        first.on_this_machine()


def test_one_file_does_not_fill_two_denoisers(tmp_path):
    file, base = write("flux", tmp_path)
    index = json.loads((base / "model_index.json").read_text())
    index["transformer_2"] = index["transformer"]
    (base / "model_index.json").write_text(json.dumps(index))
    shutil.copytree(base / "transformer", base / "transformer_2")

    with pytest.raises(CheckpointError, match="transformer=FILE --component transformer_2=FILE"):
        Checkpoint.find(file, base=base)


def test_a_wrong_base_is_named_and_leaves_nothing_behind(tmp_path, checkpoint):
    file, _ = write("sd", tmp_path)

    for base in ("sdxl", "flux"):
        with pytest.raises(CheckpointError, match=r"does not fit.*--base-model"):
            Checkpoint.find(file, base=checkpoint(base))
    assert not [path for path in (tmp_path / "cache").glob("*/*/*") if path.is_dir()]


@pytest.mark.parametrize(
    ("component", "weight"), [("unet", "out.2.bias"), ("text_encoder", "final_layer_norm.bias")]
)
def test_a_file_that_lacks_a_weight_is_refused(tmp_path, component, weight):
    file, as_folder = write("sd", tmp_path)
    save_file({k: t.clone() for k, t in load_file(file).items() if not k.endswith(weight)}, file)

    with pytest.raises(CheckpointError, match=f"{component}: the file lacks"):
        Checkpoint.find(file, base=as_folder)


@pytest.mark.parametrize(
    ("name", "tensor", "says"),
    [
        ("a.safetensors", "lora_unet_mid_block.lora_down.weight", "is a LoRA.*--lora"),
        ("a.safetensors", "double_blocks.0.img_mlp.0.weight.absmax", "bitsandbytes.*folder"),
        ("a.ckpt", "weight", "pickle.*--allow-pickle"),
        ("a.gguf", "weight", "damaged.*download it again"),
        ("a.onnx", "weight", "not a .safetensors or .gguf file"),
    ],
)
def test_a_file_that_is_no_plain_model_says_what_it_is(tmp_path, name, tensor, says):
    save_file({tensor: torch.ones(1)}, tmp_path / name)

    with pytest.raises(CheckpointError, match=says):
        Checkpoint.find(tmp_path / name)
