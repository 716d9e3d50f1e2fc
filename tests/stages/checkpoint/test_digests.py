import json

import pytest
from transformers import CLIPTextModel

from stages.checkpoint import DECODER, ENCODER, Checkpoint, digests
from stages.checkpoint.digests import ComponentKeys
from tests.tuning import fine_tune


@pytest.fixture(autouse=True)
def hashed(tmp_path, monkeypatch):
    """The files whose tensors have been read."""
    files, read = [], digests._tensor_digests
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(digests, "_tensor_digests", lambda file: files.append(file) or read(file))
    return files


def differing(first, second):
    keys = ComponentKeys()
    ours, theirs = (keys.of(Checkpoint.find(f), {ENCODER, DECODER}) for f in (first, second))
    return {name for name in ours if ours[name] != theirs[name]}


def test_a_component_that_is_saved_again_in_shards_elsewhere_is_the_same(checkpoint, tmp_path):
    copy = fine_tune(checkpoint("sd"), tmp_path / "copy", "unet")
    encoder = CLIPTextModel.from_pretrained(checkpoint("sd") / "text_encoder")
    (copy / "text_encoder" / "model.safetensors").unlink()
    encoder.save_pretrained(copy / "text_encoder", max_shard_size="10KB")

    assert len(list((copy / "text_encoder").glob("*.safetensors"))) > 1
    assert differing(checkpoint("sd"), copy) == set()


@pytest.mark.parametrize("component", ["text_encoder", "vae"])
def test_other_weights_make_another_component(component, checkpoint, tmp_path):
    tuned = fine_tune(checkpoint("sd"), tmp_path / "tuned", component)

    assert differing(checkpoint("sd"), tuned) == {component}


@pytest.mark.parametrize(
    ("file", "change"),
    [
        ("vae/config.json", {"scaling_factor": 3}),
        ("tokenizer/tokenizer_config.json", {"padding_side": "left"}),
        ("tokenizer/tokenizer.json", {"normalizer": {"type": "NFD"}}),
    ],
)
def test_another_config_or_tokenizer_does_too(file, change, checkpoint, tmp_path):
    copy = fine_tune(checkpoint("sd"), tmp_path / "copy")
    (copy / file).write_text(json.dumps(json.loads((copy / file).read_text()) | change))

    assert differing(checkpoint("sd"), copy) == {file.partition("/")[0]}


def test_no_tensor_is_read_unless_two_models_could_share_it(checkpoint, hashed):
    assert differing(checkpoint("sd"), checkpoint("sd")) == set()
    assert differing(checkpoint("sd"), checkpoint("pixart")) >= {"text_encoder"}

    assert not [file for file in hashed if file.parent.name == "text_encoder"]


def test_a_file_is_read_once_for_all_starts_until_it_changes(checkpoint, tmp_path, hashed):
    copy = fine_tune(checkpoint("sd"), tmp_path / "copy")
    assert differing(checkpoint("sd"), copy) == set() and len(hashed) == 4
    hashed.clear()

    assert differing(checkpoint("sd"), copy) == set() and not hashed

    tuned = fine_tune(checkpoint("sd"), tmp_path / "tuned", "vae")
    weights = "vae/diffusion_pytorch_model.safetensors"
    (copy / weights).write_bytes((tuned / weights).read_bytes())
    assert differing(checkpoint("sd"), copy) == {"vae"} and hashed == [copy / weights]


def test_files_that_changed_after_they_were_loaded_are_not_shared(checkpoint, tmp_path):
    keys, first = ComponentKeys(), fine_tune(checkpoint("sd"), tmp_path / "first", "vae")
    loaded = keys.of(Checkpoint.find(first), {DECODER})
    weights = "vae/diffusion_pytorch_model.safetensors"
    (first / weights).write_bytes((checkpoint("sd") / weights).read_bytes())

    assert keys.of(Checkpoint.find(checkpoint("sd")), {DECODER}) != loaded
