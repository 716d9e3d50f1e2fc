"""Models from the hub, which here is a mock."""

import json
import shutil

import diffusers
import pytest
import torch
from huggingface_hub import constants

from stages import Denoiser
from stages.checkpoint import Checkpoint
from stages.checkpoint.components import FileChoice
from stages.errors import CheckpointError
from stages.options import Options
from stages.probe.check import check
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


def test_of_two_sets_of_shards_only_the_indexed_one_counts(hub, folder, tmp_path):
    unet = families.stock_pipeline(folder).unet
    unet.save_pretrained(tmp_path / "older", max_shard_size="300KB")
    shutil.rmtree(folder / "unet")
    unet.save_pretrained(folder / "unet", max_shard_size="600KB")
    for stale in (tmp_path / "older").glob("*.safetensors"):
        shutil.copy(stale, folder / "unet")
    hub.publish("owner/name", folder)

    found = Checkpoint.find("owner/name")

    assert len(list((folder / "unet").glob("*.safetensors"))) > 4
    assert sum("/unet/" in name for name in weights_downloaded(hub)) == 2
    assert found.components["unet"].parameters == unet.num_parameters()


@pytest.fixture
def published_in_two_variants(hub, folder):
    """Also with files that stock never fetches."""
    families.stock_pipeline(folder, torch.float16).save_pretrained(folder, variant="fp16")
    (folder / "vae_1_0").mkdir()
    for name in ("vae_1_0/config.json", "unet/notes.json", "unet/model.xml", "train.py"):
        (folder / name).write_text("{}")
    hub.publish("owner/name", folder)


@pytest.mark.usefixtures("published_in_two_variants")
def test_for_a_gpu_a_unet_model_downloads_only_its_fp16_files(hub):
    Checkpoint.find("owner/name", files=FileChoice(on_gpu=True))

    assert [".fp16." in name for name in weights_downloaded(hub)] == [True] * 3


@pytest.mark.usefixtures("published_in_two_variants")
@pytest.mark.parametrize("listed", [True, False], ids=["with a listing", "from an older client"])
@pytest.mark.parametrize("variant", [None, "fp16"])
def test_a_cache_that_stock_filled_works_offline(hub, monkeypatch, caplog, variant, listed):
    diffusers.DiffusionPipeline.download("owner/name", variant=variant)
    if not listed:
        # Under another path, for which this process remembers no listing either.
        cache, left_out = constants.HF_HUB_CACHE, shutil.ignore_patterns("trees")
        older = shutil.copytree(cache, f"{cache}-older", symlinks=True, ignore=left_out)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", older)
    hub.commits.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    for on_gpu in (False, True):
        found = Checkpoint.find("owner/name", files=FileChoice(on_gpu=on_gpu))

        assert {part.variant for part in found.components.values() if part.files} == {variant}
        assert found.on_this_machine().components == found.components
    assert ("using the cached" in caplog.text) == listed
    assert "unet" in Denoiser("owner/name").weights


@pytest.mark.usefixtures("published_in_two_variants")
def test_offline_a_variant_that_was_asked_for_is_never_replaced(hub, monkeypatch):
    diffusers.DiffusionPipeline.download("owner/name")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    with pytest.raises(CheckpointError, match="hub did not give it"):
        Checkpoint.find("owner/name", files=FileChoice("fp16"))


def test_pickles_are_refused_before_any_weights_are_downloaded(hub, folder):
    weights = folder / "vae" / "diffusion_pytorch_model.safetensors"
    weights.rename(weights.with_suffix(".bin"))
    hub.publish("owner/name", folder)

    with pytest.raises(CheckpointError, match="--allow-pickle"):
        Checkpoint.find("owner/name")
    assert not weights_downloaded(hub)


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


def test_without_a_revision_it_takes_the_commit_that_stock_takes(hub, folder, checkpoint):
    hub.publish("owner/name", folder)
    default = hub.commits["owner/name"][None]
    hub.publish("owner/name", checkpoint("sdxl"))
    hub.commits["owner/name"][None] = default

    found = Checkpoint.find("owner/name")

    assert str(found.folder) == str(diffusers.DiffusionPipeline.download("owner/name"))
    assert found.pipeline == "StableDiffusionPipeline"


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
