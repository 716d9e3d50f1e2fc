"""Models from the hub, which here is a mock."""

import json
import shutil

import pytest
import torch
from huggingface_hub import constants

from stages.check import check
from stages.checkpoint import Checkpoint
from stages.errors import CheckpointError
from stages.options import Options
from tests import families
from tests.mock_hub import MEMBER, OUTSIDER

pytestmark = pytest.mark.usefixtures("quick_collections")


@pytest.fixture
def folder(checkpoint, tmp_path):
    return shutil.copytree(checkpoint("sd"), tmp_path / "model")


def weights_downloaded(hub):
    return sorted(name for name in hub.downloads if name.endswith((".safetensors", ".bin")))


def test_only_one_set_of_weights_is_downloaded(hub, folder):
    for name in ("unet/diffusion_pytorch_model.fp16.safetensors", "unet/x.bin", "v1.safetensors"):
        (folder / name).write_text(name)
    hub.publish("owner/name", folder)

    assert Checkpoint.find("owner/name").components == Checkpoint.find(folder).components
    assert weights_downloaded(hub) == [
        "owner/name/text_encoder/model.safetensors",
        "owner/name/unet/diffusion_pytorch_model.safetensors",
        "owner/name/vae/diffusion_pytorch_model.safetensors",
    ]


def test_a_model_with_only_sharded_fp16_weights_matches_stock(hub, checkpoint, tmp_path):
    half = families.stock_pipeline(checkpoint("sd"), torch.float16)
    half.save_pretrained(tmp_path / "half", variant="fp16", max_shard_size="100KB")
    hub.publish("owner/half", tmp_path / "half")

    found = Checkpoint.find("owner/half")

    assert sum("/unet/" in name for name in weights_downloaded(hub)) > 1
    assert found.components["unet"].variant == "fp16"
    assert found.components["unet"].parameters == half.unet.num_parameters()
    assert check(found, Options()).errors["split"] <= 1


def test_a_modular_model_takes_a_component_from_another_repository(hub, checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("anima"), tmp_path / "anima")
    shutil.move(folder / "text_encoder", tmp_path / "language")
    index = json.loads((folder / "modular_model_index.json").read_text())
    index["text_encoder"][2] |= {"pretrained_model_name_or_path": "other/llm", "subfolder": ""}
    (folder / "modular_model_index.json").write_text(json.dumps(index))
    hub.publish("owner/anima", folder)
    hub.publish("other/llm", tmp_path / "language")

    found = Checkpoint.find("owner/anima")

    assert found.modular and found.components["vae"].folder == found.folder / "vae"
    assert "other/llm/model.safetensors" in hub.downloads
    assert check(found, Options()).errors["split"] <= 1


def test_a_model_that_is_cached_needs_no_hub(hub, folder, monkeypatch):
    hub.publish("owner/name", folder)
    found = Checkpoint.find("owner/name")
    hub.commits.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    assert Checkpoint.find("owner/name") == found
    with pytest.raises(CheckpointError, match=r"hub did not give it.*HF_HUB_OFFLINE"):
        Checkpoint.find("owner/other")


def test_another_machine_downloads_the_commit_that_the_server_found(hub, folder, checkpoint):
    hub.publish("owner/name", folder)
    found = Checkpoint.find("owner/name", "main")
    hub.publish("owner/name", checkpoint("sdxl"))
    shutil.rmtree(constants.HF_HUB_CACHE)

    assert found.on_this_machine() == found


def test_code_is_refused_before_any_weights_are_downloaded(hub, checkpoint):
    hub.publish("owner/name", checkpoint("plain"))

    with pytest.raises(CheckpointError, match="--trust-remote-code"):
        Checkpoint.find("owner/name")
    assert not weights_downloaded(hub)


@pytest.mark.parametrize(
    ("token", "says"),
    [
        (None, "accept its terms at https://huggingface.co/owner/gated, then set HF_TOKEN"),
        (OUTSIDER, "has no access; ask for it at https://huggingface.co/owner/gated"),
        ("hf_revoked", "does not accept your token"),
    ],
)
def test_a_gated_model_says_what_it_takes_and_then_loads(hub, folder, monkeypatch, token, says):
    hub.publish("owner/gated", folder)
    hub.gated.add("owner/gated")
    if token:
        monkeypatch.setenv("HF_TOKEN", token)

    with pytest.raises(CheckpointError, match=says) as refusal:
        Checkpoint.find("owner/gated")
    assert "\n" not in str(refusal.value)

    monkeypatch.setenv("HF_TOKEN", MEMBER)
    assert Checkpoint.find("owner/gated").pipeline == "StableDiffusionPipeline"


@pytest.mark.parametrize(
    ("model", "revision", "says"),
    [
        ("owner/nmae", None, "not found, here or on the hub.*private model set HF_TOKEN"),
        ("owner/name", "v2", "has no revision 'v2'"),
        ("owner/name", None, "no model_index.json.*such as owner/name/one file.safetensors"),
        ("owner/name/two.safetensors", None, "no file two.safetensors.*owner/name/one file"),
        ("owner/name/one.ckpt", None, "pickle"),
    ],
)
def test_what_the_hub_does_not_have_is_named(hub, tmp_path, model, revision, says):
    (tmp_path / "files").mkdir()
    (tmp_path / "files" / "one file.safetensors").touch()
    hub.publish("owner/name", tmp_path / "files")

    with pytest.raises(CheckpointError, match=says):
        Checkpoint.find(model, revision)
