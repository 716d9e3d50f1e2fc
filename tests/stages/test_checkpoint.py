import shutil

import pytest
import torch

from stages import Decoder, Denoiser
from stages.checkpoint import Checkpoint, weight_files
from stages.errors import CheckpointError
from stages.options import Options


@pytest.fixture
def folder(checkpoint, tmp_path):
    return shutil.copytree(checkpoint("sd"), tmp_path / "model")


def test_a_stage_does_not_open_another_stages_weights(folder, monkeypatch):
    found = Checkpoint.find(folder)
    monkeypatch.setattr(Checkpoint, "find", lambda *_: found)
    for name in ("text_encoder", "vae"):
        next((folder / name).glob("*.safetensors")).unlink()

    assert list(Denoiser(folder).weights) == ["unet"]


def test_a_component_can_have_a_dtype_of_its_own(checkpoint):
    modules = Decoder(checkpoint("wan"), dtype="bfloat16,vae=float32").runner.model.seams.modules

    assert modules["vae"].dtype == torch.float32
    assert modules["transformer"].dtype == torch.bfloat16


def test_pickled_weights_are_refused(folder):
    weights = folder / "unet" / "diffusion_pytorch_model.safetensors"
    weights.rename(weights.with_suffix(".bin"))

    with pytest.raises(CheckpointError, match=r"unet has no safetensors.*could run code"):
        Checkpoint.find(folder)


def test_an_incomplete_download_is_named(folder):
    weights = folder / "vae" / "diffusion_pytorch_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])

    with pytest.raises(CheckpointError, match=r"vae/diffusion_pytorch_model\S+ is damaged"):
        Checkpoint.find(folder)


def test_a_missing_component_is_named(folder):
    shutil.rmtree(folder / "unet")

    with pytest.raises(CheckpointError, match="unet is missing"):
        Checkpoint.find(folder)


def test_a_models_own_code_runs_only_when_allowed(checkpoint):
    with pytest.raises(CheckpointError, match="--trust-remote-code"):
        Denoiser(checkpoint("plain"))


def test_another_machines_copy_must_be_there_and_be_the_same_model(folder, checkpoint):
    found = Checkpoint.find(folder)
    assert found.on_this_machine() == found

    shutil.rmtree(folder)
    with pytest.raises(CheckpointError, match="has no model at"):
        found.on_this_machine()
    shutil.copytree(checkpoint("sdxl"), folder)
    with pytest.raises(CheckpointError, match="has another model at"):
        found.on_this_machine()


@pytest.mark.parametrize("dtype", ["auto", "vae=float32", "auto,vae=float32,unet=auto"])
def test_an_encoder_on_a_cpu_takes_the_denoisers_automatic_dtype(dtype):
    options = Options(dtype=dtype).with_dtype("bfloat16")

    assert {options.dtype_of(name, "float32") for name in ("text_encoder", "unet")} == {"bfloat16"}
    assert options.dtype_of("vae", "float32") == ("float32" if "vae" in dtype else "bfloat16")


@pytest.mark.parametrize(
    ("present", "loaded"),
    [
        (["m", "m.fp16", "m.non_ema"], ["m"]),
        (["m.non_ema", "m.fp16-1-of-2", "m.fp16-2-of-2"], ["m.fp16-1-of-2", "m.fp16-2-of-2"]),
        (["m-1-of-2", "m-2-of-2", "m-1-of-1.fp16"], ["m-1-of-2", "m-2-of-2"]),
        (["m.ema"], ["m.ema"]),
        (["m.ema", "m.non_ema"], []),
    ],
)
def test_the_plain_weights_are_loaded_or_else_the_obvious_variant(tmp_path, present, loaded):
    for name in present:
        (tmp_path / f"{name}.safetensors").touch()

    assert [file.stem for file in weight_files(tmp_path)] == loaded


def test_a_clone_without_git_lfs_says_so(folder):
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12\n"
    (folder / "text_encoder" / "model.safetensors").write_text(pointer)

    with pytest.raises(CheckpointError, match=r"text_encoder/model.safetensors.*git lfs pull"):
        Checkpoint.find(folder)


def test_a_missing_shard_is_named(folder):
    (folder / "vae" / "diffusion_pytorch_model.safetensors").rename(
        folder / "vae" / "diffusion_pytorch_model-00002-of-00002.safetensors"
    )

    with pytest.raises(CheckpointError, match=r"model-00001-of-00002.safetensors is missing"):
        Checkpoint.find(folder)


def test_a_copy_of_a_modular_checkpoint_uses_its_own_components(checkpoint, tmp_path):
    copy = shutil.copytree(checkpoint("anima"), tmp_path / "copy")

    found = Checkpoint.find(copy)

    assert found.modular and found.weighted("encoder") == ["text_conditioner", "text_encoder"]
    assert {part.folder.parent for part in found.components.values()} == {copy}


def test_a_checkpoint_with_both_indexes_uses_its_standard_pipeline(folder, checkpoint):
    shutil.copy(checkpoint("anima") / "modular_model_index.json", folder)

    found = Checkpoint.find(folder)

    assert (found.pipeline, found.modular) == ("StableDiffusionPipeline", False)
