import shutil

import pytest
import torch

from stages import Decoder, Denoiser
from stages.checkpoint import Checkpoint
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


def test_another_machine_downloads_the_commit_that_the_server_found(folder, tmp_path, monkeypatch):
    asked, here, there = [], tmp_path / "here" / ("a" * 40), folder
    folders = iter([shutil.copytree(there, here), there])
    monkeypatch.setattr(
        "stages.checkpoint._download", lambda *names: asked.append(names[:2]) or next(folders)
    )
    found = Checkpoint.find("owner/name", "main")
    shutil.rmtree(here)

    assert found.on_this_machine().folder == there
    assert asked == [("owner/name", "main"), ("owner/name", "a" * 40)]


@pytest.mark.parametrize("dtype", ["auto", "vae=float32", "auto,vae=float32,unet=auto"])
def test_an_encoder_on_a_cpu_takes_the_denoisers_automatic_dtype(dtype):
    options = Options(dtype=dtype).with_dtype("bfloat16")

    assert {options.dtype_of(name, "float32") for name in ("text_encoder", "unet")} == {"bfloat16"}
    assert options.dtype_of("vae", "float32") == ("float32" if "vae" in dtype else "bfloat16")
